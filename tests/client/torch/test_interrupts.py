import contextlib
import itertools

import pytest
import torch

import optstep
from tests.support.interrupts import interrupt_at


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_state_dict_after_ctrl_c_is_consistent_or_raises_conflict(remote):
    model = torch.nn.ParameterList([torch.zeros(5), torch.zeros(3)])
    optimizer = remote(model, torch.optim.SGD(model.parameters(), lr=1))
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    reasons = set()

    def assert_consistent():
        session_weights = optimizer.session.pull().values()
        assert {value for each in (*model, *session_weights) for value in each.tolist()} == {-optimizer.steps}

    for point in itertools.count():
        optimizer.step()
        assert_consistent()
        with torch.enable_grad():  # An interrupt can leave torch's own `no_grad` on.
            reached = interrupt_at(optimizer.step, point)
        for _ in range(2):  # A step that was sent has landed by the end of these.
            optimizer.session.pull()
        try:
            optimizer.state_dict()
        except optstep.Conflict as error:
            reasons.add(error.reason)
            with contextlib.suppress(optstep.Conflict):  # Another step finishes this one, if its reply had come.
                optimizer.step()
                assert_consistent()
            optimizer.pull()
        assert_consistent()
        if not reached:
            break
    assert reasons == {"VERSION_MISMATCH"}
