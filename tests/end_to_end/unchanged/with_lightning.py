"""Lightning, which validates before it trains: `with_lightning.py ddp|fsdp`."""

import sys

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))

    def configure_model(self):
        for unit in (*self.layers, self.layers) if self.device_mesh else ():
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def validation_step(self, batch):
        return self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(wrap, callbacks=()):
    loader = torch.utils.data.DataLoader(torch.randn(40, 64), 2)
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ModelParallelStrategy(2, 1) if wrap == "fsdp" else "ddp",
        max_steps=26,
        callbacks=list(callbacks),
        logger=False,
        enable_progress_bar=False,
    ).fit(Regression(), loader, loader)


if __name__ == "__main__":
    fit(sys.argv[1])
