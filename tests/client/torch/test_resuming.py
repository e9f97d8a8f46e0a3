"""A run that stops and starts again ends as an undisturbed one, or says why it cannot."""

import io
from functools import partial

import pytest
import torch
from torch import optim

import optstep
from optstep.torch import LocalSGD, RemoteOptimizer
from tests.support.proxy import REPLY, REQUEST, Proxy
from tests.support.torch_models import Scalar, assert_same, build_mlp, pull_tensors, train

adam = partial(optim.AdamW, lr=0.05)


def build_warm_up(optimizer):
    return optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 8))


def save_and_load(*objects):
    torch.save([item.state_dict() for item in objects], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("lost", [False, True], ids=["session ahead", "session lost"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "order", ["model optimizer wrap", "wrap model optimizer", "wrap optimizer model", "optimizer wrap model"]
)
def test_preempted_run_matches_undisturbed_run(remote, client, session_id, order, dtype, lost):
    first = build_mlp(dtype=dtype, norm=True)
    optimizer = remote(first, adam(first.parameters()))
    train(first, optimizer, range(4), scheduler := build_warm_up(optimizer))
    saved = save_and_load(first, optimizer, scheduler)
    train(first, optimizer, range(4, 10), scheduler)
    undisturbed = save_and_load(optimizer)[0]["state"]
    if lost:
        client.delete_session(session_id)

    model = build_mlp(seed=1, dtype=dtype, norm=True)
    scheduler = build_warm_up(optimizer := adam(model.parameters()))
    for action in order.split():
        if action == "wrap":
            optimizer = remote(model, optimizer)
        else:
            model.load_state_dict(saved[0]) if action == "model" else optimizer.load_state_dict(saved[1])
    scheduler.load_state_dict(saved[2])
    assert optimizer.steps == 4
    train(model, optimizer, range(4, 10), scheduler)
    assert_same(model, first, 0)
    torch.testing.assert_close(optimizer.state_dict()["state"], undisturbed, rtol=0, atol=0)


def test_load_state_dict_rewinds_weights_state_and_steps_in_one_change(remote):
    local, model = build_mlp(), build_mlp()
    optimizer = remote(model, adam(model.parameters()))
    weights, state = save_and_load(model, optimizer)
    train(model, optimizer, 3)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert (optimizer.session.info().version, optimizer.steps) == (4, 0)
    torch.testing.assert_close(pull_tensors(optimizer.session), dict(weights))
    train(model, optimizer, 2)
    train(local, adam(local.parameters()), 2)
    assert_same(model, local)
    assert optimizer.session.version == 6


def test_checkpoint_of_other_model_is_refused_and_changes_nothing(remote):
    model, other = Scalar(), torch.nn.Linear(4, 3, bias=False)
    train(other, foreign := adam(other.parameters(), lr=0.5), 1)
    optimizer = remote(model, adam(model.parameters(), weight_decay=0))
    with pytest.raises(optstep.InvalidArgument, match='exp_avg of "w" has shape'):
        optimizer.load_state_dict(foreign.state_dict())
    assert model.step(optimizer) == pytest.approx(0.95)


@pytest.fixture
def trained_model(remote):
    """A model whose run has left its session at step 2."""
    model = Scalar()
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1, momentum=0.9))
    model.step(optimizer)
    model.step(optimizer)
    return model


def test_step_with_differing_session_raises_conflict(remote, trained_model):
    model = Scalar()
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1, momentum=0.9))
    for _ in range(2):
        with pytest.raises(optstep.Conflict, match=r'resume="server".*resume="local"'):
            model.step(optimizer)
        optimizer.load_state_dict(optimizer.state_dict())  # As Accelerator.prepare does. It makes no choice.
    assert (model.w.item(), optimizer.session.info().version) == (1, 2)


@pytest.mark.parametrize(
    ("resume", "same", "expected", "steps"),
    [("server", False, 0.439, 3), ("local", False, 0.9, 1), (None, True, 0.439, 3)],
)
def test_resume_policy_selects_weights_and_state(remote, trained_model, resume, same, expected, steps):
    model = Scalar(trained_model.w.item() if same else 1.0)
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1, momentum=0.9), resume=resume)
    assert (model.step(optimizer), optimizer.steps) == pytest.approx((expected, steps))


def test_resume_local_with_other_optimizer_type_replaces_rule(remote, trained_model):
    model = Scalar()
    assert model.step(remote(model, optim.Adam(model.parameters(), 0.1), resume="local")) == pytest.approx(0.9)


def test_optimizer_wrapped_twice_uses_session_state(remote):
    model = Scalar()
    model.step(wrapped := optim.SGD(model.parameters(), 0.1, momentum=0.9))
    model.step(remote(model, wrapped))
    assert model.step(remote(model, wrapped)) == pytest.approx(0.439)


@pytest.mark.parametrize("options", [{}, {"aggregation": optstep.Async()}])
def test_session_of_other_model_or_aggregation_is_refused(remote, trained_model, options):
    model = Scalar() if options else build_mlp()
    with pytest.raises(optstep.AlreadyExists):
        remote(model, optim.SGD(model.parameters(), 0.1, momentum=0.9), resume="local", **options)


def test_lone_worker_after_other_writer_raises_conflict(remote):
    old, new = Scalar(), Scalar()
    replaced = remote(old, optim.SGD(old.parameters(), 0.1))
    new.step(remote(new, optim.SGD(new.parameters(), 0.1)))
    with pytest.raises(optstep.Conflict, match=r"pull\(\)"):
        old.step(replaced)
    replaced.pull()
    assert old.step(replaced) == pytest.approx(0.8)


@pytest.fixture
def faulty_connection(server):
    """A client, and a function that runs a call while the next request or reply is lost, and returns its error."""
    with Proxy(server.address) as proxy, optstep.connect(proxy.address, timeout=2) as client:

        def fail(direction, call):
            proxy.drop(direction, then_refuse=True)
            with pytest.raises(optstep.Error) as caught:
                call()
            proxy.refusing = False
            return caught.value

        yield client, fail


def retry_until_connected(call):
    """Call until the connection is back."""
    for _ in range(30):
        try:
            return call()
        except optstep.Unavailable, optstep.DeadlineExceeded:
            continue
    raise AssertionError("the server stayed out of reach")


@pytest.mark.slow
def test_interrupted_step_retried_any_way_applies_once(faulty_connection, session_id):
    (client, fail), model = faulty_connection, Scalar()
    optimizer = RemoteOptimizer(model, optim.SGD(model.parameters(), 0.1), client, session_id, durable=False)
    error = fail(REPLY, partial(model.step, optimizer))
    assert error.may_have_applied
    retry_until_connected(optimizer.step)
    error.retry()
    assert (model.w.item(), optimizer.steps) == pytest.approx((0.9, 1))

    error = fail(REQUEST, partial(model.step, optimizer))
    optimizer.zero_grad(set_to_none=False)
    retry_until_connected(error.retry)
    assert (model.w.item(), optimizer.steps, optimizer.session.info().version) == pytest.approx((0.8, 2, 2))


@pytest.mark.slow
def test_interrupted_sync_retried_counts_once(faulty_connection, session_id):
    (client, fail), model = faulty_connection, Scalar()
    outer = LocalSGD(model, client, session_id, optstep.SGD(lr=1), optstep.Async(), durable=False)
    model.w.data.fill_(0.8)
    fail(REPLY, outer.sync)
    retry_until_connected(outer.sync)
    assert (model.w.item(), outer.session.info().version) == pytest.approx((0.8, 1))


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_state_dict_has_local_dtypes(remote, dtype):
    model = build_mlp(dtype=dtype)
    train(model, optimizer := remote(model, optim.SGD(model.parameters(), 0.1, momentum=0.9)), 2)
    saved = optimizer.state_dict()
    assert {saved["state"][index]["momentum_buffer"].dtype for index in range(4)} == {dtype}
    optim.SGD(model.parameters(), 0.1, momentum=0.9).load_state_dict(saved)
