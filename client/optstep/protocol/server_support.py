"""Refusing a request that an older server would misread. Protobuf skips unknown fields, so it would report success."""

from typing import Any

from optstep.errors import Error

_FIRST_RELEASE = "0.1.0"
# For each message that has grown since the first release, the highest field number that it had then.
_LAST_FIELD_NUMBERS = {
    "ExchangeRequest": 16,
    "MomentumStepRequest": 11,
    "StepRequest": 17,
    "PullRequest": 12,
    "AssignRequest": 8,
    "JoinSessionRequest": 7,
    "Settings": 6,
    "Aggregation": 3,
    "Rule": 11,
}
# The client sets these by itself, and that release's behavior is right without them.
_OPTIONAL_FIELDS = {"tensor_base_versions"}


def check_server_support(server_version: str, request_field: Any, request: Any) -> None:
    """Raise unless `server_version` implements `request`, which is the `request_field` of an `ExchangeRequest`."""
    if server_version == _FIRST_RELEASE and (name := _find_newer_field(request_field, request)):
        raise Error(f"the server has version {server_version}, which lacks {name}; upgrade it", "UNIMPLEMENTED")


def _find_newer_field(field: Any, value: Any) -> str | None:
    """Return the name of `field`, or of a field that is set within its `value`, if the first release lacks it."""
    if field.name in _OPTIONAL_FIELDS:
        return None
    if field.number > _LAST_FIELD_NUMBERS.get(field.containing_type.name, field.number):
        return f"{field.containing_type.name}.{field.name}"
    if field.message_type:
        for message in value if field.is_repeated else [value]:
            for inner_field, inner_value in message.ListFields():
                if name := _find_newer_field(inner_field, inner_value):
                    return name
    return None
