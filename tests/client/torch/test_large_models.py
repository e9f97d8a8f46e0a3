"""Models that are copied and checked in bulk: those of large tensors, and those of many. Each keeps its own memory."""

import contextlib
import copy

import pytest
import torch
from torch import nn, optim

import optstep
from optstep.torch import RemoteOptimizer
from tests.support.proxy import REPLY, Proxy
from tests.support.torch_models import assert_same, compute_loss, generate_batch, run_concurrently, train


@pytest.fixture
def start_unix_server(start_server, tmp_path_factory):
    return lambda *flags: start_server(*flags, listen=f"unix:{tmp_path_factory.mktemp('s')}/socket")


@pytest.fixture(params=["row-major", "transposed", "flat buffer"])
def build_wide_model(request):
    """Makes a model with one weight of 10 MB among small tensors."""

    def make(norm=True):
        torch.manual_seed(0)
        middle = nn.BatchNorm1d(1100) if norm else nn.Tanh()
        rest = [nn.Linear(3, 3) for _ in range(50 * (request.param == "flat buffer"))]
        model = nn.Sequential(nn.Linear(4, 1100), middle, nn.Linear(1100, 1100), nn.Tanh(), nn.Linear(1100, 3), *rest)
        model.double()
        if request.param != "row-major":
            model[2].weight.data = model[2].weight.data.T
        return model

    make.uses_flat_buffer = request.param == "flat buffer"
    return make


def build_sgd(model):
    return optim.SGD(model.parameters(), 0.001, momentum=0.9)


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["1GiB", "32MiB"])
def test_large_model_with_or_without_shared_memory_matches_local(start_unix_server, build_wide_model, budget):
    local, model = build_wide_model(), build_wide_model()
    view = model[2].weight.detach()[5]
    with start_unix_server(f"--transfer-budget={budget}").connect() as client:
        optimizer = RemoteOptimizer(model, build_sgd(model), client, "run")
        for each, step_optimizer in ((local, build_sgd(local)), (model, optimizer)):
            train(each, step_optimizer, range(2))
            for edited in (each[2].weight, each[4].bias):
                edited.data[-1] += 0.5
                train(each, step_optimizer, range(2, 4))
            each[0].requires_grad_(False)  # Its gradient is None for one step.
            train(each, step_optimizer, [4])
            each[0].requires_grad_(True)
            train(each, step_optimizer, [5])
        assert_same(model, local)
        assert torch.equal(view, model[2].weight[5])
        assert optimizer.session.version == 8 + 2
        assert bool(optimizer._synchronizer._flat_buffer) == build_wide_model.uses_flat_buffer


@pytest.mark.slow
def test_large_model_sync_workers_match_one_process_and_refuse_edits(start_unix_server, build_wide_model):
    local, models = build_wide_model(norm=False), [build_wide_model(norm=False), build_wide_model(norm=False)]
    expected = build_sgd(local)
    with start_unix_server().connect() as client:
        workers = [RemoteOptimizer(model, build_sgd(model), client, "run", optstep.Sync(2)) for model in models]
        for step in range(3):
            for model, optimizer, rows in zip(
                [local, *models], [expected, *workers], (slice(8), slice(4), slice(4, 8)), strict=True
            ):
                optimizer.zero_grad()
                compute_loss(model, generate_batch(step)[rows]).backward()
            run_concurrently(expected.step, *(worker.step for worker in workers))
        assert_same(models[0], local)
        assert_same(models[1], local)
        models[0][2].weight.data[1099, 1099] += 1
        with pytest.raises(optstep.Conflict, match=r"2\.weight"):
            workers[0].step()


@pytest.mark.parametrize("download", [None, "bfloat16"])
def test_edit_detection_in_any_chunk_of_large_tensor_is_exact(remote, download):
    chunk_size = 2**20
    model = nn.ParameterList([torch.arange(2.0 * chunk_size + 1), torch.zeros(0), torch.tensor(1.0)])
    optimizer = remote(model, optim.SGD(model.parameters(), lr=1), download=download)
    for parameter in model:
        parameter.grad = torch.zeros_like(parameter)
    weights = model[0].data

    def swap_chunks():
        weights[: 2 * chunk_size] = weights[: 2 * chunk_size].roll(chunk_size)

    edits = [
        *(weights[at].neg_ for at in (1, chunk_size - 1, chunk_size, 2 * chunk_size)),
        swap_chunks,
        model[2].data.neg_,
    ]
    for count, edit in enumerate(edits, 1):
        optimizer.step()
        edit()
        expected = copy.deepcopy(model)
        optimizer.step()
        assert_same(model, expected, 0)
        assert optimizer.session.version == 3 * count


@pytest.mark.parametrize("size", [3, 300])
def test_reallocated_or_transposed_weights_match_local(remote, size):
    local = nn.ParameterList([torch.arange(size**2.0).reshape(size, size), *torch.zeros(9, 1).unbind()])
    model = copy.deepcopy(local)
    for each, optimizer in ((local, build_sgd(local)), (model, remote(model, build_sgd(model)))):
        for change in (torch.detach, torch.detach, torch.t, torch.clone, torch.neg, torch.t):
            each[0].data = change(each[0].data)
            for parameter in each:
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
    assert_same(model, local, 1e-6)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("rows", [4, 40_000], ids=["small", "large"])
def test_sparse_gradient_among_dense_changes_only_its_rows(remote, rows):
    local = nn.ParameterList([torch.ones(rows, 2), *torch.zeros(9, 1).unbind()])
    model = copy.deepcopy(local)
    for each, optimizer in ((local, optim.Adagrad(local)), (model, remote(model, optim.Adagrad(model)))):
        for sparse in (False, True, False):
            optimizer.zero_grad()
            (nn.functional.embedding(torch.tensor([1, 1]), each[0], sparse=sparse).sum() + sum(each[1:])).backward()
            optimizer.step()
    assert_same(model, local, 1e-6)


@pytest.mark.slow
def test_weights_reallocated_during_interrupted_step_get_its_result(server, client, session_id):
    model = nn.ParameterList(torch.zeros(40, 3).clone().unbind())
    with Proxy(server.address) as proxy, optstep.connect(proxy.address, timeout=2) as short_timeout_client:
        optimizer = RemoteOptimizer(
            model, optim.SGD(model.parameters(), 1), short_timeout_client, session_id, durable=False
        )
        for parameter in model:
            parameter.grad = torch.ones(3)
        optimizer.step()
        proxy.drop(REPLY, then_refuse=True)
        with pytest.raises((optstep.Unavailable, optstep.DeadlineExceeded)):
            optimizer.step()
        model[7].data, proxy.refusing = model[7].data.clone(), False
        for _ in range(30):  # Reconnecting can take longer than the timeout.
            with contextlib.suppress(optstep.Unavailable, optstep.DeadlineExceeded):
                optimizer.step()
                break
        assert optimizer._synchronizer._flat_buffer and {value for each in model for value in each.tolist()} == {-2}
    assert client.session(session_id).version == 2
