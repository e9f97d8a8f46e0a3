"""Lightning options that depend on the optimizer's attributes."""

import pytest
import torch

from optstep.torch import RemoteOptimizer


@pytest.mark.filterwarnings("ignore")
def test_mixed_precision_with_gradient_clipping_matches_local_optimizer(client, session_id):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, is_remote):
            super().__init__()
            self.weight, self.is_remote = torch.nn.Parameter(torch.zeros(2)), is_remote

        def training_step(self, batch, index):
            return (self.weight * batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1)
            return RemoteOptimizer(self, optimizer, client, session_id) if self.is_remote else optimizer

    for is_remote in (False, True):
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=1, precision="bf16-mixed", gradient_clip_val=1.0, barebones=True
        )
        trainer.fit(module := Module(is_remote), torch.utils.data.DataLoader(torch.tensor([[3.0, 4.0]])))
        assert module.weight.tolist() == pytest.approx([-0.6, -0.8], abs=1e-6)
