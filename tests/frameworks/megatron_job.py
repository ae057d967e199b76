"""A small Llama and a mixture of experts under Megatron Core, on four ranks."""

import functools
import os
import sys
import warnings
from itertools import chain, compress
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import tests.frameworks.megatron_on_cpu  # noqa: F401

# isort: split
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from fp8comm.integrations.megatron import register
from fp8comm.parallel import QuantizedGroup
from tests.frameworks import jobs
from tests.frameworks.jobs import SAVED_AT, STEPS, error_of, report

SHARDED = {"use_distributed_optimizer": True}
OVERLAPPED = SHARDED | {"overlap_grad_reduce": True, "overlap_param_gather": True}
CASES = {
    "llama": ({"tensor_model_parallel_size": 2}, {"grad_reduce_in_fp32": True}),
    "experts": ({"expert_model_parallel_size": 2}, OVERLAPPED | {"bucket_size": 200_000}),
    "instances": (
        {"expert_model_parallel_size": 2},
        OVERLAPPED | {"num_distributed_optimizer_instances": 2},
    ),
    # Last, since Megatron never switches this off again.
    "fp32 sums": ({}, OVERLAPPED | {"reduce_scatter_with_fp32_accumulation": True}),
}


class Run:
    def __init__(self, sizes, options, groups=None):
        experts = 4 if "expert_model_parallel_size" in sizes else None
        config = TransformerConfig(
            num_layers=2,
            hidden_size=128,
            ffn_hidden_size=192 if experts else 512,
            num_attention_heads=4,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            hidden_dropout=0,
            attention_dropout=0,
            num_moe_experts=experts,
            moe_token_dispatcher_type="alltoall",
            use_cpu_initialization=True,
            bf16=True,
            params_dtype=torch.bfloat16,
            **sizes,
        )
        torch.manual_seed(0)
        layer = get_gpt_layer_local_spec(experts, normalization="RMSNorm")
        model = GPTModel(config, layer, jobs.VOCABULARY, 16, position_embedding_type="rope")
        ddp_config = DistributedDataParallelConfig(**options)
        self.model = DistributedDataParallel(config, ddp_config, model.bfloat16(), False, groups)
        settings = {key: options.get(key, False) for key in (*SHARDED, "overlap_param_gather")}
        settings = OptimizerConfig(lr=3e-4, bf16=True, params_dtype=torch.bfloat16, **settings)
        self.optimizer = get_megatron_optimizer(settings, [self.model])

    def step(self, step):
        tokens = jobs.tokens(step, parallel_state.get_data_parallel_rank())
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        loss = self.model(tokens[:, :-1], None, None, labels=tokens[:, 1:]).mean()
        loss.backward()
        finalize_model_grads([self.model])
        assert self.optimizer.step()[0]
        return jobs.mean(loss)

    def gather_weights(self):
        if self.model.ddp_config.overlap_param_gather:
            self.model.start_param_sync(force_sync=True)

    def state(self, is_loading=False):
        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        model = self.model.module.sharded_state_dict(metadata=metadata)
        optimizer = self.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder):
        self.gather_weights()
        folder.mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(self.state(), folder)

    def load(self, folder):
        self.step(0)  # With torch's Adam, Megatron can only load into a state that exists.
        self.gather_weights()
        state = dist_checkpointing.load(self.state(is_loading=True), folder)
        self.model.module.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        # With torch's Adam, Megatron's sharded checkpoint loses the count of steps.
        for optimizer in self.optimizer.chained_optimizers:
            for moments in optimizer.optimizer.state.values():
                moments["step"] = torch.tensor(float(SAVED_AT))

    def reduce(self):
        if self.model.ddp_config.overlap_grad_reduce:
            self.model.start_grad_sync()
        self.model.finish_grad_sync()

    def ring_bytes(self):
        """What all ranks would send of bfloat16 gradients on rings."""
        instances, sent = self.model.ddp_config.num_distributed_optimizer_instances, 0
        for parameter in self.model.parameters():
            ranks = parallel_state.get_data_parallel_world_size()
            if not getattr(parameter, "allreduce", True):
                ranks = parallel_state.get_expert_data_parallel_world_size()
            shards = ranks // instances
            share = (1 - 1 / shards) * (1 if self.model.ddp_config.use_distributed_optimizer else 2)
            sent += 2 * parameter.numel() * (share + 2 * (1 - 1 / instances) / shards)
        return sent * dist.get_world_size()

    def exact_gradients(self):
        """The parameters whose mean over equal gradients keeps its mantissas on all ranks."""
        names, parameters = zip(*self.model.named_parameters(), strict=True)
        torch.manual_seed(0)
        before = [p.main_grad.normal_().float().frexp()[0] for p in parameters]
        self.reduce()
        after = [p.main_grad.float().frexp()[0] for p in parameters]
        is_exact = torch.tensor(list(map(torch.equal, before, after)))
        dist.all_reduce(is_exact, dist.ReduceOp.MIN)
        return sorted({name.split(".")[-2] for name in compress(names, is_exact)})

    def check_copies(self):
        """Each copy of a weight has the same bits, and each shard is its master's, rounded."""
        self.gather_weights()
        for name, parameter in self.model.named_parameters():
            group = parallel_state.get_data_parallel_group() if parameter.ndim > 1 else None
            if not getattr(parameter, "allreduce", True):
                group = parallel_state.get_expert_data_parallel_group()
            copies = [torch.empty_like(parameter) for _ in range(dist.get_world_size(group))]
            dist.all_gather(copies, parameter.detach(), group)
            assert all(map(parameter.equal, copies)), name
        for optimizer in self.optimizer.chained_optimizers:
            shards = chain(*getattr(optimizer, "shard_float16_groups", []))
            masters = chain(*getattr(optimizer, "shard_fp32_from_float16_groups", []))
            assert all(x.equal(y.bfloat16()) for x, y in zip(shards, masters, strict=True))


def initialize(sizes, options):
    parallel_state.destroy_model_parallel()
    instances = options.get("num_distributed_optimizer_instances", 1)
    parallel_state.initialize_model_parallel(**sizes, num_distributed_optimizer_instances=instances)


def compare(name, folder):
    initialize(*CASES[name])
    stock = list(map(Run(*CASES[name]).step, range(STEPS)))
    hooks = register(grads="int8_cubic")
    run, resumed = Run(*CASES[name]), None
    losses = list(map(run.step, range(SAVED_AT)))
    if name in ("llama", "experts"):
        run.save(folder / name)
        again = Run(*CASES[name], ProcessGroupCollection.use_mpu_process_groups())
        again.load(folder / name)
        resumed = list(map(again.step, range(SAVED_AT, STEPS)))
    losses += map(run.step, range(SAVED_AT, STEPS))
    run.check_copies()
    ratio = jobs.interface_bytes(run.reduce) / run.ring_bytes()
    links = sorted({row.name for row in hooks.rows() if row.bytes_sent})
    exact = run.exact_gradients()
    hooks.remove()
    calls = hooks.counters.calls
    run.reduce()
    assert hooks.counters.calls == calls
    report(name, stock=stock, losses=losses, resumed=resumed, ratio=ratio, links=links, exact=exact)


def default_and_mistakes():
    initialize(*CASES["instances"])
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    hooks = register()
    twice = error_of(register)
    with jobs.winning("replicas"):
        Run(*CASES["instances"]).step(0)
    rows = [(row.name, row.format and row.format.name, row.bytes_sent) for row in hooks.rows()]
    report("auto", text=str(hooks), rows=rows)
    hooks.remove()

    run = Run(*CASES["instances"])
    hooks = register(grads="int8_cubic")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(6):  # Each steps the dense and the experts' optimizer.
            run.step(step)
    hooks.remove()
    late = [str(warning.message) for warning in caught if "fp8comm" in str(warning.message)]
    with mock.patch.object(DistributedDataParallel, "__init__", lambda self, config, module: None):
        old = error_of(register)
    typo = error_of(functools.partial(register, grads="int8_cube"))
    report("mistakes", twice=twice, late=late, old=old, typo=typo)


def trial():
    initialize(*CASES["instances"])
    hooks = register(grads="int8_cubic")
    run = Run(*CASES["instances"])
    running = hooks.trial(run.optimizer, 24)
    run.step(0)
    report("trial", text=repr(running))
    hooks.remove()


@mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1")
def one_hardware_queue():
    initialize({}, OVERLAPPED)
    for fmt in "auto", "int8_cubic":
        hooks = register(grads=fmt)
        with (
            jobs.winning("grads"),
            mock.patch.object(QuantizedGroup, "_order_later_jobs_behind") as wait,
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            Run({}, OVERLAPPED).model.start_param_sync()
        warns = any("MAX_CONNECTIONS=1, a decode" in str(warning.message) for warning in caught)
        formats = [row.format and row.format.name for row in hooks.rows()]
        report(f"one queue, {fmt}", formats=formats, warns=warns, waits=wait.call_count)
        hooks.remove()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    default_and_mistakes()
    trial()
    one_hardware_queue()
    for case in CASES:
        compare(case, Path(sys.argv[1]))
    dist.destroy_process_group()
