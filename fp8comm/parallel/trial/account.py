"""All that a rank sends during one step, whether or not it passes through fp8comm."""

import collections
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import NamedTuple

import torch.distributed as dist

from fp8comm import _text, _torch_private
from fp8comm._torch_private.observing import watching_collectives
from fp8comm.runtime import Counters, compared, count

JOIN = "Join"
_CALLERS = {
    "torch.distributed.algorithms.join": JOIN,
    "torch.distributed.checkpoint": "checkpoint",
    "torch.distributed.fsdp": "FSDP",
    "torch.distributed.pipelining": "pipeline",
    "torch.distributed.tensor.experimental": "context parallelism",
    "torch.nn.parallel": "DDP",
    "torch._inductor": "compiled code",
    "fp8comm.parallel.ddp": "DDP",
    "fp8comm.parallel.fsdp": "FSDP",
    "deepspeed": "DeepSpeed",
    "megatron": "Megatron",
}
"""What the table calls the callers in these packages."""
_DTENSOR = "torch.distributed.tensor"
_OUTER = ("torch.nn.modules.module", "torch.autograd.graph")
"""Frames beyond these run the model, and say nothing of who communicates within it."""

_NAMED_FORMAT = (
    'register its model with {}="int8_cubic", which "auto" takes only where it is faster'
)
_RECIPES = {
    ("FSDP", "all_gather"): _NAMED_FORMAT.format("weights"),
    ("FSDP", "reduce_scatter"): _NAMED_FORMAT.format("grads"),
    ("FSDP", "all_reduce"): _NAMED_FORMAT.format("replicas"),
    ("DDP", "all_reduce"): _NAMED_FORMAT.format("grads"),
    ("DDP", "broadcast"): "pass broadcast_buffers=False to DDP, if the buffers never change",
    ("pipeline", "send"): "build the stages with `fp8comm.PipelineStage`",
    "context parallelism": "build its mesh on a `fp8comm.QuantizedGroup`",
    "DTensor": "for tensor parallelism, call `fp8comm.register_tp`",
    "DeepSpeed": "use `fp8comm.integrations.deepspeed`",
    "Megatron": "use `fp8comm.integrations.megatron`",
    "all_to_all": "for expert dispatch, call `fp8comm.functional.all_to_all`",
    "send": "call `fp8comm.send` and `fp8comm.recv`, or use `fp8comm.PipelineStage`",
    "broadcast": "call `fp8comm.broadcast`",
    "all_gather": "give its caller a `fp8comm.QuantizedGroup(all_gather=..., during=model)`",
    "all_reduce": "give its caller a `fp8comm.QuantizedGroup(all_reduce=...)`",
    "reduce_scatter": "give its caller a `fp8comm.QuantizedGroup(reduce_scatter=...)`",
}
"""By caller and operation, by caller, or by operation: the first that is found."""
_NEGLIGIBLE_SHARE = 0.02
_MAX_LINES = 12


class Entry(NamedTuple):
    """Calls of one of torch's collectives that fp8comm did not quantize."""

    group: str
    operation: str
    caller: str
    calls: int
    nbytes: int
    """As a ring would send them; an all-to-all's splits count as equal."""


class Account:
    """`ours` has what fp8comm sent while `recording`, and `others()` the rest."""

    def __init__(self) -> None:
        self.ours, self._lock = Counters(), threading.Lock()
        self._sizes = collections.defaultdict[tuple[str, str, str], list[int]](list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with count() as self.ours, watching_collectives(self._note):
            yield

    def others(self) -> list[Entry]:
        """The largest first."""
        with self._lock:
            entries = [Entry(*key, len(sizes), sum(sizes)) for key, sizes in self._sizes.items()]
        return sorted(entries, key=lambda entry: -entry.nbytes)

    def __str__(self) -> str:
        ours, others = self.ours, self.others()
        left = sum(entry.nbytes for entry in others)
        if not (total := ours.bytes_sent + left):
            return "Nothing."
        shown, rest = others[:_MAX_LINES], others[_MAX_LINES:]
        if ours.calls:
            shown.insert(0, Entry("-", "quantized", "fp8comm", ours.calls, ours.bytes_sent))
        if rest:
            calls, nbytes = sum(entry.calls for entry in rest), sum(entry.nbytes for entry in rest)
            shown.append(Entry("-", f"{len(rest)} more", "-", calls, nbytes))
        rows = [(*entry[:4], _text.size(entry[4]), f"{entry[4] / total:.0%}") for entry in shown]
        lines = [_text.table(["group", "operation", "caller", "calls", "sent", "share"], rows)]
        lines.append(f"In all: {compared(total, ours.plain_bytes + left)}.")
        if others and others[0].nbytes >= _NEGLIGIBLE_SHARE * total:
            lines.append(_advice(others[0]))
        return "\n".join(lines)

    def _note(self, operation: str, group: dist.ProcessGroup, nbytes: int) -> None:
        if group.size() > 1 and (caller := _caller(operation)):
            with self._lock:
                sent = _on_a_ring(operation, nbytes, group.size())
                self._sizes[_label(group), operation, caller].append(sent)


def _on_a_ring(operation: str, nbytes: int, ranks: int) -> int:
    """What a rank sends for an input of `nbytes`; with a root, the mean over the ranks."""
    if operation == "send":
        return nbytes
    passes = {"all_gather": ranks, "all_reduce": 2}.get(operation, 1)
    return passes * nbytes * (ranks - 1) // ranks


def _label(group: dist.ProcessGroup) -> str:
    name = group.group_desc.removeprefix("mesh_")
    name = {"default_pg": "world", "undefined": "", "default": ""}.get(name, name)
    return f"{name or f'group {group.group_name[:8]}'} ({group.size()} ranks)"


def _caller(operation: str) -> str | None:
    """Who has started this collective, by the call stack; None for fp8comm's own transport."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    if any(module.startswith("fp8comm.transport.") for module in modules):
        return None
    end = next((index for index, module in enumerate(modules) if module in _OUTER), len(modules))
    for module in modules[:end]:
        for package, caller in _CALLERS.items():
            if f"{module}.".startswith(f"{package}."):
                return caller
    if any(module.startswith(_DTENSOR) for module in modules[:end]):
        return "DTensor"
    # A dispatch mode only hands the call on.
    modes = [at for at in range(end) if frames[at].f_code.co_name == "__torch_dispatch__"]
    start = max(modes, default=0) + 1
    for frame, module in zip(frames[start:end], modules[start:end], strict=True):
        if not module.startswith(("torch.", "fp8comm.")):
            return os.path.basename(frame.f_code.co_filename)
    # Without a hook, DDP's reducer runs in C++ alone.
    is_reducer = operation == "all_reduce" and _torch_private.is_backward_running()
    return "DDP" if is_reducer else "torch"


def _advice(entry: Entry) -> str:
    keys = (entry.caller, entry.operation), entry.caller, entry.operation
    recipe = next((_RECIPES[key] for key in keys if key in _RECIPES), None)
    part = f"The largest part left is {entry.caller}'s {entry.operation} on {entry.group}"
    return f"{part}. To shrink it, {recipe}." if recipe else f"{part}; fp8comm cannot shrink it."
