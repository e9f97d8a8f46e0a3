"""Every test in this directory runs against the blocking and asyncio clients, on both transports."""

import asyncio
import functools

import pytest

import optstep
from tests.support.blocking_wrapper import BlockingWrapper
from tests.support.polling import wait_for_transport


@pytest.fixture(scope="module", params=["socket", "grpc"])
def transport(request):
    return request.param


@pytest.fixture(scope="module", params=["sync", "asyncio"])
def connect(request, transport):
    data_plane = transport == "socket"
    if request.param == "sync":
        yield functools.partial(optstep.connect, data_plane=data_plane)
    else:
        with asyncio.Runner() as runner:
            yield lambda *args, **options: BlockingWrapper(
                optstep.aio.connect(*args, data_plane=data_plane, **options), runner
            )


@pytest.fixture(scope="module")
def client(connect, transport, server):
    wait_for_transport(shared := connect(server.address), transport)
    yield shared
    shared.close()
