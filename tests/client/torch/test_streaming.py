"""`LocalSGD.step`: the published method, every aggregation mode, and checkpoints."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn

import optstep
from optstep import SGD, Async, Buffered, DelayedNesterov, Elastic, Sync
from optstep.torch import LocalSGD
from tests.support.polling import wait_until
from tests.support.streaming_diloco import create_inner_optimizer, run_inner_steps, simulate_streaming_diloco
from tests.support.torch_models import assert_same, build_mlp, pull_tensors, run_concurrently

PAIR = Sync(2, timeout=120)
# The partitions of `build_mlp`, whose tensors have 24, 6, 18 and 3 elements.
FRAGMENTS = {
    1: [["0.weight", "0.bias", "3.weight", "3.bias"]],
    2: [["0.weight", "3.bias"], ["3.weight", "0.bias"]],
    3: [["0.weight"], ["3.weight"], ["0.bias", "3.bias"]],
}


@pytest.fixture
def join(client, session_id):
    return partial(LocalSGD, client=client, session_id=session_id, durable=False)


def build_scalars(count=2, dtype=torch.float64):
    return nn.ParameterList([torch.ones((), dtype=dtype) for _ in range(count)])


def get_values(model):
    return [parameter.item() for parameter in model]


def descend(model, outer, amount=0.125, **options):
    """Take an inner step that subtracts `amount` from every weight."""
    for parameter in model:
        parameter.data -= amount
    outer.step(**options)


@pytest.mark.parametrize(
    ("sync_interval", "fragments", "overlap_steps", "mixing"),
    [(4, 1, 0, 0.5), (4, 1, 4, 0.5), (6, 2, 1, 0.5), (6, 3, 2, 0.25), (7, 3, 2, 0), (3, 3, 0, 0.5)],
)
def test_step_with_sync_workers_matches_published_method(join, sync_interval, fragments, overlap_steps, mixing):
    schedule = {"sync_interval": sync_interval, "fragments": fragments, "overlap_steps": overlap_steps}
    models, weights, step_count = [build_mlp(), build_mlp(seed=1)], [1, 3], 20
    outers = [join(model, aggregation=PAIR, mixing=mixing, **schedule) for model in models]
    run_concurrently(
        *(
            partial(
                run_inner_steps, model, create_inner_optimizer(model), outers[rank], rank, range(1, 21), weights[rank]
            )
            for rank, model in enumerate(models)
        )
    )
    expected_models, expected_global = simulate_streaming_diloco(
        build_mlp(), weights, FRAGMENTS[fragments], step_count, sync_interval, overlap_steps, mixing
    )
    for model, outer, expected in zip(models, outers, expected_models, strict=True):
        assert_same(model, expected)
        outer.pull()
        assert_same(model, expected_global)
        assert outer.steps == step_count * fragments // sync_interval


def test_step_during_overlap_returns_while_round_is_open(join):
    models = build_scalars(1), build_scalars(1)
    first, second = (join(m, outer=SGD(1), aggregation=PAIR, sync_interval=3, overlap_steps=3) for m in models)
    for _ in range(5):
        descend(models[0], first)
    wait_until(lambda: first.session.info().round_pushes == 1)
    for _ in range(3):
        descend(models[1], second, 0)
    descend(models[0], first)
    assert get_values(models[0]) == [(0.25 + 0.8125) / 2]


@pytest.mark.parametrize("aggregation", [None, Async(), Buffered(1), Sync(1), Elastic()], ids=repr)
def test_step_with_one_worker_matches_published_method_in_every_mode(join, aggregation):
    rule = SGD(0.7, momentum=0.9, nesterov=True)
    outer = join(
        model := build_mlp(), outer=rule, aggregation=aggregation, sync_interval=6, fragments=3, overlap_steps=1
    )
    run_inner_steps(model, create_inner_optimizer(model), outer, 0, range(1, 16))
    assert_same(model, simulate_streaming_diloco(build_mlp(), [1], FRAGMENTS[3], 15, 6, 1, 0.5)[0][0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("aggregation", "rule"),
    [(Async(), None), (Buffered(2), None), (Async(), DelayedNesterov(momentum=0.5, period=4))],
    ids=repr,
)
def test_step_with_asynchronous_workers_converges_in_every_fragment(join, aggregation, rule):
    models = [build_scalars(4) for _ in range(4)]
    schedule = {"sync_interval": 4, "fragments": 4, "overlap_steps": 1}
    outers = [join(model, outer=rule, aggregation=aggregation, **schedule) for model in models]
    for _ in range(80):
        for model, outer in zip(models, outers, strict=True):
            for parameter in model:
                parameter.data *= 0.9
            outer.step()
    for outer in outers:
        outer.leave()
    assert max(map(abs, outers[0].session.pull().values())) < 0.02


def test_step_after_missed_rounds_loads_them_and_sends_the_current_fragment(join):
    models = build_scalars(3), build_scalars(3)
    options = {"outer": SGD(1), "aggregation": Sync(2, quorum=1, grace=0), "sync_interval": 3, "fragments": 3}
    fast, slow = (join(model, **options) for model in models)
    for _ in range(2):
        descend(models[0], fast)
    descend(models[1], slow, 0.5)
    assert (get_values(models[1]), slow.counted, slow.steps) == ([0.875, 0.75, 0.5], False, 2)
    descend(models[1], slow, 0)
    assert (list(slow.session.pull().values()), slow.counted) == ([0.875, 0.75, 0.5], True)


def test_step_in_worker_that_joins_elastic_session_late_sends_the_same_fragment(join):
    models = build_scalars(3), build_scalars(3)
    options = {"outer": SGD(1), "aggregation": Elastic(), "sync_interval": 3, "fragments": 3}
    first = join(models[0], **options)
    descend(models[0], first)
    second = join(models[1], **options)
    run_concurrently(
        partial(descend, models[0], first, metrics={"loss": 1}),
        partial(descend, models[1], second, 0.5, metrics={"loss": 3}),
    )
    assert list(first.session.pull().values()) == [0.875, (0.75 + 0.5) / 2, 1]
    assert first.session.last_step.metrics == {"loss": 2}
    second.leave()
    descend(models[0], first)
    assert first.session.pull()["2"] == 0.625


def test_step_with_late_elastic_push_counts_it_once_and_keeps_workers_aligned(join):
    models = build_scalars(), build_scalars()
    options = {"outer": SGD(1), "aggregation": Elastic(grace=0, max_staleness=1), "sync_interval": 2, "fragments": 2}
    fast, slow = (join(model, **options) for model in models)
    descend(models[0], fast)

    def step_after_late_push():
        wait_until(lambda: fast.session.info().round_pushes)
        descend(models[0], fast)

    run_concurrently(partial(descend, models[1], slow, 0.5), step_after_late_push)
    expected = pytest.approx([0.875 - 0.5 / 2**0.5 / 2, 1 - 0.25 / 2])
    for model, outer in zip(models, (fast, slow), strict=True):
        assert (outer.counted, outer.steps, get_values(model)) == (True, 2, expected)


@pytest.mark.parametrize(("encoding", "tolerance"), [("bfloat16", 0.02), ("int8", 0.02), ("int4", 0.15)])
def test_step_with_compression_stays_close_to_published_method(join, encoding, tolerance):
    torch.manual_seed(0)
    initial = nn.Sequential(nn.Linear(4, 1024, bias=False), nn.Tanh(), nn.Linear(1024, 5, bias=False))
    initial[0].weight.data *= 0.01  # bfloat16's error is relative to the weights, and not to their change.
    models, schedule = [copy.deepcopy(initial) for _ in range(2)], {"sync_interval": 2, "fragments": 2}
    outers = [
        join(m, aggregation=PAIR, upload=encoding, download=encoding, overlap_steps=1, **schedule) for m in models
    ]
    inners = list(map(create_inner_optimizer, models))
    run_concurrently(*(partial(run_inner_steps, models[r], inners[r], outers[r], r, range(1, 7)) for r in range(2)))
    _, expected = simulate_streaming_diloco(initial, [1, 1], [["2.weight"], ["0.weight"]], 6, 2, 1, 0.5)
    for model, outer in zip(models, outers, strict=True):
        outer.pull()
        assert_same(model, models[0], 0)
    for actual, exact, start in zip(*(each.parameters() for each in (models[0], expected, initial)), strict=True):
        assert 1e-4 < (actual - exact).norm() / (exact - start).norm() < tolerance


def test_step_past_max_staleness_is_not_counted(join):
    models = build_scalars(1), build_scalars(1)
    first, second = (join(m, outer=SGD(1), aggregation=Async(max_staleness=0), sync_interval=1) for m in models)
    descend(models[0], first)
    descend(models[1], second, 0.5)
    assert (get_values(models[1]), second.counted) == ([0.875], False)
    descend(models[1], second)
    assert (second.session.pull()["0"], second.counted) == (0.75, True)


@pytest.mark.parametrize("aggregation", [None, Async(), Sync(1)], ids=repr)
def test_step_with_zero_weight_loads_fragment_and_adds_nothing(join, aggregation):
    outer = join(model := build_scalars(), outer=SGD(1), aggregation=aggregation, sync_interval=2, fragments=2)
    descend(model, outer, weight=0)
    assert (get_values(model), outer.counted, outer.steps) == ([1, 0.875], False, 0)


@pytest.mark.parametrize("aggregation", [None, Async(), Buffered(1), Sync(1), Elastic()], ids=repr)
def test_step_after_restore_drops_local_progress_of_every_fragment(join, client, session_id, tmp_path, aggregation):
    outer = join(model := build_scalars(), outer=SGD(1), aggregation=aggregation, sync_interval=2, fragments=2)
    outer.session.export(tmp_path / "start")
    for _ in range(3):
        descend(model, outer)
    client.session(session_id).restore(tmp_path / "start")
    descend(model, outer)
    assert (get_values(model), outer.counted, outer.steps) == ([1, 1], False, 0)


def test_step_after_assignment_to_another_fragment_does_not_undo_it(join, client, session_id):
    outer = join(model := build_scalars(), outer=SGD(1), aggregation=Async(), sync_interval=2, fragments=2)
    client.session(session_id).assign({"1": 5.0})
    descend(model, outer)
    descend(model, outer)
    assert outer.session.pull()["1"] == 4.875


def test_publish_and_pull_with_outdated_fragment_cover_whole_model(join):
    models = build_scalars(), build_scalars(), build_scalars()
    other, puller, publisher = (
        join(m, outer=SGD(1), aggregation=Async(), sync_interval=2, fragments=2) for m in models
    )
    for _ in range(2):
        descend(models[0], other)
    for model, outer in ((models[1], puller), (models[2], publisher)):
        descend(model, outer, 0)
    puller.pull()
    assert get_values(models[1]) == [0.875, 0.75]
    publisher.publish()
    assert list(other.session.pull().values()) == get_values(models[2]) == [0.875, 1]


@pytest.mark.parametrize("finish", ["sync", "leave"])
def test_sync_and_leave_with_fragment_in_flight_merge_it_first(join, finish):
    schedule = {"sync_interval": 2, "overlap_steps": 2}
    outer = join(model := build_scalars(1), outer=SGD(0.5), aggregation=Sync(1), **schedule)
    for _ in range(3):
        descend(model, outer)
    getattr(outer, finish)()  # The global weight is 0.875, and the local one 0.625.
    assert get_values(model) == {"leave": [0.75], "sync": [0.8125]}[finish]


def test_step_with_buffers_and_frozen_weights_averages_once_per_interval(join):
    models = [build_mlp(norm=True), build_mlp(norm=True)]
    for model in models:
        model[0].bias.requires_grad_(False)
    frozen, schedule = models[0][0].bias.clone(), {"sync_interval": 4, "fragments": 2, "overlap_steps": 1}
    outers = [join(m, outer=optstep.AdamW(0.1, weight_decay=0.1), aggregation=PAIR, **schedule) for m in models]
    inners = list(map(create_inner_optimizer, models))

    def run_workers(steps):
        run_concurrently(*(partial(run_inner_steps, models[r], inners[r], outers[r], r, steps) for r in range(2)))

    run_workers(range(4))
    variance = (models[0][1].running_var + models[1][1].running_var) / 2
    run_workers([4])
    for model in models:
        torch.testing.assert_close(model[1].running_var, variance)
        assert model[1].num_batches_tracked == 5 and torch.equal(model[0].bias, frozen)
    assert pull_tensors(outers[0].session)["1.num_batches_tracked"] == 4


def test_step_with_bfloat16_model_mixes_in_its_dtype(join):
    outer = join(model := build_scalars(1, torch.bfloat16), outer=SGD(1), sync_interval=1, overlap_steps=1)
    descend(model, outer)
    descend(model, outer)
    assert get_values(model) == [0.8125]


@pytest.mark.parametrize("aggregation", [None, Async(), Sync(1), Elastic()], ids=repr)
@pytest.mark.parametrize("saved_at", [3, 4, 5], ids=["just sent", "in flight", "just merged"])
def test_resume_from_state_dict_matches_uninterrupted_run(join, aggregation, saved_at):
    rule = SGD(0.7, momentum=0.9, nesterov=True)
    options = {"outer": rule, "aggregation": aggregation, "sync_interval": 6, "fragments": 2, "overlap_steps": 2}
    (expected,), _ = simulate_streaming_diloco(build_mlp(), [1], FRAGMENTS[2], 16, 6, 2, 0.5)
    outer, inner = join(model := build_mlp(), worker="a", **options), create_inner_optimizer(model)
    run_inner_steps(model, inner, outer, 0, range(1, saved_at + 1))
    torch.save((outer.state_dict(), inner.state_dict()), file := io.BytesIO())
    run_inner_steps(model, inner, outer, 0, range(saved_at + 1, 17))
    assert_same(model, expected)
    outer.pull()

    outer, inner = join(model := build_mlp(seed=1), worker="a", **options), create_inner_optimizer(model)
    for optimizer, state_dict in zip((outer, inner), torch.load(io.BytesIO(file.getvalue())), strict=True):
        optimizer.load_state_dict(state_dict)
    run_inner_steps(model, inner, outer, 0, range(saved_at + 1, 17))
    assert_same(model, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fragments": 2}, "fragments and overlap_steps need sync_interval"),
        ({"sync_interval": 0}, "sync_interval must be a whole number from 1"),
        ({"sync_interval": 1, "fragments": 2}, r"fragments \(2\) must not be above sync_interval \(1\)"),
        ({"sync_interval": 5, "fragments": 2, "overlap_steps": 3}, r"overlap_steps \(3\) must not be above .* \(2\)"),
        ({"sync_interval": 5, "fragments": 3}, r"fragments \(3\) must not be above the model's 2 trainable"),
        ({"sync_interval": 5, "mixing": 1}, r"mixing must be in \[0, 1\)"),
    ],
)
def test_constructor_with_invalid_schedule_creates_no_session(join, client, session_id, options, message):
    with pytest.raises(optstep.InvalidArgument, match=message):
        join(build_scalars(), **options)
    with pytest.raises(optstep.NotFound):
        client.session(session_id)


def test_step_without_sync_interval_is_refused(join):
    with pytest.raises(optstep.InvalidArgument, match="sync_interval"):
        join(build_scalars()).step()
