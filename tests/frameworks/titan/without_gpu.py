"""Stands in for the GPU, so that torchtitan 0.4 trains on CPU ranks. Import it first."""

import functools
import types

import spmd_types
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torchtitan.tools import utils


def _nothing(*args, **kwargs):
    pass


utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(["set_device", "synchronize", "empty_cache"], _nothing),
    reset_peak_memory_stats=_nothing,
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda device=None: "cpu",
    get_device_properties=lambda device=None: types.SimpleNamespace(total_memory=2**34),
    memory_stats=lambda device=None: {},
)

from torchtitan.models.common.attention import attention  # noqa: E402


def _attend_within_documents(q, k, v, starts, *args, scale=None, enable_gqa=False, **kwargs):
    with spmd_types.no_typecheck():
        token = torch.arange(len(q))
        document = torch.bucketize(token, starts, right=True)
        mask = (document[:, None] == document) & (token[:, None] >= token)
        heads = (x.float().transpose(0, 1)[None] for x in (q, k, v))
        out = F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa)
        out = out[0].transpose(0, 1).to(q.dtype)
    if spmd_types.is_type_checking():
        spmd_types.assert_local_type_like(out, q)
    return out


attention.varlen_attn = _attend_within_documents


def _with_out_dtype(op):
    """Only CUDA has the overloads whose last argument is the result's dtype."""

    def kernel(*args, out=None, **kwargs):
        result = op(*(x.to(args[-1]) for x in args[:-1]), **kwargs)
        return result if out is None else out.copy_(result)

    return kernel


_kernels = torch.library.Library("aten", "IMPL")
for _name in ("mm", "bmm", "addmm"):
    for _overload in ("dtype", "dtype_out"):
        _kernels.impl(f"{_name}.{_overload}", _with_out_dtype(getattr(torch, _name)), "CPU")


def _for_gloo(collective):
    """gloo has no devices and no PREMUL_SUM, whose factor is 1 in torchtitan."""

    @functools.wraps(collective)
    def call(*args, device_ids=None, **kwargs):
        if "op" in kwargs and kwargs["op"] == dist.ReduceOp.PREMUL_SUM:
            kwargs["op"] = dist.ReduceOp.SUM
        return collective(*args, **kwargs)

    return call


for _name in ("barrier", "reduce_scatter_single", "all_reduce"):
    setattr(dist, _name, _for_gloo(getattr(dist, _name)))
