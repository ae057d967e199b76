"""One linear layer under DDP in each framework, for tests of where the hooks' state goes.

`samples/without_digests` was written by release b79f0fc, running this file under torchrun with two
ranks. Its three adapters wrote the same files, in the places that `test_checkpoints.py` names.
"""

import sys

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import nn

from fp8comm.integrations import accelerate as for_accelerate
from fp8comm.integrations import lightning as for_lightning
from fp8comm.integrations import transformers as for_transformers
from tests.distributed.integrations.frameworks import Tracker, forget_the_last_run

ROWS = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))


class Model(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = nn.Linear(64, 8)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}

    def training_step(self, batch):
        return self(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def residual(hooks):
    (state,) = hooks.state_dict().values()
    return state["residuals"]["layer.weight"]["values"]


def accelerator_with(device, *seeds):
    """An accelerator, and a prepared model and optimizer for each seed."""
    forget_the_last_run()
    accelerator = accelerate.Accelerator(cpu=device.type == "cpu", log_with=Tracker())
    accelerator.init_trackers("run")
    models = map(Model, seeds)
    return accelerator, [accelerator.prepare(m, m.configure_optimizers()) for m in models]


def step(accelerator, model, optimizer):
    accelerator.backward(model(ROWS[dist.get_rank() :: 2].to(accelerator.device))["loss"])
    optimizer.step()
    optimizer.zero_grad()


def trainer(device, folder, kind=transformers.Trainer, model=None, callbacks=(), **arguments):
    """A `Trainer`, and its callback."""
    forget_the_last_run()
    arguments = {"max_steps": 4, "save_steps": 1, "per_device_train_batch_size": 2} | arguments
    args = transformers.TrainingArguments(
        folder, use_cpu=device.type == "cpu", disable_tqdm=True, logging_steps=1, **arguments
    )
    callback = for_transformers.QuantizedCommCallback(error_feedback=True)
    rows = [{"x": row} for row in ROWS]
    made = kind(model or Model(), args, train_dataset=rows, callbacks=[*callbacks, callback])
    return made, callback


def fit(device, folder, resume=None, steps=2, seed=0, plugins=(), quantized=True, **options):
    """A Lightning trainer that has run, and its callback."""
    callback = for_lightning.QuantizedCommCallback(**{"error_feedback": True} | options)
    made = lightning.Trainer(
        accelerator=device.type,
        devices=dist.get_world_size(),
        strategy="ddp",
        plugins=[TorchElasticEnvironment(), *plugins],
        default_root_dir=folder,
        max_steps=steps,
        callbacks=[callback] if quantized else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    made.fit(Model(seed), torch.utils.data.DataLoader(ROWS, 8), ckpt_path=resume)
    return made, callback


if __name__ == "__main__":
    accelerator, [(model, optimizer)] = accelerator_with(torch.device("cpu"), 0)
    for_accelerate.register(accelerator, model, error_feedback=True)
    step(accelerator, model, optimizer)
    accelerator.save_state(sys.argv[1])
    dist.destroy_process_group()
