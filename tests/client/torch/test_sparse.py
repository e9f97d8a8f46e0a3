"""Sparse embeddings."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

import optstep
from tests.support.torch_models import assert_same, pull_tensors, run_concurrently

LOOKUPS = [[0, 0, 3], [5], [], [3, 1, 3], [7, 0]]

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def build_table(**options):
    torch.manual_seed(0)
    return nn.Embedding(8, 3, sparse=True, dtype=torch.float64, **options)


def run_lookup_step(model, optimizer, rows):
    optimizer.zero_grad()
    model(torch.tensor(rows, dtype=torch.int64)).sin().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "make",
    [optim.SparseAdam, optim.Adagrad, optim.SGD, partial(optim.SGD, momentum=0.9, dampening=0.1)],
    ids=["SparseAdam", "Adagrad", "SGD", "SGD with momentum"],
)
def test_sparse_embedding_wrapped_mid_run_matches_local(remote, make):
    local, model = build_table(padding_idx=1), build_table(padding_idx=1)
    expected, optimizer = make(local.parameters(), lr=0.1), make(model.parameters(), lr=0.1)
    for step, rows in enumerate(LOOKUPS * 2):
        if step == 2:
            optimizer = remote(model, optimizer)
        run_lookup_step(local, expected, rows)
        run_lookup_step(model, optimizer, rows)
        assert_same(model, local)
    assert optimizer.session.version == 8  # No step mistook its own rows for an edit.
    torch.testing.assert_close(pull_tensors(optimizer.session), dict(local.state_dict()))


@pytest.mark.parametrize("options", [{}, {"max_norm": 1.0}])
def test_sparse_embedding_with_row_edits_matches_local(remote, options):
    local, model = build_table(**options), build_table(**options)
    make = partial(optim.SparseAdam, lr=0.1)
    for each, optimizer in ((local, make(local.parameters())), (model, remote(model, make(model.parameters())))):
        for rows in LOOKUPS:
            run_lookup_step(each, optimizer, rows)
            each.weight.data[7] *= 0.5
    assert_same(model, local)


def test_sparse_state_dict_loads_into_local_sparse_adam(remote):
    local, model = build_table(), build_table()
    expected, optimizer = optim.SparseAdam(local.parameters()), remote(model, optim.SparseAdam(model.parameters()))
    for each, step_optimizer in ((local, expected), (model, optimizer)):
        run_lookup_step(each, step_optimizer, [0, 2])
    (back := optim.SparseAdam(model.parameters())).load_state_dict(optimizer.state_dict())
    for each, step_optimizer in ((local, expected), (model, back)):
        run_lookup_step(each, step_optimizer, [2, 3])
    assert_same(model, local)


@pytest.mark.parametrize(
    ("make", "expected_name"),
    [(optim.Adam, "Adam does not take"), (partial(optim.Adagrad, weight_decay=0.1), "weight_decay")],
)
def test_sparse_gradient_with_unsupported_rule_is_refused_by_name(remote, make, expected_name):
    model = build_table()
    with pytest.raises(optstep.InvalidArgument, match=expected_name):
        run_lookup_step(model, remote(model, make(model.parameters())), [0])


def test_sparse_sync_workers_receive_rows_of_others(remote):
    local = build_table()
    models = [copy.deepcopy(local) for _ in range(2)]
    workers = [remote(each, optim.SGD(each.parameters(), 0.2), aggregation=optstep.Sync(2)) for each in models]
    expected = optim.SGD(local.parameters(), 0.1)
    for first, second in (([0, 1], [1, 2]), ([2], [0])):
        run_concurrently(
            partial(run_lookup_step, models[0], workers[0], first),
            partial(run_lookup_step, models[1], workers[1], second),
        )
        run_lookup_step(local, expected, first + second)
    for model in models:
        assert_same(model, local)
