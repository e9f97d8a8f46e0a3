"""Formatting sessions as tables and as JSON."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from rich.table import Column, Table

from optstep.aggregation import Buffered, Elastic, Sync
from optstep.options import Options
from optstep.settings import SessionInfo, StepSummary
from optstep.storage_info import CheckpointInfo, RecoveryReport
from optstep_server.cli.terminal import escape_message, escape_name

# The fields of `SessionInfo` and `Settings` that --json prints. The others are internal to the protocol.
_JSON_FIELDS = (
    *("session_id", "incarnation", "version", "steps", "tensor_count", "size_bytes", "velocity_only"),
    *("round_pushes", "waiting_for", "damage", "other_shards", "groups", "aggregation", "clip_norm", "ttl", "durable"),
)
_BINARY_UNITS = ("KiB", "MiB", "GiB", "TiB")


def format_size(nbytes: int) -> str:
    if nbytes < 1024:
        return f"{nbytes} B"
    exponent = min((nbytes.bit_length() - 1) // 10, len(_BINARY_UNITS))
    return f"{nbytes / 1024**exponent:.1f} {_BINARY_UNITS[exponent - 1]}"


def format_options(options: Options) -> str:
    """Return the constructor call that `sessions import` accepts, with `lr` and every non-default option."""
    values = ((field, getattr(options, field.name)) for field in dataclasses.fields(options))
    arguments = (f"{field.name}={value!r}" for field, value in values if field.name == "lr" or value != field.default)
    return f"{type(options).__name__}({', '.join(arguments)})"


def create_table(*columns: Column, rows: Iterable[Sequence[str]] = (), **options: Any) -> Table:
    table = Table(*columns, box=None, pad_edge=False, header_style="bold", **options)
    for row in rows:
        table.add_row(*row)
    return table


def create_text_column(header: str = "") -> Column:
    """Values wrap and are never truncated, because users copy names from them."""
    return Column(header, overflow="fold")


def create_number_column(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def _format_open_round(info: SessionInfo, expected_count: int) -> str:
    waiting_names = ", ".join(map(escape_name, info.waiting_for))
    return f"{info.round_pushes}/{expected_count} pushed, waiting for {waiting_names or 'new workers'}"


def _format_step(step: StepSummary) -> str:
    metrics = (f"{escape_name(name)} {value:.4g}" for name, value in step.metrics.items())
    pushes = f"{step.push_count:,} push{'es' * (step.push_count != 1)}"
    return ", ".join([pushes, f"gradient norm {step.gradient_norm:.4g}", *metrics])


def format_status(info: SessionInfo) -> str:
    """Return the session's error or the progress of its open round, or "" if it has neither."""
    if info.load_error:
        return f"not loaded: {escape_message(info.load_error)}"
    if info.damage:
        return f"damaged: {escape_message(info.damage)}"
    if info.other_shards:
        return f"incomplete: {info.other_shards} more shard{'s' * (info.other_shards > 1)} not found at --address"
    match info.settings.aggregation:
        case Sync(workers=workers) if info.round_pushes:
            return _format_open_round(info, workers)
        case Elastic(min_workers=min_workers) if info.round_pushes:
            return _format_open_round(info, max(info.round_pushes + len(info.waiting_for), min_workers))
        case Buffered(size=buffer_size) if info.round_pushes:
            return f"{info.round_pushes}/{buffer_size} buffered"
    return ""


def _format_storage(info: SessionInfo) -> str:
    return "disk" if info.settings.durable else "memory"


def _build_session_row(info: SessionInfo) -> list[str]:
    if info.damage or info.load_error:
        return [escape_name(info.session_id), *"-----", format_status(info)]
    rules = ", ".join(dict.fromkeys(type(rule).__name__ for _, rule in info.settings.groups if rule))
    counts = f"{info.version:,}", f"{info.tensor_count:,}", format_size(info.size_bytes)
    return [escape_name(info.session_id), *counts, rules or "-", _format_storage(info), format_status(info)]


def build_session_table(sessions: Sequence[SessionInfo]) -> Table:
    columns = [
        create_text_column("ID"),
        *map(create_number_column, ("VERSION", "TENSORS", "SIZE")),
        *map(create_text_column, ("RULE", "KEPT IN", "STATUS")),
    ]
    return create_table(*columns, rows=map(_build_session_row, sessions))


def build_summary_table(info: SessionInfo) -> Table:
    settings = info.settings
    properties = {
        "ID": escape_name(info.session_id),
        "Incarnation": escape_message(info.incarnation),
        "Version": f"{info.version:,}",
        "Steps": f"{info.steps:,}",
        "Size": f"{format_size(info.size_bytes)} of parameters and state",
        "Kept in": _format_storage(info),
        "Made by": info.velocity_only and "momentum_step, to keep velocity",
        "Aggregation": settings.aggregation and format_options(settings.aggregation),
        "Round": format_status(info),
        "Clip norm": settings.clip_norm and f"{settings.clip_norm:g}",
        "Clip push norm": settings.clip_push_norm and f"{settings.clip_push_norm:g}",
        "Last step": info.last_step and _format_step(info.last_step),
        "Workers": ", ".join(escape_name(worker.name) for worker in info.workers),
        "Expires": settings.ttl and f"after {settings.ttl:,.10g} s unused",
    }
    return create_table(
        Column(style="bold"),
        create_text_column(),
        rows=((name, str(value)) for name, value in properties.items() if value),
        show_header=False,
    )


def build_tensor_table(info: SessionInfo) -> Table:
    rules = {name: format_options(rule) for names, rule in info.settings.groups if rule for name in names or ()}
    rule_by_tensor = {spec.name: rules.get(spec.name) for spec in info.parameters if spec.dtype.kind not in "biu"}
    rows = (
        (escape_name(spec.name), spec.dtype.name, str(spec.shape), rule_by_tensor.get(spec.name) or "only stored")
        for spec in info.parameters
    )
    return create_table(*map(create_text_column, ("TENSOR", "DTYPE", "SHAPE", "RULE")), rows=rows)


def build_checkpoint_table(checkpoints: Sequence[CheckpointInfo]) -> Table:
    def build_row(info: CheckpointInfo) -> list[str]:
        if info.created_time is None or info.size_bytes is None:
            return [str(info.number), "", "", "", "damaged"]
        written_time = datetime.fromtimestamp(info.created_time).astimezone().isoformat(" ", "seconds")
        return [str(info.number), f"{info.version:,}", f"{info.steps:,}", format_size(info.size_bytes), written_time]

    columns = map(create_number_column, ("NUMBER", "VERSION", "STEPS", "SIZE"))
    return create_table(*columns, create_text_column("WRITTEN"), rows=map(build_row, checkpoints))


def format_recovery_report(report: RecoveryReport) -> str:
    name = escape_name(report.session_id)
    if not report.damage:
        return f"{name} is not damaged. It is at version {report.version:,}."
    pushes = f", with {report.round_pushes:,} buffered pushes" * bool(report.round_pushes)
    if report.lost_record_count is None:
        loss = "unknown, because there is no intact high-water mark"
    elif report.lost_record_count:
        loss = "acknowledged changes that made no new version, such as buffered pushes or a prepared step"
        if report.acknowledged_version != report.version:
            loss = f"the changes after version {report.version:,}, up to version {report.acknowledged_version:,}"
    else:
        loss = "nothing that is known to have been acknowledged"
    return "\n".join(
        [
            f"{name} {'was' if report.accepted else 'is'} damaged: {report.damage}",
            f"Survives: version {report.version:,} (step {report.steps:,}){pushes}",
            f"Read from: {report.source}, and any intact journal records after it",
            f"Lost: {loss}",
            "The session continues from that version. Workers that had seen a later one must open it again."
            if report.accepted
            else "Nothing was changed. To continue from that version, repeat this command with --accept.",
        ]
    )


def _step_to_json(step: StepSummary) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    metrics = {name: value if math.isfinite(value) else None for name, value in step.metrics.items()}
    norm = step.gradient_norm if math.isfinite(step.gradient_norm) else None
    return step._asdict() | {"gradient_norm": norm, "metrics": metrics}


def to_json(info: SessionInfo, *, brief: bool = False) -> dict[str, Any]:
    if info.damage:
        return {"session_id": info.session_id, "damage": info.damage}
    if info.load_error:
        return {"session_id": info.session_id, "load_error": info.load_error}
    values = {**vars(info), **info.settings.to_json()}
    record = {name: values[name] for name in _JSON_FIELDS}
    record["clip_push_norm"] = info.settings.clip_push_norm
    record["last_step"] = info.last_step and _step_to_json(info.last_step)
    record["workers"] = [worker._asdict() for worker in info.workers]
    record["parameters"] = [
        {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape} for spec in info.parameters
    ]
    if brief:
        del record["parameters"]
        record["groups"] = [{"rule": group["rule"]} for group in record["groups"]]
    return record
