"""optstep's asyncio client behind a blocking interface, so that the same runners can use it."""

import asyncio
import inspect
from typing import Any

import optstep
from benchmarks.harness.step_runner import ProcessConfig
from benchmarks.targets import service

serve = service.serve


class _BlockingProxy:
    """Runs each method call of a client or a session to completion on the event loop."""

    def __init__(self, target: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._target, self._loop = target, loop

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._target, name)

        async def call_and_await(*args: Any, **kwargs: Any) -> Any:
            result = attribute(*args, **kwargs)
            while inspect.isawaitable(result):
                result = await result
            return _BlockingProxy(result, self._loop) if isinstance(result, optstep.aio.Session) else result

        if not callable(attribute):
            return attribute
        return lambda *args, **kwargs: self._loop.run_until_complete(call_and_await(*args, **kwargs))


def connect(config: ProcessConfig) -> Any:
    async def create_client() -> Any:
        return service.connect(config, optstep.aio)

    loop = asyncio.new_event_loop()
    return _BlockingProxy(loop.run_until_complete(create_client()), loop)
