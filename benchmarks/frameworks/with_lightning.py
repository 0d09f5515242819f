"""Lightning, which runs forward and backward inside the optimizer's step; with validation and checkpoints."""

import sys
import tempfile
import time

import lightning
import torch
from clock import Clock
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, dataloader

clock = Clock()


class Points(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitems__(self, indices):
        time.sleep(0.004)
        return [(torch.rand(512), index % 10) for index in indices]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 10)
        )

    def training_step(self, batch, index):
        with clock.phase("forward"):
            return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))

    def backward(self, loss):
        with clock.phase("backward"):
            loss.backward()

    def optimizer_step(self, epoch, index, optimizer, closure):
        def apart():
            with clock.phase("other"):
                return closure()

        with clock.phase("optimizer"):
            optimizer.step(closure=apart)

    def optimizer_zero_grad(self, epoch, index, optimizer):
        with clock.phase("optimizer"):
            optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(
        max_epochs=6,
        accelerator="cpu",
        accumulate_grad_batches=2,
        logger=False,
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=8)],
    )
    clock.wrap(dataloader._BaseDataLoaderIter, "__next__", "wait for data")
    clock.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", "evaluation")
    clock.wrap(trainer, "save_checkpoint", "checkpoints")
    register_optimizer_step_post_hook(clock.end_step)
    trainer.fit(Classifier(), DataLoader(Points(128 * 80), 128), DataLoader(Points(128 * 40), 128))
clock.save(sys.argv[1])
