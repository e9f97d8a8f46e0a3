"""A RemoteOptimizer and a local optimizer go through the same random steps, edits, checkpoints and restarts."""

import copy
import uuid

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from torch import optim

from optstep import Async, Buffered, Sync
from optstep.torch import RemoteOptimizer
from tests.support.torch_models import assert_same, build_mlp, pull_tensors, train
from tests.support.torch_resume import ORDERS, resume_worker, save_checkpoint

OPTIMIZERS = [
    lambda parameters: optim.AdamW(parameters, 0.05, eps=1e-3),
    lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9, dampening=0.5),
    lambda parameters: optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.1),
]


class AdapterMachine(RuleBasedStateMachine):
    def __init__(self, client, directory):
        super().__init__()
        self.client, self.session_id, self.export_path = client, uuid.uuid4().hex, directory / "export.safetensors"

    def teardown(self):
        self.client.delete_session(self.session_id, missing_ok=True)

    def wrap(self, model, optimizer):
        return RemoteOptimizer(model, optimizer, self.client, self.session_id, self.aggregation, durable=False)

    @initialize(make=st.sampled_from(OPTIMIZERS), aggregation=st.sampled_from([None, Sync(1), Async(), Buffered(1)]))
    def create(self, make, aggregation):
        self.make, self.aggregation, self.steps = make, aggregation, 0
        self.local, self.model = build_mlp(norm=True), build_mlp(norm=True)
        self.expected, self.optimizer = (
            make(self.local.parameters()),
            self.wrap(self.model, make(self.model.parameters())),
        )
        self.step(0, None)
        self.save()

    @rule(batch=st.integers(0, 9), frozen=st.sampled_from([None, 0, 3]))
    def step(self, batch, frozen):
        for model, optimizer in ((self.local, self.expected), (self.model, self.optimizer)):
            if frozen is not None:
                model[frozen].requires_grad_(False)
            train(model, optimizer, [batch])
            model.requires_grad_(True)
        self.steps += 1
        assert self.optimizer.counted
        torch.testing.assert_close(pull_tensors(self.optimizer.session), dict(self.local.state_dict()))

    @rule()
    def edit_and_publish(self):
        for model in (self.local, self.model):
            model[0].weight.data.mul_(0.9)
        self.optimizer.publish()

    @rule()
    def round_trip_state_dict(self):
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    @rule()
    def save(self):
        self.optimizer.publish()
        self.optimizer.session.export(self.export_path)
        self.checkpoint = save_checkpoint(self.model, self.optimizer)
        self.saved = copy.deepcopy((self.local.state_dict(), self.expected.state_dict(), self.steps))

    def rewind_local(self):
        weights, state, self.steps = copy.deepcopy(self.saved)
        self.local.load_state_dict(weights)
        self.expected.load_state_dict(state)

    @rule(order=st.sampled_from(ORDERS))
    def restart_from_checkpoint(self, order):
        self.model = build_mlp(seed=1, norm=True)
        self.optimizer = resume_worker(self.wrap, self.model, self.make, self.checkpoint, order)
        self.rewind_local()

    @rule()
    def restore_export(self):
        self.client.session(self.session_id).restore(self.export_path)
        self.optimizer.pull()
        self.rewind_local()

    @invariant()
    def check_model(self):
        assert_same(self.model, self.local, 1e-8)
        assert self.optimizer.steps == self.steps


@pytest.mark.filterwarnings("error:.*checkpoint is not used")
def test_remote_optimizer_random_history_matches_local_optimizer(client, tmp_path):
    run_state_machine_as_test(
        lambda: AdapterMachine(client, tmp_path), settings=settings(max_examples=25, stateful_step_count=15)
    )
