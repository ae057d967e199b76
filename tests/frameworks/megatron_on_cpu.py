"""Importing this stands in for as much of a GPU as Megatron Core's local layers need."""

import contextlib
import multiprocessing

import torch
import torch._dynamo


class Stream:
    def wait_stream(self, other):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        pass


def on_cpu(factory):
    def make(*args, **kwargs):
        return factory(
            *args, **kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs
        )

    return make


def type_on_gpu(tensor, *args, stock=torch.Tensor.type, **kwargs):
    found = stock(tensor, *args, **kwargs)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


def to_host(tensor, as_numpy=False, record_stream=False):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


torch._dynamo.config.disable = True
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *args: None
torch.cuda.stream = lambda stream: contextlib.nullcontext()
torch.cuda.default_stream = torch.cuda.current_stream = lambda: Stream()
torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
torch.Tensor.type = type_on_gpu

from megatron.core.dist_checkpointing.strategies import filesystem_async  # noqa: E402
from megatron.core.tensor_parallel import random  # noqa: E402
from megatron.core.transformer.moe import moe_utils, token_dispatcher  # noqa: E402

# It would spawn this, and the new process would import everything again.
filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
moe_utils.te_general_gemm = None  # Without Transformer Engine, 0.16.1 never defines it.
token_dispatcher.maybe_move_tensor_to_cpu = to_host
torch.cuda.Stream = lambda **kwargs: Stream()
for name in ("tensor", "zeros", "ones", "empty"):
    setattr(torch, name, on_cpu(getattr(torch, name)))
random.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()
