"""The asyncio client: the methods of `optstep.Client` and `optstep.Session`, as coroutines."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from types import GenericAlias
from typing import Any, Concatenate, Self

from optstep.operations.client import ClientOperations
from optstep.operations.session import SessionOperations
from optstep.operations.session_base import SessionBase
from optstep.operations.step_request import StepRules
from optstep.protocol.address import StrPath, split_addresses
from optstep.protocol.credentials import TLS
from optstep.rpc.call import Operation
from optstep.rpc.endpoint import Endpoint
from optstep.rpc.retry import DEFAULT_RETRY_POLICY, RetryPolicy
from optstep.sharding.cluster import Cluster
from optstep.system.signatures import copy_signature, get_result_type
from optstep.transport.asyncio_driver import AsyncioDriver, LazyTlsEndpoint

__all__ = ["Client", "Session", "connect"]


def _make_method[**P, T](
    operation_method: Callable[Concatenate[Any, P], Operation[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(operation_method)
    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._driver.run(operation_method(self._operations, *args, **kwargs))  # type: ignore[no-any-return]

    copy_signature(operation_method, method, get_result_type(operation_method))
    return method


def _make_submit_method[**P, T](
    operation_method: Callable[Concatenate[Any, P], Operation[T]],
) -> Callable[Concatenate[Any, P], asyncio.Task[T]]:
    def submit(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> asyncio.Task[T]:
        """Start a `step`, with the same arguments, and return a task of its result.

        The gradients are copied first, so their arrays can be reused immediately. A handle's steps run in order.
        """
        kwargs["copy"] = True
        operation = operation_method(self._operations, *args, **kwargs)

        async def run_in_order() -> T:
            async with self._submit_lock:
                return await self._driver.run(operation)  # type: ignore[no-any-return]

        return asyncio.create_task(run_in_order())

    copy_signature(operation_method, submit, GenericAlias(asyncio.Task, get_result_type(operation_method)))
    return submit


def _make_session_factory[**P](
    operation_method: Callable[Concatenate[Any, P], Operation[SessionOperations]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, Session]]:
    copy_signature(operation_method, method := _make_method(operation_method), Session)
    return method  # type: ignore[return-value]  # The driver wraps the result.


class Session(SessionBase):
    """A handle to a session on the server. Tasks of one event loop may share it."""

    def __init__(self, operations: SessionOperations, driver: AsyncioDriver) -> None:
        super().__init__(operations)
        self._driver = driver
        self._submit_lock = asyncio.Lock()

    async def step(
        self,
        grads: Any,
        *,
        lr: float | None = None,
        rule: StepRules = None,
        weight: float = 1.0,
        expected_version: int | None = None,
        out: Any = None,
        clip_norm: float | None = None,
        stored: Any = None,
        follow_round: bool = False,
        upload: str | None = None,
        download: str | None = None,
        base_version: int | None = None,
        copy: bool = False,
        metrics: Mapping[str, Any] | None = None,
    ) -> Any:
        """Apply gradients atomically, and return the new values of their parameters, nested as `grads`.

        The step is idempotent: the client retries it after a connection failure, and the server applies it once.

        Args:
            grads: The gradients, nested as the parameters. A tensor that is omitted is not updated. One whose gradient
                is None is not updated either, but is returned. A `Rows` gradient returns `Rows` of the new values.
            lr: The learning rate of every group, for this step only.
            rule: Options for this step only: one rule for all groups, or a list with a rule or None for each.
            weight: This push's weight in its round's mean, such as its number of examples.
            expected_version: Raises `Conflict` unless the session is at this version.
            out: Arrays, nested as `grads`, to write the result into. They change only if the step succeeds.
            clip_norm: Replaces the session's `clip_norm` for this step.
            stored: New values for tensors that have no rule, such as counters. They commit with the step.
            follow_round: If the open round has other options than this push, uses those instead of raising an error.
            upload: Compresses the gradients: "bfloat16" rounds float32, and "int8" and "int4" quantize large dense
                tensors, with error feedback.
            download: The same for the returned parameters, which "int8" and "int4" send as deltas. The result keeps
                its dtype, and the server's values are not rounded.
            base_version: The version of the weights that the gradients were computed from. By default, the oldest
                version at which this handle last received their tensors or rows.
            copy: Copies the gradients before the step begins, as `submit` always does.
            metrics: Numbers by name, such as the loss, whose weighted means over the step go into `last_step`.
        """
        operation = self._operations.step(
            grads,
            lr=lr,
            rule=rule,
            weight=weight,
            expected_version=expected_version,
            out=out,
            clip_norm=clip_norm,
            stored=stored,
            follow_round=follow_round,
            upload=upload,
            download=download,
            base_version=base_version,
            copy=copy,
            metrics=metrics,
        )
        return await self._driver.run(operation)

    submit = _make_submit_method(SessionOperations.step)
    shared_arrays = _make_method(SessionOperations.shared_arrays)
    push = _make_method(SessionOperations.push)
    abstain = _make_method(SessionOperations.abstain)
    pull = _make_method(SessionOperations.pull)
    state = _make_method(SessionOperations.state)
    checkpoint = _make_method(SessionOperations.checkpoint)
    assign = _make_method(SessionOperations.assign)
    configure = _make_method(SessionOperations.configure)
    info = _make_method(SessionOperations.info)
    export = _make_method(SessionOperations.export)
    restore = _make_method(SessionOperations.restore)
    list_checkpoints = _make_method(SessionOperations.list_checkpoints)
    restore_checkpoint = _make_method(SessionOperations.restore_checkpoint)
    join = _make_method(SessionOperations.join)
    leave = _make_method(SessionOperations.leave)
    delete = _make_method(SessionOperations.delete)


def _wrap_result(result: Any, driver: AsyncioDriver) -> Any:
    return Session(result, driver) if isinstance(result, SessionOperations) else result


class Client:
    """A connection to one or more servers, from `connect`. Tasks of one event loop may share it.

    Args:
        endpoints: The servers. With several, large sessions are sharded across them.
        retry_policy: Decides which failed attempts are retried.
    """

    def __init__(self, *endpoints: Endpoint, retry_policy: RetryPolicy = DEFAULT_RETRY_POLICY) -> None:
        cluster = Cluster(endpoints, retry_policy)
        self.address = cluster.link.endpoint.address
        self._operations, self._driver = ClientOperations(cluster.link), AsyncioDriver(cluster, _wrap_result)

    @property
    def transport(self) -> str | None:
        """What the last successful call used: "grpc", "socket" or "shared_memory". None before the first call."""
        return self._driver.transport

    gradient_step = _make_method(ClientOperations.gradient_step)
    momentum_step = _make_method(ClientOperations.momentum_step)
    apply = _make_method(ClientOperations.apply)
    create_session = _make_session_factory(ClientOperations.create_session)
    import_session = _make_session_factory(ClientOperations.import_session)
    session = _make_session_factory(ClientOperations.session)
    list_sessions = _make_method(ClientOperations.list_sessions)
    recover_session = _make_method(ClientOperations.recover_session)
    delete_session = _make_method(ClientOperations.delete_session)
    update_servers = _make_method(ClientOperations.update_servers)

    async def close(self) -> None:
        """Close the connections."""
        await self._driver.close()

    async def __aenter__(self) -> Self:
        await self._driver.load_credentials()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


def connect(
    address: str | Sequence[str] = "127.0.0.1:50051",
    *,
    token: str | None = None,
    tls: TLS | StrPath | bool | None = None,
    timeout: float | None = None,
    insecure: bool = False,
    data_plane: bool = True,
) -> Client:
    """Return an asyncio client, for `async with` or `await`. The arguments are those of `optstep.connect`.

    PEM files are read in a thread: when the client is entered or awaited, or else on its first call.
    """
    if not isinstance(tls, bool | None):
        return Client(
            *[
                LazyTlsEndpoint(server_address, token, tls, timeout, insecure, data_plane)
                for server_address in split_addresses(address)
            ]
        )
    return Client(
        *[
            Endpoint(server_address, token, tls, timeout, insecure, data_plane)
            for server_address in split_addresses(address)
        ]
    )
