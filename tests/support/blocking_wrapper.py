"""Running one test against both clients."""

import inspect

import optstep


class BlockingWrapper:
    """An asyncio client or session that is called like a blocking one."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if not inspect.iscoroutinefunction(member):
            return member

        def call(*args, **kwargs):
            result = self._runner.get_loop().run_until_complete(member(*args, **kwargs))
            return BlockingWrapper(result, self._runner) if isinstance(result, optstep.aio.Session) else result

        return call
