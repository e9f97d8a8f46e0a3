"""A short run of `soak.py`, and tests of its final check."""

import copy

import numpy as np
import pytest

from tests.stress import soak


@pytest.fixture(scope="module")
def soak_result(tmp_path_factory):
    with soak.run_with_crashes(tmp_path_factory.mktemp("crashes"), kill_count=3, seed=1) as result:
        yield result


def test_changes_through_kills_and_lost_messages_apply_once(soak_result):
    client, workers, counts = soak_result
    soak.assert_applied_once(client, workers)
    assert sum(counts["kills"].values()) == 3
    assert all(counts["lost on gRPC"].values())
    assert all(counts["lost on direct connections"].values())


def add_step(worker):
    worker.tensors["adam-0"].step(np.ones(soak.SHAPE))


def remove_assignment(worker):
    worker.call_counts["assign"] -= 1


def change_gradient_sum(worker):
    worker.accumulator[-1] += 1


def change_table_row(worker):
    worker.table[0, 0] += 1


def change_velocity(worker):
    worker.velocity.step(np.ones(soak.SHAPE))


def change_push_sum(worker):
    worker.pushed_sum[0] += 1


@pytest.mark.parametrize(
    "change", [add_step, remove_assignment, change_gradient_sum, change_table_row, change_velocity, change_push_sum]
)
def test_final_check_with_a_lost_or_duplicated_change_fails(soak_result, change):
    client, workers, _ = soak_result
    soak.assert_applied_once(client, workers)
    altered = copy.copy(workers[0])
    for field in ("tensors", "velocity", "accumulator", "table", "pushed_sum", "call_counts"):
        setattr(altered, field, copy.deepcopy(getattr(altered, field)))
    change(altered)
    with pytest.raises(AssertionError):
        soak.assert_applied_once(client, [altered, *workers[1:]])
