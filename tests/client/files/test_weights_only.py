"""Exports as other libraries load them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import optstep
from optstep.model_spec import ModelSpec
from tests.support.model_files import set_model_spec


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def get_bits(tensors):
    return {name: (x.dtype, x.shape, x.reshape(-1).view(torch.uint8).tolist()) for name, x in tensors.items()}


def step_model(session, model, name):
    """Apply the same step of SGD(1) to one parameter of the session and of the model."""
    session.push({name: torch.full_like(parameter := model.get_parameter(name), 0.5)})
    parameter.data -= 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_weights_only_export_loads_strictly_in_transformers(client, session_id, tmp_path, dtype):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, n_positions=8, vocab_size=16)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    model.save_pretrained(tmp_path / "source", max_shard_size="1KB")
    assert (tmp_path / "source" / "model.safetensors.index.json").exists()
    session = client.import_session(session_id, tmp_path / "source", optstep.SGD(1, momentum=0.9))
    step_model(session, model, "transformer.wte.weight")
    model.config.save_pretrained(output_directory := tmp_path / "output")
    session.export(output_directory / "model.safetensors", weights_only=True)
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(output_directory, output_loading_info=True)
    assert not any(report.values())
    assert get_bits(loaded.state_dict()) == get_bits(model.state_dict())


@pytest.mark.parametrize("library", ["timm", "accelerate", "safetensors"])
def test_weights_only_export_loads_strictly_with_batch_norm(client, session_id, path, library):
    import accelerate
    import timm

    model, loaded = (timm.create_model("test_resnet", num_classes=2) for _ in range(2))
    session = client.create_session(session_id, dict(model.state_dict()), optstep.SGD(1, momentum=0.9))
    step_model(session, model, "fc.weight")
    session.export(path, weights_only=True)
    load = {
        "timm": timm.models.load_checkpoint,
        "accelerate": accelerate.load_checkpoint_in_model,
        "safetensors": safetensors.torch.load_model,
    }
    load[library](loaded, str(path), strict=True)
    assert get_bits(loaded.state_dict()) == get_bits(model.state_dict())


def test_full_export_has_the_format_metadata_that_accelerate_requires(client, session_id, path):
    import accelerate

    model, loaded = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    client.create_session(session_id, dict(model.state_dict()), optstep.SGD()).export(path)
    accelerate.load_checkpoint_in_model(loaded, str(path))
    assert get_bits(loaded.state_dict()) == get_bits(model.state_dict())


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import optstep
address, session_id, source, export, output = sys.argv[1:]
with optstep.connect(address) as client:
    client.import_session(session_id, source, optstep.Adam()).export(export)
    client.delete_session(session_id)
    session = client.import_session(session_id, export)
    session.restore(source)
    session.export(output, weights_only=True)
"""


def test_weights_only_export_without_torch_keeps_every_dtype_and_shape(server, session_id, path, tmp_path):
    names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool complex64"
    names += " float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
    values = {"scalar": torch.tensor(2.0), "matrix": torch.arange(6.0).reshape(2, 3), "empty": torch.zeros(0, 3)}
    tensors = {f"{d}.{name}": x.to(getattr(torch, d), copy=True) for d in names.split() for name, x in values.items()}
    tensors["phase"] = torch.tensor([1 + 2j, 3 - 4j])
    for dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2):
        tensors[str(dtype)] = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(dtype)
    safetensors.torch.save_file(tensors, path)
    arguments = [server.address, session_id, path, tmp_path / "export", tmp_path / "output"]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], check=True)
    assert dict(safetensors.deserialize((tmp_path / "output").read_bytes())) == dict(
        safetensors.deserialize(path.read_bytes())
    )


def test_weights_only_export_downloads_no_state_or_buffered_sums(client, session_id, path):
    weights, totals = np.zeros(1000, np.float32), []
    session = client.create_session(session_id, {"w": weights}, optstep.Adam(), aggregation=optstep.Buffered(2))
    session.push({"w": weights + 1})
    session.export(path, weights_only=True, progress=lambda _, total: totals.append(total))
    assert totals[-1] == weights.nbytes
    data = path.read_bytes()
    header = json.loads(data[8 : -weights.nbytes])
    assert (header.keys(), header["__metadata__"]) == ({"w", "__metadata__"}, {"format": "pt"})


def test_weights_only_export_omits_unused_tensors_and_warns_of_local_ones(stub, client, session_id, path):
    session = client.create_session(session_id, {"w": np.ones(1), "obsolete": np.ones(1)}, optstep.SGD())
    set_model_spec(stub, client.session(session_id), ModelSpec(unused=("obsolete",), local=("adjacency",)))
    with pytest.warns(UserWarning, match='lacks "adjacency"') as caught:
        session.export(path, weights_only=True)
    assert caught[0].filename == __file__
    assert safetensors.torch.load_file(path).keys() == {"w"}


def test_weights_only_export_of_a_dtype_that_safetensors_lacks_is_rejected_by_name(stub, client, session_id, path):
    session = client.create_session(session_id, {"phase": np.ones((1, 2))}, optstep.SGD())
    set_model_spec(stub, session, ModelSpec({"phase": "complex128"}))
    path.write_text("earlier export")
    with pytest.raises(optstep.InvalidArgument, match='"phase" has the dtype "complex128"'):
        session.export(path, weights_only=True)
    assert path.read_text() == "earlier export"
