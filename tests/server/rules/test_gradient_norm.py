"""The gradient norm that the dense kernel measures in its own pass."""

import numpy as np
import pytest

import optstep
from optstep.tensors.layout import FLOAT32, GRADIENT, PARAMETER, PackedTensors, TensorSpec
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.engine.pending_update import PendingUpdate
from optstep_server.engine.schema import Schema
from optstep_server.engine.step_options import StepOptions
from optstep_server.engine.tensor_store import TensorStore


def measure_norm(gradients, element_counts=()):
    """Return the norm of a step that is computed up to each of `element_counts` in turn."""
    specs = [TensorSpec(PARAMETER, str(index), FLOAT32, array.shape) for index, array in enumerate(gradients)]
    schema = Schema.get_or_create(specs, (), optstep.SGD(0.1))
    request = PackedTensors.from_arrays({(GRADIENT, str(index)): array for index, array in enumerate(gradients)})
    plan = ExecutionPlan.get_or_create(schema, request.layout)
    update = PendingUpdate(TensorStore(schema), plan, request, StepOptions(schema.rules), measures_norm=True)
    for element_count in element_counts:
        update.advance(int(element_count))
    return update.finish().get_gradient_norm()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_norm_is_bit_for_bit_the_same_however_the_upload_is_divided(dtype):
    random, sizes = np.random.default_rng(0), [3, 512, 0, 1500, 31, 4099]
    gradients = [random.standard_normal(size).astype(dtype) for size in sizes]
    norms = {measure_norm(gradients, np.sort(random.integers(sum(sizes), size=count))) for count in range(40)}
    assert len(norms) == 1
    assert norms.pop() == pytest.approx(np.linalg.norm(np.concatenate(gradients).astype(np.float64)), rel=1e-7)


def test_norm_has_a_fixed_order_of_float32_additions():
    """A fused multiply-add, or an order that follows the CPU's vector width, would change the last bits."""
    for seed in range(20):
        gradient = np.random.default_rng(seed).standard_normal(512, np.float32)
        sums = sum(np.square(gradient).reshape(-1, 32))
        while len(sums) > 1:
            sums = np.add(*np.split(sums, 2))
        assert measure_norm([gradient]) == np.sqrt(np.float64(sums[0]))
