"""Sessions against torch.optim itself, over random options."""

import uuid

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optstep
from optstep import Group, Rows

LR = st.floats(0.001, 0.3)
DECAY = st.floats(0.05, 0.95)
EPS = st.sampled_from([1e-8, 1e-4, 0.1])
FLAG = st.booleans()
BETAS = st.tuples(st.just(0.0) | DECAY, st.floats(0.05, 0.999))
COMMON_OPTIONS = {"lr": LR, "weight_decay": st.just(0.0) | DECAY, "maximize": FLAG}

# For each rule: the options that are drawn once, since they determine its state slots, and those drawn for every step.
OPTIONS = {
    "SGD": [
        ({}, COMMON_OPTIONS),
        ({}, {**COMMON_OPTIONS, "momentum": DECAY, "dampening": st.floats(0, 1)}),
        ({}, {**COMMON_OPTIONS, "momentum": DECAY, "nesterov": FLAG}),
    ],
    "Adam": [({"amsgrad": FLAG}, {**COMMON_OPTIONS, "betas": BETAS, "eps": EPS, "decoupled_weight_decay": FLAG})],
    "AdamW": [({"amsgrad": FLAG}, {**COMMON_OPTIONS, "betas": BETAS, "eps": EPS})],
    "RMSprop": [
        ({"centered": FLAG}, {**COMMON_OPTIONS, "alpha": DECAY, "eps": EPS}),
        ({"centered": FLAG}, {**COMMON_OPTIONS, "alpha": DECAY, "eps": EPS, "momentum": DECAY}),
    ],
    "Adagrad": [
        ({"initial_accumulator_value": st.floats(0, 1)}, {**COMMON_OPTIONS, "lr_decay": st.floats(0, 1), "eps": EPS})
    ],
}
SPARSE_OPTIONS = {
    "SparseAdam": {"lr": LR, "betas": BETAS, "eps": EPS, "maximize": FLAG},
    "Adagrad": {"lr": LR, "lr_decay": DECAY, "eps": EPS, "initial_accumulator_value": st.floats(0, 1)},
    "SGD": {"lr": LR, "maximize": FLAG},
}
STEPS = 5


@st.composite
def generate_schedule(draw, name):
    fixed, changing = draw(st.sampled_from(OPTIONS[name]))
    fixed = draw(st.fixed_dictionaries(fixed))
    return name, [fixed | draw(st.fixed_dictionaries(changing)) for _ in range(STEPS)]


def assert_matches_torch(session, optimizers, tensors, tolerance):
    params, state = session.checkpoint()
    for name, tensor in tensors.items():
        assert_allclose(params[name], tensor.numpy(), rtol=tolerance, atol=tolerance)
        for optimizer in optimizers:
            for slot, expected in optimizer.state.get(tensor, {}).items():
                assert_allclose(state[slot][name], np.asarray(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("first_rule_name", OPTIONS)
@settings(max_examples=20)
@given(data=st.data(), clip_norm=st.none() | st.floats(0.5, 8), seed=st.integers(0, 99))
def test_groups_with_changing_options_and_clipping_match_torch(client, first_rule_name, data, clip_norm, seed):
    groups = [
        data.draw(generate_schedule(first_rule_name)),
        data.draw(st.sampled_from(list(OPTIONS)).flatmap(generate_schedule)),
    ]
    group_members = [["a", "c"], ["b", "d"]]
    random = np.random.default_rng(seed)
    shapes = {"a": (3, 4), "b": (5,), "c": (), "d": (2, 1, 2)}
    tensors = {name: torch.tensor(random.normal(size=shape)) for name, shape in shapes.items()}
    optimizers = [
        getattr(torch.optim, rule_name)([tensors[name] for name in names], **schedule[0])
        for names, (rule_name, schedule) in zip(group_members, groups, strict=True)
    ]
    rules = [[getattr(optstep, rule_name)(**schedule[step]) for rule_name, schedule in groups] for step in range(STEPS)]
    session = client.create_session(
        uuid.uuid4().hex,
        tensors,
        list(map(Group, group_members, rules[0], strict=True)),
        durable=False,
        clip_norm=clip_norm,
    )
    for step in range(STEPS):
        # Leaving gradients out makes the tensors' step counts differ.
        grads = {name: random.normal(size=shape) if random.random() < 0.8 else None for name, shape in shapes.items()}
        session.push(grads, rule=rules[step])
        for name, tensor in tensors.items():
            tensor.grad = None if grads[name] is None else torch.tensor(grads[name])
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(tensors.values(), clip_norm)
        for optimizer, (_, schedule) in zip(optimizers, groups, strict=True):
            optimizer.param_groups[0].update(schedule[step])
            optimizer.step()
        assert_matches_torch(session, optimizers, tensors, 1e-11)
    session.delete()


@pytest.mark.parametrize("rule_name", SPARSE_OPTIONS)
@settings(max_examples=20)
@given(
    data=st.data(),
    dtype=st.sampled_from([np.float64, np.float32]),
    row_indices=st.lists(st.lists(st.integers(0, 5), max_size=8), min_size=STEPS, max_size=STEPS),
)
def test_sparse_steps_with_random_options_match_torch(client, rule_name, data, dtype, row_indices):
    options, random = data.draw(st.fixed_dictionaries(SPARSE_OPTIONS[rule_name])), np.random.default_rng(0)
    table = torch.tensor(random.normal(size=(6, 3)).astype(dtype))
    optimizer = getattr(torch.optim, rule_name)([table], **options)
    session = client.create_session(
        uuid.uuid4().hex, {"t": table}, getattr(optstep, rule_name)(**options), durable=False
    )
    tolerance = 1e-12 if dtype is np.float64 else 1e-5
    for indices in row_indices:
        values = random.normal(size=(len(indices), 3)).astype(dtype)
        table.grad = torch.sparse_coo_tensor([indices], torch.tensor(values), table.shape, check_invariants=True)
        optimizer.step()
        result = session.step({"t": Rows(indices, values)})["t"]
        assert_allclose(result.values, table.numpy()[indices], rtol=tolerance, atol=tolerance)
        assert_matches_torch(session, [optimizer], {"t": table}, tolerance)
    session.delete()


def test_apply_with_torch_state_matches_next_torch_step(client):
    w = torch.tensor([1.0, -2.0], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([w], lr=0.1)
    w.grad = torch.ones_like(w)
    optimizer.step()
    w.grad = w.detach() * 3
    result, _ = client.apply(optstep.Adam(0.1), w, w.grad, optimizer.state[w])
    optimizer.step()
    assert_allclose(result, w.detach().numpy(), rtol=1e-12)


@pytest.mark.parametrize("rule_name", ["Adam", "RMSprop"])
def test_parallel_step_in_float32_matches_torch(client, session_id, rule_name):
    values = np.random.default_rng(0).standard_normal((3, 1_100_003), np.float32)
    w = torch.tensor(values[0])
    optimizer = getattr(torch.optim, rule_name)([w])
    session = client.create_session(session_id, {"w": w}, getattr(optstep, rule_name)(), durable=False)
    # An unclipped step is computed incrementally during the upload, and a clipped step after it.
    for grads, clip_norm in zip(values[1:], [None, 1e9], strict=True):
        session.push({"w": grads}, clip_norm=clip_norm)
        w.grad = torch.tensor(grads)
        optimizer.step()
    assert_matches_torch(session, [optimizer], {"w": w}, 1e-6)
