"""Worker processes that start with the training frameworks already imported, which saves 10 s each."""

import multiprocessing

# A process has one fork server, which imports these when it is first used. So all tests must share one list.
_PRELOADED_MODULES = [
    "examples.streaming_diloco",
    "tests.system.frameworks.jobs",
    "torch._dynamo",
    "transformers.trainer",
]


def get_forkserver_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    return context
