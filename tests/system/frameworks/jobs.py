"""One tiny training job in each framework. All see the same batches, in the same order."""

import os
import signal
from pathlib import Path
from typing import NamedTuple

import accelerate
import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import optstep
from optstep.torch import RemoteOptimizer

STEP_COUNT, CHECKPOINT_STEP, KILL_STEP, BATCH_SIZE = 8, 3, 5, 4


class Job(NamedTuple):
    """A worker's settings. With no `address`, it uses a local optimizer."""

    directory: Path
    address: str | None = None
    session_id: str = ""
    rank: int = 0
    worker_count: int = 1
    is_killed: bool = False
    is_resumed: bool = False

    def build_examples(self):
        """Return this worker's slice of each step's batch."""
        batches = torch.randn(STEP_COUNT, BATCH_SIZE, 4, generator=torch.Generator().manual_seed(0))
        return [{"inputs": row} for row in batches.double().chunk(self.worker_count, 1)[self.rank].flatten(0, 1)]

    def build_loader(self, first_step=0):
        size = BATCH_SIZE // self.worker_count
        return DataLoader(self.build_examples()[first_step * size :], size)

    def build_model(self):
        torch.manual_seed(1 + self.rank if self.is_resumed else 0)
        return Regressor()

    def wrap(self, model, optimizer):
        if self.address is None:
            return optimizer
        aggregation = optstep.Sync(self.worker_count, timeout=120) if self.worker_count > 1 else None
        return RemoteOptimizer(model, optimizer, optstep.connect(self.address), self.session_id, aggregation)

    def end_step(self, step):
        if self.is_killed and step == KILL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).double()

    def forward(self, inputs):
        return {"loss": (self.layers(inputs) - inputs.sum(1, keepdim=True)).square().mean()}


def build_warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / STEP_COUNT)


def run_trainer(job):
    class RemoteTrainer(transformers.Trainer):
        def create_optimizer(self, *args, **kwargs):
            self.optimizer = job.wrap(self.model, super().create_optimizer(*args, **kwargs))
            return self.optimizer

        def get_train_dataloader(self):
            return self.accelerator.prepare(job.build_loader())

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            job.end_step(state.global_step)

    arguments = transformers.TrainingArguments(
        job.directory,
        max_steps=STEP_COUNT,
        save_steps=CHECKPOINT_STEP,
        learning_rate=0.05,
        warmup_steps=4,
        weight_decay=0.1,
        max_grad_norm=0,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = RemoteTrainer(job.build_model(), arguments, train_dataset=job.build_examples(), callbacks=[Callback()])
    trainer.train(resume_from_checkpoint=job.is_resumed or None)
    return trainer.model


def run_accelerate(job):
    accelerator, model = accelerate.Accelerator(cpu=True), job.build_model()
    optimizer = job.wrap(model, torch.optim.AdamW(model.parameters(), 0.05))
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, build_warm_up(optimizer))
    first_step = CHECKPOINT_STEP if job.is_resumed else 0
    if job.is_resumed:
        accelerator.load_state(job.directory / "checkpoint")
    for step, batch in enumerate(job.build_loader(first_step), first_step + 1):
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        scheduler.step()
        if step == CHECKPOINT_STEP:
            accelerator.save_state(job.directory / "checkpoint")
        job.end_step(step)
    return model


def run_lightning(job):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.batches = job.build_model(), list(job.build_loader())

        def training_step(self, _):
            return self.model(**self.batches[self.global_step])["loss"]

        def on_train_batch_end(self, *_):
            job.end_step(self.global_step)

        def configure_optimizers(self):
            optimizer = job.wrap(self, torch.optim.AdamW(self.parameters(), 0.05))
            return [optimizer], [build_warm_up(optimizer)]

    saver = lightning.pytorch.callbacks.ModelCheckpoint(job.directory, "{step}", every_n_epochs=CHECKPOINT_STEP)
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "precision": "64-true"}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=STEP_COUNT, callbacks=[saver], **options)
    path = job.directory / f"step={CHECKPOINT_STEP}.ckpt" if job.is_resumed else None
    trainer.fit(module := Module(), DataLoader([0]), ckpt_path=path)
    return module.model


def run_and_save(run, job):
    torch.set_num_threads(1)
    job.directory.mkdir(exist_ok=True)
    torch.save(run(job).state_dict(), job.directory / "final.pt")
