"""The adapters follow the model as it is now, or refuse by name."""

import copy
import pickle
from functools import partial

import pytest
import torch
from safetensors.torch import load_model
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

import optstep
from optstep import SGD, Async, Sync
from optstep.torch import LocalSGD, RemoteOptimizer
from tests.support.proxy import REPLY, REQUEST, Proxy
from tests.support.torch_models import Scalar, assert_same, build_mlp, pull_tensors, run_concurrently, train

PAIR = Sync(2, timeout=120)
momentum = partial(optim.SGD, lr=0.1, momentum=0.9)


def replace_submodule(model, optimizer):
    model[0] = copy.deepcopy(model[0])


def replace_submodule_in_optimizer_too(model, optimizer):
    replace_submodule(model, optimizer)
    optimizer.param_groups[0]["params"] = list(model.parameters())


def swap_submodules(model, optimizer):
    model[4], model[5] = model[5], model[4]


CHANGES = {
    "replace": replace_submodule,
    "replace in the optimizer too": replace_submodule_in_optimizer_too,
    "swap": swap_submodules,
    "insert": lambda model, optimizer: model.insert(4, nn.Tanh()),
    "delete": lambda model, optimizer: model.pop(4),
    "tie": lambda model, optimizer: setattr(model[5], "weight", model[4].weight),
    "add": lambda model, optimizer: model.append(nn.BatchNorm1d(3).double()),
    "wrap": lambda model, optimizer: model.__setitem__(3, nn.Sequential(model[3])),
    "prune": lambda model, optimizer: prune.l1_unstructured(model[0], "weight", 0.5),
    "remove": lambda model, optimizer: model.pop(5),
    "assign": lambda model, optimizer: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_remote_optimizer_changed_submodules_match_local_optimizer(remote, change, tmp_path):
    local = build_mlp().extend([nn.Linear(3, 3).double(), nn.Linear(3, 3).double()])
    model = copy.deepcopy(local)
    wrapped = remote(model, momentum(model.parameters()))
    for each, optimizer in ((local, momentum(local.parameters())), (model, wrapped)):
        train(each, optimizer, range(2))
        CHANGES[change](each, optimizer)
        train(each, optimizer, range(2, 5))
    assert_same(model, local)
    wrapped.state_dict()
    wrapped.session.export(path := tmp_path / "model.safetensors", weights_only=True)
    load_model(model, path)
    wrapped.session.restore(path)
    wrapped.pull()
    assert_same(model, local)


def test_renumbered_layers_are_refused_by_name_if_shared_or_of_another_shape(client, session_id):
    for aggregation, index, message in ((Sync(1), 4, "under other keys"), (None, 0, '"1.weight" has changed from')):
        model = nn.Sequential(nn.Linear(4, 3), *(nn.Linear(3, 3) for _ in range(5)))
        optimizer = RemoteOptimizer(model, momentum(model.parameters()), client, session_id, aggregation)
        model.insert(index, nn.Tanh())
        for _ in range(2):
            with pytest.raises(optstep.InvalidArgument, match=message):
                train(model, optimizer, 1)
        assert optimizer.session.info().version == 0
        optimizer.session.delete()


def test_local_sgd_replaced_submodule_is_synced(client, session_id):
    model = nn.Sequential(Scalar())
    outer = LocalSGD(model, client, session_id, SGD(0.5), durable=False)
    model[0] = Scalar(0.6)
    outer.sync()
    assert (model[0].w.item(), pull_tensors(outer.session)["0.w"].item()) == pytest.approx((0.8, 0.8))
    model[0] = Scalar(dtype=torch.float32)
    with pytest.raises(optstep.InvalidArgument, match=r'"0.w" has changed from torch.float64'):
        outer.sync()


def test_local_sgd_added_submodule_is_refused_until_published(client, session_id):
    models = nn.Sequential(Scalar()), nn.Sequential(Scalar())
    first, second = (LocalSGD(model, client, session_id, SGD(1), PAIR, durable=False) for model in models)
    for model, value in zip(models, (5.0, 6.0), strict=True):
        model.append(Scalar(value))
    with pytest.raises(optstep.InvalidArgument, match=r'gained "1.w".*publish\(\)'):
        first.sync()
    first.publish()
    second.pull()
    models[1][1].w.data -= 1
    run_concurrently(first.sync, second.sync)
    assert [model[1].w.item() for model in models] == [4.5, 4.5]


@pytest.mark.parametrize(
    "make_views",
    [lambda base: (base, base[2:]), lambda base: (base[1:, 1:], base.T[:2]), lambda base: (base[0].expand(2, 4),)],
    ids=["offset", "strided", "broadcast"],
)
def test_overlapping_parameters_are_refused_by_name(remote, make_views):
    model = nn.ParameterList(map(nn.Parameter, make_views(torch.ones(4, 4))))
    with pytest.raises(optstep.InvalidArgument, match='"0"'):
        remote(model, momentum(model.parameters()))


def test_interleaved_parameters_train_until_they_are_made_to_overlap(remote):
    base = torch.ones(4, 4)
    model = nn.ParameterList([nn.Parameter(base[:, :2]), nn.Parameter(base[:, 2:])])
    optimizer = remote(model, momentum(model.parameters()))
    (model[0].sum() + 2 * model[1].sum()).backward()
    optimizer.step()
    assert base[3].tolist() == pytest.approx([0.9, 0.9, 0.8, 0.8])
    model[1].data = base[:, 1:3]
    with pytest.raises(optstep.InvalidArgument, match='"0" and "1" overlap'):
        optimizer.step()


LAZY_VIEWS = {
    "negative": lambda values: torch.complex(values, -values).conj().imag,
    "contiguous negative": lambda values: (-values)._neg_view(),
    "negative bfloat16": lambda values: (-values.bfloat16())._neg_view(),
    "conjugate": lambda values: torch.complex(values, -values).conj(),
}


@pytest.mark.parametrize("view", LAZY_VIEWS)
@pytest.mark.parametrize("lazy", ["parameter", "gradient", "both"])
def test_lazy_views_step_as_their_values(remote, view, lazy):
    def make(values, role):
        tensor = LAZY_VIEWS[view](torch.tensor(values))
        return tensor if lazy in (role, "both") else tensor.resolve_conj().resolve_neg()

    model = nn.ParameterList([nn.Parameter(make([4.0, 8.0], "parameter"))])
    optimizer = remote(model, optim.SGD(model.parameters(), 0.5))
    for _ in range(2):
        model[0].grad = make([1.0, 2.0], "gradient")
        optimizer.step()
    assert model[0].tolist() == make([3.0, 6.0], "expected").tolist()
    assert optimizer.session.version == 2


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copy_of_either_optimizer_is_refused(remote, duplicate):
    model = Scalar()
    optimizer = remote(model, wrapped := momentum(model.parameters()))
    for each in (optimizer, wrapped):
        with pytest.raises(TypeError, match=r"state_dict\(\)"):
            duplicate(each)


class Delegating(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def state_dict(self, *args, **kwargs):
        return self.inner.state_dict(*args, **kwargs)


@pytest.mark.parametrize(
    "wrap_module",
    [checkpoint_wrapper, lambda model: nn.Sequential(*map(checkpoint_wrapper, model)), Delegating, torch.compile],
    ids=["checkpoint", "nested checkpoint", "override", "compile"],
)
def test_tensor_names_under_wrapper_are_state_dict_keys(remote, wrap_module):
    model = build_mlp(norm=True)
    model.add_module("my_orig_mod", nn.Linear(1, 1))
    if wrap_module not in (checkpoint_wrapper, Delegating, torch.compile):
        model = nn.Sequential(*model)
    keys = set(model.state_dict())
    assert set(remote(wrap_module(model), momentum(model.parameters())).session.pull()) == keys


def test_data_parallel_model_joins_session_of_plain_model(remote):
    train(first := build_mlp(), remote(first, momentum(first.parameters())), 2)
    remote(nn.DataParallel(model := build_mlp(seed=1)), momentum(model.parameters()), resume="server")
    assert_same(model, first, 0)


@pytest.mark.filterwarnings("ignore:.*(Sparse|quantize|nested|Complex)")
@pytest.mark.parametrize("adapter", ["RemoteOptimizer", "LocalSGD"])
def test_unoptimized_tensors_of_any_dtype_or_layout_are_accepted(client, session_id, adapter):
    def build_model(value):
        model, values = Scalar(), torch.full((2, 2), value)
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.complex32, torch.uint16):
            model.register_parameter(str(dtype)[6:], nn.Parameter(values.to(dtype), requires_grad=False))
        model.register_parameter("mask", nn.Parameter(torch.tensor([value, -torch.inf]), requires_grad=False))
        model.register_buffer("coo", values.to_sparse())
        model.register_buffer("csr", values.to_sparse_csr())
        model.register_buffer("quantized", torch.quantize_per_tensor(values, 0.5, 0, torch.qint8))
        if adapter == "LocalSGD":
            return model, LocalSGD(model, client, session_id, SGD(1), Async(), durable=False).sync
        return model, RemoteOptimizer(model, momentum([model.w]), client, session_id, Async(), durable=False).step

    (first, step_first), (second, step_second) = build_model(2.0), build_model(3.0)
    first.w.grad = torch.ones_like(first.w)
    if adapter == "LocalSGD":
        first.w.data.fill_(0.9)
    step_first()
    step_second()
    assert second.w.item() == pytest.approx(0.9)
    assert second.float8_e4m3fn.float().tolist() == second.float8_e5m2.float().tolist() == [[2, 2], [2, 2]]
    assert (second.mask.tolist(), second.coo.sum().item()) == ([2, -torch.inf], 12)


def build_lora_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 3)).requires_grad_(False)
    model.register_buffer("table", torch.rand(500, 500))
    model[2].requires_grad_(True)
    return model


@pytest.mark.parametrize("aggregation", [None, Sync(1), Async()])
@pytest.mark.parametrize("adapter", ["RemoteOptimizer", "LocalSGD"])
def test_frozen_weights_cross_the_wire_once_and_are_never_rounded(server, session_id, adapter, aggregation):
    frozen_bytes = 2 * 500 * 500 * 4
    for direction in (REQUEST, REPLY):  # The creator uploads them, and a joining worker downloads them.
        model, options = build_lora_model(), {"aggregation": aggregation, "durable": False, "download": "bfloat16"}
        with Proxy(server.address) as proxy, optstep.connect(proxy.address) as client:
            inner = optim.AdamW(model.parameters())
            if adapter == "LocalSGD":
                remote = LocalSGD(model, client, session_id, **options)
            else:
                inner = remote = RemoteOptimizer(model, inner, client, session_id, resume="local", **options)
            for step in range(2):
                train(model, inner, [step])
                if adapter == "LocalSGD":
                    remote.sync()
                    remote.sync(weight=0)
                if step == 0:
                    checkpoint = copy.deepcopy(remote.state_dict())
            remote.load_state_dict(checkpoint)
            remote.publish()
            remote.pull()
        assert proxy.forwarded_bytes[direction] > frozen_bytes
        assert sum(proxy.forwarded_bytes.values()) < 1.2 * frozen_bytes
        assert_same(model[1], build_lora_model()[1], 0)
        assert torch.equal(model.table, build_lora_model().table)


def test_joining_downloads_weights_and_no_optimizer_state(server, client, session_id):
    first, second = nn.Linear(500, 500), nn.Linear(500, 500)
    first(torch.ones(500)).sum().backward()
    RemoteOptimizer(first, optim.Adam(first.parameters()), client, session_id, Async(), durable=False).step()
    with Proxy(server.address) as proxy, optstep.connect(proxy.address) as counted:
        RemoteOptimizer(second, optim.Adam(second.parameters()), counted, session_id, Async())
    assert_same(second, first, 0)
    assert sum(proxy.forwarded_bytes.values()) < 1.1 * first.weight.nbytes


def test_tensor_frozen_in_one_worker_receives_training_of_another(client, session_id):
    models = [nn.ParameterList([torch.ones(1), torch.ones(1)]) for _ in range(2)]
    models[1][1].requires_grad_(False)
    outers = [LocalSGD(model, client, session_id, SGD(1), PAIR, durable=False) for model in models]
    models[0][1].data.zero_()
    run_concurrently(*(outer.sync for outer in outers))
    assert [model[1].item() for model in models] == [0.5, 0.5]


@pytest.mark.parametrize("upload", ["publish", "state_dict"])
def test_sparse_embedding_edit_to_unused_row_reaches_session(remote, upload):
    model = nn.Embedding(8, 2, sparse=True)
    optimizer = remote(model, optim.SparseAdam(model.parameters()))
    model.weight.data[7] = 5
    model(torch.tensor([0])).sum().backward()
    optimizer.step()
    getattr(optimizer, upload)()
    assert pull_tensors(optimizer.session)["weight"][7].tolist() == [5, 5]
