"""The recipes in docs/frameworks.md, and models from the Hugging Face Hub, which these tests download."""

import copy
import subprocess
import sys

import pytest
import torch

import optstep
from optstep.torch import RemoteOptimizer
from tests.support.documents import find_snippet
from tests.support.servers import build_environment


@pytest.fixture
def limit_hub_timeout(monkeypatch):
    """Limit HF_HUB_ETAG_TIMEOUT. Hub mirrors set it to years, which overflows httpx2's connect timeout."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, 300))


@pytest.fixture
def load_recipe(server, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield lambda text: find_snippet("docs/frameworks.md", text).replace("127.0.0.1:50051", server.address)
    for session_id in ("trainer", "accelerate", "lightning", "distilgpt2"):
        client.delete_session(session_id, missing_ok=True)


@pytest.mark.parametrize(
    ("session_id", "run_count", "steps"), [("trainer", 1, 8), ("accelerate", 2, 100), ("lightning", 1, 32)]
)
def test_recipe_trains_and_resumes(load_recipe, client, session_id, run_count, steps):
    for _ in range(run_count):
        command = [sys.executable, "-c", load_recipe(f'client, "{session_id}")')]
        result = subprocess.run(command, env=build_environment(), capture_output=True, text=True, timeout=250)
        assert result.returncode == 0, result.stderr
    info = client.session(session_id).description
    assert (info.steps, info.restored_version > 0) == (steps, True)


@pytest.mark.usefixtures("limit_hub_timeout")
def test_distilgpt2_import_train_export_loads_strictly(load_recipe):
    import accelerate
    import safetensors.torch
    import transformers

    exec(load_recipe("snapshot_download"), names := {})
    expected = transformers.AutoModelForCausalLM.from_pretrained(names["directory"])
    expected(names["tokens"], labels=names["tokens"]).loss.backward()
    torch.optim.SGD(expected.parameters(), lr=0.01).step()
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained("tuned", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=1e-6, atol=1e-6)
    loaders = [safetensors.torch.load_model, lambda *args: accelerate.load_checkpoint_in_model(*args, strict=True)]
    for load in loaders:
        load(model := transformers.AutoModelForCausalLM.from_config(expected.config), "tuned/model.safetensors")
        torch.testing.assert_close(model.state_dict(), loaded.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("limit_hub_timeout")
def test_resnet18_import_train_export_loads_strictly(client, session_id, tmp_path):
    import huggingface_hub
    import timm

    expected = timm.create_model("resnet18.a1_in1k", pretrained=True)
    model, path = copy.deepcopy(expected), tmp_path / "model.safetensors"
    source = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    client.import_session(session_id, source, optstep.SGD(), aggregation=optstep.Sync(1))
    remote = RemoteOptimizer(model, torch.optim.SGD(model.parameters(), 0.01), client, session_id, optstep.Sync(1))
    images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    for each, optimizer in ((expected, torch.optim.SGD(expected.parameters(), 0.01)), (model, remote)):
        each(images).square().mean().backward()
        optimizer.step()
    remote.session.export(path, weights_only=True)
    loaded = timm.create_model("resnet18", checkpoint_path=path)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)
