"""Model files, as other libraries write them."""

import json

import numpy as np
from safetensors.numpy import save_file

from optstep.v1 import optimizer_pb2 as pb

FIRST_SHARD, SECOND_SHARD = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
WEIGHT_MAP = {"a": FIRST_SHARD, "c": FIRST_SHARD, "b": SECOND_SHARD}
VALUES = {"a": [1], "b": [2], "c": [3]}


def write_index(directory, weight_map):
    index = directory / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 12}, "weight_map": weight_map}, indent=2))
    return index


def write_sharded_model(directory, weight_map=WEIGHT_MAP):
    """Write the tensors of `VALUES`, and return the path of their index."""
    for file_name in set(weight_map.values()):
        tensors = {name: np.float32(VALUES[name]) for name in weight_map if weight_map[name] == file_name}
        save_file(tensors, directory / file_name, {"format": "pt"})
    (directory / "config.json").write_text('{"model_type": "test"}')
    return write_index(directory, weight_map)


def set_model_spec(stub, session, model_spec):
    """Replace the session's model spec, as an adapter does when it joins."""
    settings = stub.GetSession(pb.GetSessionRequest(session_id=session.id)).session.settings
    unchanged = {"groups": settings.groups, "structure": settings.structure}
    stub.Assign(pb.AssignRequest(session_id=session.id, model_spec=model_spec.to_json(), **unchanged))
