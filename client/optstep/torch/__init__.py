"""PyTorch adapters: `RemoteOptimizer` steps on the server, and `LocalSGD` trains locally between outer steps."""

from optstep.torch.local_sgd import LocalSGD
from optstep.torch.remote_optimizer import RemoteOptimizer

__all__ = ["LocalSGD", "RemoteOptimizer"]
