"""Errors to and from gRPC statuses."""

import contextlib
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from optstep import errors

DOMAIN = "optstep"
# The reason with which a server ends a stream whose direct connection has closed.
DIRECT_CONNECTION_FAILED = "DIRECT_CONNECTION_FAILED"
_DETAILS_KEY = "grpc-status-details-bin"
# gRPC replaces an error whose metadata exceeds 8 KiB. The text is sent twice, once percent-encoded.
_MAX_MESSAGE_BYTES = 1500

_CODES_BY_ERROR: dict[type[errors.Error], grpc.StatusCode] = {
    errors.InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.AlreadyExists: grpc.StatusCode.ALREADY_EXISTS,
    errors.Conflict: grpc.StatusCode.ABORTED,
    errors.ResourceExhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.DeadlineExceeded: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.DataLoss: grpc.StatusCode.DATA_LOSS,
    errors.Error: grpc.StatusCode.INTERNAL,
}
_ERRORS_BY_CODE = {code: error for error, code in _CODES_BY_ERROR.items()}
# The codes that gRPC reports when a connection breaks. OK is one: the server never closes a healthy stream first.
_CONNECTION_FAILURE_CODES = {
    grpc.StatusCode[name] for name in ("OK", "UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN")
}


def get_status_code(error: errors.Error) -> grpc.StatusCode:
    return next(code for error_type, code in _CODES_BY_ERROR.items() if isinstance(error, error_type))


def to_status(error: errors.Error) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """Return the code, text and trailing metadata that end a failed call."""
    code = get_status_code(error)
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    metadata = {**error.metadata, "may_have_applied": "true"} if error.may_have_applied else error.metadata
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN, metadata=metadata))
    return code, message, ((_DETAILS_KEY, status.SerializeToString()),)


def _find_error_info(call: Any) -> error_details_pb2.ErrorInfo | None:
    for key, value in call.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            with contextlib.suppress(DecodeError):
                for detail in status_pb2.Status.FromString(value).details:
                    if detail.Unpack(info := error_details_pb2.ErrorInfo()) and info.domain == DOMAIN:
                        return info
    return None


def from_status(call: Any, *, sent: bool) -> errors.Error:
    """Return the error that ended `call`. `sent` is whether a change could have reached the server."""
    code, message = call.code(), call.details() or call.code().name
    if info := _find_error_info(call):
        metadata = dict(info.metadata)
        may_have_applied = metadata.pop("may_have_applied", "") == "true"
        return _ERRORS_BY_CODE.get(code, errors.Error)(
            message, info.reason, may_have_applied=may_have_applied, metadata=metadata
        )
    # gRPC or a proxy made this status, perhaps after the server had committed the change.
    if code in _CONNECTION_FAILURE_CODES:
        return errors.Unavailable(message, "CONNECTION_FAILED", may_have_applied=sent)
    if code == grpc.StatusCode.UNIMPLEMENTED:
        message = "no optstep service is at that address; is it the server's --listen?"
    return _ERRORS_BY_CODE.get(code, errors.Error)(message, code.name, may_have_applied=sent)
