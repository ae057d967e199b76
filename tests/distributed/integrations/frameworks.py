"""The same run in each framework: a small Llama, six steps, and a checkpoint after each third."""

import csv
from typing import NamedTuple

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch import callbacks, loggers, strategies
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.distributed.fsdp import fully_shard

import fp8comm
from fp8comm.integrations import accelerate as for_accelerate
from fp8comm.integrations import lightning as for_lightning
from fp8comm.integrations import transformers as for_transformers
from tests.distributed.parallel.fsdp import models

STEPS, SAVED, BATCH = 6, 3, 2


class Outcome(NamedTuple):
    weights: dict
    hooks: fp8comm.Hooks
    logs: list
    """What rank 0's logger got."""
    checkpoint: object
    state: object
    """The folder of the hooks' state, for that checkpoint."""


def llama():
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, use_cache=False)
    return models.seeded(transformers.LlamaForCausalLM, config)


def examples(steps=STEPS):
    count = steps * BATCH * dist.get_world_size()
    tokens = torch.randint(64, (count, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": each, "labels": each} for each in tokens]


def weights(model):
    return {name: models.whole(each) for name, each in model.named_parameters()}


def forget_the_last_run():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def use_fsdp(accelerator):
    """accelerate chooses FSDP only on GPUs, but its code for it runs on CPUs too."""
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="SHARDED_STATE_DICT",
        cpu_ram_efficient_loading=False,
    )
    for state in (accelerator.state, accelerate.PartialState()):
        state.distributed_type = accelerate.DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin


class Listener(transformers.TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))


def run_trainer(wrap, device, folder, resume=None, twice=False, **options):
    forget_the_last_run()
    args = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=SAVED,
        logging_steps=1,
        per_device_train_batch_size=BATCH,
        learning_rate=1e-3,
        use_cpu=device.type == "cpu",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
    )
    callback, listener = for_transformers.QuantizedCommCallback(**options), Listener()
    trainer = transformers.Trainer(
        llama(), args, train_dataset=examples(), callbacks=[listener, callback]
    )
    if wrap == "fsdp":
        use_fsdp(trainer.accelerator)
        trainer.is_fsdp_enabled = True
    for _ in range(1 + twice):
        trainer.train(resume and str(resume))
    saved = folder / f"checkpoint-{SAVED}"
    return Outcome(weights(trainer.model), callback.hooks, listener.logs, saved, saved / "fp8comm")


class Tracker(accelerate.tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        super().__init__()
        self.logs = []

    def log(self, values, step=None):
        self.logs.append(values)


def run_accelerate(wrap, device, folder, resume=None, **options):
    forget_the_last_run()
    model, tracker, saved = llama(), Tracker(), folder / "saved"
    accelerator = accelerate.Accelerator(cpu=device.type == "cpu", log_with=tracker)
    if wrap == "fsdp":
        use_fsdp(accelerator)
    accelerator.init_trackers("run")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))
    hooks = for_accelerate.register(accelerator, model, **options)
    if resume:
        accelerator.load_state(str(resume))
    tokens = torch.stack([each["input_ids"] for each in examples()]).to(device)
    for step in range(SAVED if resume else 0, STEPS):
        mine = tokens.view(STEPS, -1, BATCH, 8)[step, dist.get_rank()]
        accelerator.backward(loss := model(mine, labels=mine).loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"loss": loss.item()}, step)
        if step + 1 == SAVED:
            accelerator.save_state(str(saved))
    return Outcome(weights(model), hooks, tracker.logs, saved, saved / "fp8comm")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def configure_model(self):
        if self.device_mesh and not isinstance(self.model, torch.distributed.fsdp.FSDPModule):
            for unit in (*self.model.model.layers, self.model):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def run_lightning(wrap, device, folder, resume=None, twice=False, keep=-1, module=None, **options):
    strategy = strategies.DDPStrategy()
    if wrap == "fsdp":
        strategy = strategies.ModelParallelStrategy(dist.get_world_size(), 1)
    callback, module = for_lightning.QuantizedCommCallback(**options), module or Module()
    logger = loggers.CSVLogger(folder, version=0)
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=dist.get_world_size(),
        strategy=strategy,
        plugins=TorchElasticEnvironment(),
        max_epochs=STEPS // SAVED,
        callbacks=[callbacks.ModelCheckpoint(folder, "{step}", save_top_k=keep), callback],
        logger=logger,
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(examples(SAVED), BATCH)
    trainer.fit(module, loader, ckpt_path=resume)
    if twice:
        trainer.fit_loop.max_epochs *= 2
        trainer.fit(module, loader)
    logs = []
    if dist.get_rank() == 0:
        with open(logger.experiment.metrics_file_path) as file:
            logs = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
    saved = folder / f"step={SAVED}.ckpt"
    state = saved / "fp8comm" if wrap == "fsdp" else folder / f"fp8comm_states/{saved.name}.fp8comm"
    return Outcome(weights(module), callback.hooks, logs, saved, state)


RUNS = {"transformers": run_trainer, "accelerate": run_accelerate, "lightning": run_lightning}
