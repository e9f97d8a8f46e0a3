"""Schemas and plans are reused between calls, and their caches are bounded."""

import gc
import uuid
import weakref

import pytest

from optstep import SGD
from optstep.tensors.cache import LRUCache
from optstep.tensors.layout import FLOAT32, GRADIENT, INT64, PARAMETER, ROWS, Layout, TensorSpec
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.engine.schema import Schema
from optstep_server.engine.stateless_step import StatelessStep


@pytest.fixture
def parameters():
    """Tensors whose names no other test uses, so that no cache has them yet."""
    return [TensorSpec(PARAMETER, uuid.uuid4().hex, FLOAT32, (1000, 2)) for _ in range(10)]


def build_gradient_layout(parameters):
    return Layout.from_specs(parameter._replace(role=GRADIENT) for parameter in parameters)


def test_schema_with_equal_tensors_and_rule_is_shared_with_its_plans(parameters):
    first, second = (Schema.get_or_create(parameters, (), SGD()) for _ in range(2))
    layout = build_gradient_layout(parameters)
    assert first is second
    assert ExecutionPlan.get_or_create(first, layout) is ExecutionPlan.get_or_create(second, layout)


def test_schema_without_references_is_freed_with_its_plans(parameters):
    schema = Schema.get_or_create(parameters, (), SGD())
    references = (
        weakref.ref(schema),
        weakref.ref(ExecutionPlan.get_or_create(schema, build_gradient_layout(parameters))),
    )
    del schema
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_plan_cache_with_many_layouts_is_bounded_and_keeps_frequent_plan(parameters):
    schema, full_layout = Schema.get_or_create(parameters, (), SGD()), build_gradient_layout(parameters)
    frequent_plan, plans = ExecutionPlan.get_or_create(schema, full_layout), weakref.WeakSet()
    for mask in range(1, 300):
        subset = [parameter for index, parameter in enumerate(parameters) if mask >> index & 1]
        plans.add(ExecutionPlan.get_or_create(schema, build_gradient_layout(subset)))
        assert ExecutionPlan.get_or_create(schema, full_layout) is frequent_plan
    assert len(plans) < 40


def test_sparse_plans_with_many_row_counts_are_reused(parameters):
    schema, name = Schema.get_or_create(parameters, (), SGD()), parameters[0].name

    def get_plan(row_count):
        specs = TensorSpec(GRADIENT, name, FLOAT32, (row_count, 2)), TensorSpec(ROWS, name, INT64, (row_count,))
        return ExecutionPlan.get_or_create(schema, Layout.from_specs(specs))

    # A shared cache that other tests have nearly filled can evict once, so the first pass only warms it.
    _, first_pass, second_pass = ([get_plan(row_count) for row_count in range(300)] for _ in range(3))
    assert first_pass == second_pass


def test_stateless_steps_with_different_lr_build_one_plan(parameters, monkeypatch):
    layout = Layout.from_specs([*parameters, *build_gradient_layout(parameters).entries])
    StatelessStep(cache := LRUCache(), layout, (), SGD(0.1), None, None)
    gc.collect()
    monkeypatch.setattr(ExecutionPlan, "__init__", lambda *_: pytest.fail("the plan was built again"))
    assert StatelessStep(cache, layout, (), SGD(0.2), None, None).reply.entries == tuple(parameters)
