"""Trains a Llama under torch's `context_parallel`, on a stock mesh and on the manual's."""

import json
import re
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import set_rotate_method

import fp8comm
from tests.frameworks.ranks import loopback_bytes

TOKENS, WIDTH, STEPS = 512, 128, 20
aten = torch.ops.aten


# torch's ring attention knows only the GPU's operators, so those get the CPU's kernels.
def flash(query, key, value, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    attend = aten._scaled_dot_product_flash_attention_for_cpu
    out, logsumexp = attend(query, key, value, dropout_p, is_causal, scale=scale)
    unused = torch.empty(())
    return out, logsumexp, None, None, query.shape[2], key.shape[2], unused, unused, unused


def flash_backward(grad, query, key, value, out, logsumexp, *rest, scale=None):
    dropout_p, is_causal = rest[4:6]
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(grad, query, key, value, out, logsumexp, dropout_p, is_causal, scale=scale)


def attention(query, key, value, attn_mask=None, is_causal=False, scale=None, **kwargs):
    halves = (x.bfloat16() for x in (query, key, value))  # As autocast does on a GPU.
    return aten._scaled_dot_product_flash_attention(*halves, 0, is_causal, scale=scale)[0]


kernels = torch.library.Library("aten", "IMPL")
kernels.impl("_scaled_dot_product_flash_attention", flash, "CPU")
kernels.impl("_scaled_dot_product_flash_attention_backward", flash_backward, "CPU")
attention.__name__ = "scaled_dot_product_attention"  # `context_parallel` replaces it by this name.
torch.nn.functional.scaled_dot_product_attention = attention


def train(mesh):
    """The losses, and the bytes of one step's forward and backward pass."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model, losses = transformers.LlamaForCausalLM(config), []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(STEPS):
        text = torch.randint(8, (1, TOKENS + 1)).cumsum(1) % 64
        buffers = [text[:, :-1].clone(), text[:, 1:].clone(), torch.arange(TOKENS)[None].clone()]
        tokens, labels, positions = buffers
        dist.barrier()
        before = loopback_bytes()
        dist.barrier()
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[1, 1, 1]):
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(tokens, position_ids=positions).logits
            loss = torch.nn.functional.cross_entropy(logits[0].float(), labels[0]) / mesh.size()
            loss.backward()
        dist.barrier()
        sent = loopback_bytes() - before
        dist.barrier()
        for tensor in (loss.detach(), *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(tensor)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"losses": losses, "bytes": sent}


dist.init_process_group("gloo")
cp_mesh = init_device_mesh("cpu", (dist.get_world_size(),))
page = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
(recipe,) = re.findall(r"## Context parallelism.*?```\w+\n(.*?)\nwith ", page, re.DOTALL)
exec(recipe, names := {"fp8comm": fp8comm, "DeviceMesh": DeviceMesh, "cp_mesh": cp_mesh})
results = {"stock": train(cp_mesh)}
for method in ("allgather", "alltoall"):
    set_rotate_method(method)
    results[method] = train(names["mesh"])
if dist.get_rank() == 0:
    Path("results.json").write_text(json.dumps(results))
dist.destroy_process_group()
