"""Lets torch's tests that ask for GPUs run on the CPU. Most of its tests of DDP do."""

import functools

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing._internal import common_distributed


class GpusAreTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].clone()
        if function is torch.Tensor.to and args[1:] and _is_gpu(args[1]):
            args = args[0], "cpu", *args[2:]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def install():
    """Before the tests are imported. Run them under `GpusAreTheCpu`."""
    common_distributed.skip_if_no_gpu = lambda test: test
    common_distributed.skip_if_lt_x_gpu = lambda *_, **__: lambda test: test
    common_distributed.init_multigpu_helper = lambda size, _: {r: [r] for r in range(size)}
    torch.cuda.set_device = lambda device: None
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.current_device = lambda: 0
    torch.accelerator.current_stream = torch.cpu.current_stream
    nn.Module.cuda = lambda self, device=None: self
    move, build = nn.Module.to, nn.parallel.DistributedDataParallel.__init__

    def to(self, *args, **kwargs):
        is_for_gpu = _is_gpu(args[0] if args else kwargs.get("device"))
        return self if is_for_gpu else move(self, *args, **kwargs)

    @functools.wraps(build)
    def build_on_cpu(self, module, device_ids=None, output_device=None, **options):
        build(self, module, **options)

    nn.Module.to, nn.parallel.DistributedDataParallel.__init__ = to, build_on_cpu


def _is_gpu(device):
    return type(device) is int or (
        isinstance(device, str | torch.device) and str(device).startswith("cuda")
    )
