"""Adapters join sessions that came from files, and their models come back out as they were."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file
from torch import nn, optim

import optstep
from optstep import SGD, Sync
from optstep.torch import LocalSGD, RemoteOptimizer
from tests.support.torch_models import Scalar, assert_same, build_mlp, run_concurrently, train

PAIR = Sync(2, timeout=120)


@pytest.fixture
def import_tensors(client, session_id, tmp_path):
    def run(tensors, rule=SGD(1), **options):  # noqa: B008
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path := tmp_path / "source.safetensors")
        return client.import_session(session_id, path, rule, **options)

    return run


@pytest.mark.parametrize("adapter", ["RemoteOptimizer", "LocalSGD"])
def test_imported_batch_norm_statistics_are_averaged(client, session_id, import_tensors, adapter):
    initial = nn.BatchNorm1d(1, momentum=1.0)
    import_tensors(initial.state_dict() | {"obsolete_mask": torch.ones(2)}, aggregation=PAIR)

    def run_worker(input_means):
        model, results = copy.deepcopy(initial), []
        if adapter == "LocalSGD":
            step = LocalSGD(model, client, session_id, aggregation=PAIR).sync
        else:
            step = RemoteOptimizer(model, optim.Adam(model.parameters()), client, session_id, PAIR).step
        for mean in input_means:
            model(torch.tensor([[mean - 1.0], [mean + 1.0]])).sum().backward()
            step()
            results.append(model.running_mean.item())
        return results

    assert run_concurrently(partial(run_worker, [2, 4]), partial(run_worker, [10, 20])) == [[6, 12], [6, 12]]


@pytest.mark.parametrize("file_names", [["w"], ["twin"], ["w", "twin"]])
def test_imported_tied_weight_under_any_name_exports_strictly(client, session_id, import_tensors, tmp_path, file_names):
    model, loaded = Scalar(), Scalar(5.0)
    model.twin, loaded.twin = model.w, loaded.w
    import_tensors(dict.fromkeys([*file_names, "obsolete"], model.w.detach()))
    model.step(optimizer := RemoteOptimizer(model, optim.SGD(model.parameters(), 0.1), client, session_id))
    optimizer.session.export(path := tmp_path / "export.safetensors", weights_only=True)
    load_model(loaded, path)
    assert loaded.twin.item() == 0.9


def test_local_sgd_default_outer_rule_is_that_of_imported_session(client, session_id, import_tensors):
    import_tensors(Scalar().state_dict(), SGD(0.25))
    for expected in (0.75, 0.5625):
        outer = LocalSGD(model := Scalar(9.0), client, session_id)
        model.w.data.zero_()
        outer.sync()
        assert model.w.item() == expected


def test_imported_session_that_lacks_model_tensors_is_refused_by_name(client, session_id, import_tensors):
    import_tensors(Scalar().state_dict())
    model = nn.Sequential(Scalar())
    with pytest.raises(optstep.AlreadyExists, match=r'lacks the model\'s "0.w". It has "w"'):
        RemoteOptimizer(model, optim.SGD(model.parameters()), client, session_id)


def test_imported_export_continues_with_its_state_and_refuses_another_rule(client, session_id, tmp_path):
    local, first, model = build_mlp(), build_mlp(), build_mlp(seed=1)
    train(local, optim.Adam(local.parameters()), 4)
    train(first, optimizer := RemoteOptimizer(first, optim.Adam(first.parameters()), client, session_id), 2)
    optimizer.session.export(path := tmp_path / "export.safetensors")
    optimizer.session.delete()
    client.import_session(session_id, path, optstep.Adam())
    with pytest.raises(optstep.AlreadyExists, match="Adam"):
        RemoteOptimizer(model, optim.SGD(model.parameters()), client, session_id, resume="server")
    train(model, RemoteOptimizer(model, optim.Adam(model.parameters()), client, session_id, resume="server"), [2, 3])
    assert_same(model, local)


def test_weights_only_export_has_own_dtypes_and_shapes_of_model(client, session_id, tmp_path):
    model = nn.ParameterList([torch.ones(2, dtype=dtype) for dtype in (torch.complex64, torch.bfloat16, torch.float16)])
    model.register_buffer("float8", torch.tensor([[0.5, 3]]).to(torch.float8_e4m3fn))
    model.register_buffer("count", torch.tensor(7))
    outside_model = torch.ones(1, requires_grad=True)
    optimizer = RemoteOptimizer(model, optim.Adam([*model, outside_model], 0.1), client, session_id)
    sum(parameter.abs().sum() for parameter in model).backward()
    optimizer.step()
    optimizer.session.export(path := tmp_path / "export.safetensors", weights_only=True)
    torch.testing.assert_close(load_file(path), dict(model.state_dict()), rtol=0, atol=0)
