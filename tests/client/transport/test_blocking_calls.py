"""`run_blocking`, under both drivers."""

import asyncio
import threading

import pytest

import optstep
import optstep.aio
from optstep.rpc.call import run_blocking


def run_operation(operation, *, asynchronous):
    async def run_asynchronously():
        async with optstep.aio.connect() as client:
            return await client._driver.run(operation)

    if asynchronous:
        return asyncio.run(run_asynchronously())
    with optstep.connect() as client:
        return client._driver.run(operation)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_run_blocking_only_under_asyncio_uses_another_thread(asynchronous):
    thread_id = run_operation(run_blocking(threading.get_ident), asynchronous=asynchronous)
    assert (thread_id != threading.get_ident()) == asynchronous


@pytest.mark.parametrize("asynchronous", [False, True])
def test_run_blocking_function_raises_operation_catches(asynchronous, tmp_path):
    def read_missing_file():
        try:
            yield from run_blocking((tmp_path / "missing").read_bytes)
        except FileNotFoundError as error:
            return error.filename

    assert run_operation(read_missing_file(), asynchronous=asynchronous) == str(tmp_path / "missing")


def test_run_blocking_task_cancelled_cleanup_follows_function():
    events, started, released = [], threading.Event(), threading.Event()

    def block():
        started.set()
        released.wait()
        events.append("returned")

    def block_then_clean_up():
        try:
            yield from run_blocking(block)
        finally:
            events.append("cleaned up")

    async def cancel_while_blocked():
        async with optstep.aio.connect() as client:
            task = asyncio.create_task(client._driver.run(block_then_clean_up()))
            await asyncio.to_thread(started.wait)
            task.cancel()
            await asyncio.wait([task], timeout=0.05)
            released.set()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(cancel_while_blocked())
    assert events == ["returned", "cleaned up"]
