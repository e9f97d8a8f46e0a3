"""The client's effects on, and requirements of, the process that imports it."""

import asyncio
import inspect
import pydoc
import subprocess
import sys
import typing
from concurrent.futures import Future

import pytest

import optstep
from optstep.operations.session import SessionOperations

# glibc serves a block with mmap until the process has freed a larger one. These blocks are never freed.
ALLOCATOR_PROBE = """
import ctypes

class MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 3), ("mmap_count", ctypes.c_size_t), ("after", ctypes.c_size_t * 6)]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype = MallocInfo

def is_served_by_mmap():
    count = libc.mallinfo2().mmap_count
    libc.malloc(6 * 2**20)
    return libc.mallinfo2().mmap_count > count
"""
PRINT_STATE_CHANGED_BY_IMPORT = """
import asyncio, gc, logging, os, random, signal, sys, warnings
import google.protobuf.message, grpc, ml_dtypes, numpy as np

def get_state():
    return {
        "allocator": is_served_by_mmap(),
        "environment": dict(os.environ),
        "threads": os.listdir("/proc/self/task"),
        "descriptors": os.listdir("/proc/self/fd"),
        "signals": list(map(signal.getsignal, signal.valid_signals())),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "gc": (gc.isenabled(), gc.get_threshold()),
        "sys": (sys.getrecursionlimit(), sys.getswitchinterval(), sys.excepthook, list(sys.path), list(sys.meta_path)),
        "numpy": (np.geterr(), np.get_printoptions()),
        "random": random.getstate(),
    }

before = get_state()
assert before["allocator"]
import optstep
print([name for name, value in get_state().items() if value != before[name]])
"""
PRINT_ALLOCATOR_AFTER_STEPS = """
import sys
import numpy as np, optstep

with optstep.connect(sys.argv[1], data_plane=False) as client:
    for size in (10, 100_000):
        client.gradient_step(np.ones(size), np.ones(size), 0.1)
        print(is_served_by_mmap())
"""
# Dependencies are imported first, since they have already detected Linux.
TRAIN_WITHOUT_UNIX = """
import asyncio, ctypes, functools, mmap, os, signal, socket, sys
import grpc, numpy as np, torch

torch.optim.SGD([torch.zeros(1)]).zero_grad()
socket.socketpair = functools.partial(socket.socketpair, socket.AF_UNIX)  # Windows has its own.
for module, prefixes in {
    mmap: ("MAP_", "PROT_", "MADV_"),
    socket: ("AF_UNIX", "SO_PEERCRED", "SCM_", "CMSG_", "send_fds", "recv_fds"),
    signal: ("SIGKILL", "SIGUSR", "SIGHUP", "SIGALRM", "SIGPIPE", "pthread_", "setitimer", "alarm"),
    os: ("fork", "register_at_fork", "getuid", "geteuid", "getgid", "memfd_", "pread", "pwrite", "posix_", "sched_",
         "O_CLOEXEC", "O_DIRECTORY", "O_NOFOLLOW", "fdatasync", "uname", "sysconf", "killpg", "setsid"),
}.items():
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)
sys.modules.update(fcntl=None, resource=None, pwd=None, grp=None, termios=None)
unix_mmap = mmap.mmap
mmap.mmap = lambda fileno, length, *, access=mmap.ACCESS_DEFAULT, offset=0: unix_mmap(fileno, length, access=access)
ctypes.CDLL = None
os.process_cpu_count = os.cpu_count  # As `os` defines it where `sched_getaffinity` is missing.

import optstep, optstep.torch

address, session_id = sys.argv[1:]
with optstep.connect(address) as client:
    session = client.create_session(session_id, np.ones(2_000_000, np.float32), optstep.SGD(0.25))
    gradients, parameters = session.shared_arrays()
    gradients[:] = 1
    session.step(gradients, out=parameters)
    gradients[0] = np.nan
    try:
        session.step(gradients, out=parameters)
    except optstep.InvalidArgument:
        print(np.unique(parameters), np.unique(session.submit(np.ones(2_000_000)).result()))
    session.delete()

    model = torch.nn.ParameterList(torch.ones(3) for _ in range(40))  # Many small tensors use shared arrays.
    optimizer = optstep.torch.RemoteOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.25), client, session_id)
    for _ in range(3):
        optimizer.zero_grad()
        sum(model).sum().backward()
        optimizer.step()
    print(torch.cat(list(model)).unique().tolist(), optimizer.session._operations._shared is not None)

async def step_asynchronously():
    async with optstep.aio.connect(address) as client:
        print(await client.gradient_step(1.0, 1.0, 0.25))

asyncio.run(step_asynchronously())
"""


def run_python(program, *args):
    return subprocess.check_output([sys.executable, "-c", program, *args], text=True, timeout=240).splitlines()


def test_import_leaves_host_state_unchanged():
    assert run_python(ALLOCATOR_PROBE + PRINT_STATE_CHANGED_BY_IMPORT) == ["[]"]


def test_allocator_threshold_rises_only_with_first_large_grpc_call(server):
    assert run_python(ALLOCATOR_PROBE + PRINT_ALLOCATOR_AFTER_STEPS, server.address) == ["True", "False"]


@pytest.mark.slow
def test_client_over_tcp_without_unix_names_trains(server, session_id):
    assert run_python(TRAIN_WITHOUT_UNIX, server.address, session_id) == ["[0.75] [0.5]", "[0.25] True", "0.75"]


def test_call_rejected_in_exception_handler_keeps_locals_of_handled_exception(client):
    def divide(dividend):
        return dividend / 0

    try:
        divide(7)
    except ZeroDivisionError as error:
        with pytest.raises(optstep.NotFound):
            client.session("missing")
        frame = error.__traceback__.tb_next.tb_frame
    assert frame.f_locals == {"dividend": 7}


@pytest.mark.parametrize("api", [optstep, optstep.aio])
def test_public_methods_show_no_operation_in_signature_or_help(api):
    methods = [
        method
        for owner in (api.Client, api.Session)
        for name, method in inspect.getmembers(owner, inspect.isfunction)
        if not name.startswith("_")
    ]
    assert len(methods) > 20
    for method in methods:
        assert inspect.signature(method).return_annotation == method.__annotations__["return"]
        for text in (pydoc.render_doc(method), str(typing.get_type_hints(method))):
            assert "Operation[" not in text
            assert "SessionOperations" not in text


@pytest.mark.parametrize(("api", "future"), [(optstep, Future), (optstep.aio, asyncio.Task)])
def test_signature_has_type_of_returned_value(api, future):
    expected = {
        api.Session.step: typing.Any,
        api.Session.submit: future[typing.Any],
        api.Session.push: None,
        api.Session.info: optstep.SessionInfo,
        api.Client.create_session: api.Session,
        api.Client.list_sessions: list[optstep.SessionInfo],
    }
    assert {method: inspect.signature(method).return_annotation for method in expected} == expected
    assert inspect.signature(api.Session.submit).parameters == inspect.signature(api.Session.step).parameters


@pytest.mark.parametrize("api", [optstep, optstep.aio])
def test_step_is_defined_in_its_class_with_every_argument_documented(api):
    """An editor reads the source, so it finds only a docstring and signature that are written there."""
    step = api.Session.step
    parameters = inspect.signature(step).parameters
    assert inspect.getsource(step) in inspect.getsource(api.Session)
    assert parameters == inspect.signature(SessionOperations.step).parameters
    assert step.__doc__ == optstep.Session.step.__doc__
    assert [name for name in parameters if f"    {name}: " not in step.__doc__] == ["self"]
