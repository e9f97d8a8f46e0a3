"""Optimizer steps as a service. Start with `optstep.connect` or `optstep.local`."""

from optstep import aio
from optstep.aggregation import Aggregation, Async, Buffered, Elastic, Sync
from optstep.client import Client, Session, connect
from optstep.embedded import local
from optstep.errors import (
    AlreadyExists,
    Conflict,
    DataLoss,
    DeadlineExceeded,
    Error,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from optstep.protocol.credentials import TLS
from optstep.rules import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Average,
    DelayedNesterov,
    Ftrl,
    Lion,
    Momentum,
    RMSprop,
    Rule,
    SparseAdam,
    Yogi,
)
from optstep.settings import Group, SessionInfo, Settings, ShardInfo, StepSummary, WorkerStatus
from optstep.storage_info import CheckpointInfo, RecoveryReport
from optstep.tensors.types import Normal, Rows, Uniform
from optstep.version import __version__

__all__ = [
    "SGD",
    "TLS",
    "Adagrad",
    "Adam",
    "AdamW",
    "Aggregation",
    "AlreadyExists",
    "Async",
    "Average",
    "Buffered",
    "CheckpointInfo",
    "Client",
    "Conflict",
    "DataLoss",
    "DeadlineExceeded",
    "DelayedNesterov",
    "Elastic",
    "Error",
    "Ftrl",
    "Group",
    "InvalidArgument",
    "Lion",
    "Momentum",
    "Normal",
    "NotFound",
    "RMSprop",
    "RecoveryReport",
    "ResourceExhausted",
    "Rows",
    "Rule",
    "Session",
    "SessionInfo",
    "Settings",
    "ShardInfo",
    "SparseAdam",
    "StepSummary",
    "Sync",
    "Unauthenticated",
    "Unavailable",
    "Uniform",
    "WorkerStatus",
    "Yogi",
    "__version__",
    "aio",
    "connect",
    "local",
]
