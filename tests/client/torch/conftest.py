import pytest
import torch
import torch._dynamo  # The first optimizer would import it, which is slower once garbage collection is enabled.

from optstep.torch import RemoteOptimizer


@pytest.fixture(autouse=True)
def one_thread():
    """The models are tiny, and idle torch threads would spin on the server's cores."""
    torch.set_num_threads(1)


@pytest.fixture(params=["plain", "flat buffer"])
def remote(client, session_id, request):
    """Wraps a model and its optimizer, always on this test's session: as a small model is, and as a large one is."""

    def wrap(model, optimizer, **options):
        wrapped = RemoteOptimizer(model, optimizer, client, session_id, **{"durable": False} | options)
        if request.param == "flat buffer":
            wrapped._synchronizer.min_flat_tensor_count = 1
        return wrapped

    return wrap
