"""Stands in for the kernels that vLLM's wheel lacks without a GPU.

It then serves one prompt at a time, with one new token. Its loaders, reloads, executors and
weight-transfer calls are its own.
"""

# ruff: noqa: E402

import multiprocessing
import os
import time

os.environ |= {
    "DO_NOT_TRACK": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}

import torch
import torch.nn.functional as F
from vllm.platforms import CpuArchEnum, Platform

# An unknown CPU gets the runner that needs no Triton, and torch's own matmuls.
Platform.get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)
torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
torch.ops._C.init_cpu_memory_env = lambda nodes: None

from vllm import ModelRegistry, _cpu_ops, _custom_ops
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.model_executor.kernels.linear import CPUFp8BlockLinearKernel
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.models import qwen3, qwen3_moe, transformers
from vllm.v1.engine import utils as engine_utils
from vllm.v1.executor import multiproc_executor

sampled_logits = []


def copy_prompt(ids, _, rows, starts, tokens, *rest):
    ids[: starts[1]] = tokens[rows[0], : starts[1]]


def number_tokens(rows, starts, _, positions, lengths):
    positions[: starts[1]], lengths[0] = torch.arange(starts[1]), starts[1]


def sample(logits, *rest):
    sampled_logits[:] = [logits.clone()]
    return logits.argmax(-1)


def attend(self, query, key, value):
    heads = (x.unflatten(-1, (-1, self.head_size)).transpose(0, 1) for x in (query, key, value))
    mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def reorder_experts(*args, w13_weight, w2_weight, **kwargs):
    """As some GPU kernels do after each load. Done twice, or not at all, it gives wrong logits."""
    return w13_weight.roll(1, -1), w2_weight.roll(1, -1)


def run_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **rest):
    local = topk_ids if expert_map is None else expert_map[topk_ids]
    gate, up = (hidden_states @ w1.roll(-1, -1).mT).chunk(2, -1)
    of_experts = (F.silu(gate) * up) @ w2.roll(-1, -1).mT
    shares = (topk_weights * (local == torch.arange(len(w1))[:, None, None])).sum(-1)
    output.copy_((of_experts * shares[..., None]).sum(0))


def quantize(x, scale, **rest):
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def multiply_tiles(self, layer, x, bias=None, **rest):
    scales = layer.weight_scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return F.linear(x, (layer.weight.float() * scales).to(x.dtype), bias)


_cpu_ops.prepare_prefill_inputs_cpu = copy_prompt
_cpu_ops.prepare_pos_seq_lens_cpu = number_tokens
_cpu_ops.combine_sampled_and_draft_tokens_cpu = lambda *args: args[3][1:].long() - 1
_cpu_ops.gumbel_sample_cpu = sample
for name in "post_update_cpu", "gather_block_table_cpu", "compute_slot_mapping_cpu":
    setattr(_cpu_ops, name, lambda *args: None)
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **kwargs: None
_custom_ops.scaled_fp8_quant = quantize
Attention.forward = attend
CPUFp8BlockLinearKernel.is_supported = staticmethod(lambda *args: (True, None))
CPUFp8BlockLinearKernel.process_weights_after_loading = lambda self, layer: None
CPUFp8BlockLinearKernel.apply_weights = multiply_tiles
unquantized_fused_moe_method.convert_to_unquantized_kernel_format = reorder_experts
CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
CPUUnquantizedExperts.apply = run_experts

# To save time: no further process imports vLLM, and idle workers do not spin.
FORK = multiprocessing.get_context("fork")
multiproc_executor.get_mp_context = engine_utils.get_mp_context = lambda: FORK
SpinCondition.wait = lambda self, timeout_ms=None: time.sleep(0.01)
for model in (
    qwen3.Qwen3ForCausalLM,
    qwen3_moe.Qwen3MoeForCausalLM,
    transformers.TransformersForCausalLM,
):
    ModelRegistry.register_model(model.__name__, model)
ModelRegistry.register_model("LlamaForCausalLM", transformers.TransformersForCausalLM)
