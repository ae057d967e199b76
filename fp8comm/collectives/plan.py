"""A collective that ranks have agreed on. A plain call runs it once, and a plan many times."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fp8comm import kernels
from fp8comm.collectives.arguments import Arguments, Outs, warn_if_no_smaller
from fp8comm.exchange import Exchange, Input, Topology, consecutive, direct
from fp8comm.formats import DTYPES, Format
from fp8comm.runtime import SCRATCH, Counters, Handle, Job, Lifetime, lease
from fp8comm.transport import Purpose, stamp_of
from fp8comm.wire import Descriptor

Inputs = Sequence[Input]
Tensors = Sequence[torch.Tensor]


class Collective:
    """One rank's side of an agreed call: its exchange, and how to `run` that on tensors."""

    name: str
    is_in_place = False
    needs_rows = True
    returns_buffer = False
    """Whether its result views the buffer, which then cannot be shared with other calls."""
    exchange: Exchange
    out_shapes: Sequence[tuple[int, ...]]

    def __init__(self, args: Arguments, topology: Topology, within_nodes: Format | None) -> None:
        self.comm = comm = args.comm
        self.queue = comm.queue(args.device)
        self.new_job = functools.partial(Job, self.queue, recipe=args.recipe)
        self.device, self.is_list = args.device, args.is_list
        self.pieces: Iterable[Descriptor] = args.descriptors
        """One piece of each tensor, as it travels."""
        nodes = consecutive(comm.size, args.ranks_per_node) if args.ranks_per_node else topology
        self.network = comm.network(self.queue, nodes, within_nodes)
        # A plan sets these.
        self.counters: tuple[Counters, ...] = ()
        self.lease = SCRATCH

    def adjust(self, args: Arguments) -> None:
        """Normalize a call's arguments in place, so that a plan can compare them with its own."""

    def connect(self) -> None:
        """Connect the ranks as a first call would, which a CUDA graph's capture cannot."""

    def inputs(self, args: Arguments) -> list[Input]:
        return args.inputs()

    def run(self, x: Any, /, inputs: Inputs, outs: Tensors, async_op: bool) -> Any:
        raise NotImplementedError

    def warn(self) -> None:
        warn_if_no_smaller(self.comm, self.pieces)


class Plan:
    """Agrees once and keeps its buffers, so a call sends only payload and never waits for the GPU.

    Every rank must call its plans in the same order. A call fails if a peer is in another plan.
    """

    def __init__(self, collective: Collective, example: Arguments) -> None:
        self._collective, self._exchange = collective, collective.exchange
        self._expects = (example.descriptors, example.stored, example.device, example.is_list)
        self._unread: Handle[Any] | None = None
        _, shape, self._dtype = example.descriptors[0]
        is_single = not (example.is_list or example.stored)
        self._shape = shape if is_single else None
        collective.counters = (Counters(),)
        # Each plan has its own agreement, so the group's count of them tells equal plans apart.
        name = f"{type(self).__name__} of shape {shape}"
        purpose = Purpose(f"the {name}", stamp_of(collective.comm.agreements))
        collective.new_job = functools.partial(collective.new_job, purpose=purpose)
        private, tables = collective.returns_buffer, self._exchange.tables
        collective.lease = lease(collective.queue, self._exchange, Lifetime.PLAN, private=private)
        collective.connect()
        for outputs in (False, True) if collective.lease.buffer is None else ():
            tables += direct(self._exchange, outputs).tables  # These read the peers' memory.
        for table in tables:
            kernels.prepare(table, example.device)

    @property
    def counters(self) -> Counters:
        """What this plan's calls have sent from this rank."""
        return self._collective.counters[0]

    @property
    def nbytes(self) -> int:
        """The size of the buffer that it needs. A sum through peer memory uses the group's."""
        return self._exchange.nbytes

    def _call(self, x: Any, out: Any, async_op: bool) -> Any:
        collective = self._collective
        is_usual = _is_usual(x, self._shape, collective.device) and x.dtype is self._dtype
        if is_usual and out is None:
            inputs, outs = [x], [x] * collective.is_in_place
        elif is_usual and _is_usual(out, collective.out_shapes[0], collective.device):
            inputs, outs = [x], [out]
        else:
            inputs, outs = self._checked(x, out)
        if self._unread is not None and not self._unread._waited:
            raise RuntimeError(
                f"this call would overwrite the result of the last call of {self!r}, which has "
                "not been waited on; wait first, pass out=, or use two plans"
            )
        result = collective.run(x, inputs, outs, async_op)
        self._unread = result if async_op and not outs else None
        if collective.counters[0].calls == 1:
            collective.warn()
        return result

    def _checked(self, x: object, out: Outs) -> tuple[list[Any], list[torch.Tensor]]:
        collective, formats = self._collective, [sent.format for sent in self._expects[0]]
        count = len(x) if isinstance(x, list | tuple) else None
        if count != (len(formats) if collective.is_list else None):
            given = f"a list of {count}" if count else "one tensor"
            raise ValueError(f"{self!r} was given {given}")
        fmt = formats if count else formats[0]
        args = Arguments(collective.comm, x, fmt, out, needs_rows=collective.needs_rows)
        collective.adjust(args)
        if (args.descriptors, args.stored, args.device, args.is_list) != self._expects:
            given = _summary(args.descriptors, args.stored, args.device)
            raise ValueError(f"{self!r} was given {given}; make another plan for that")
        for tensor, shape in zip(args.outs, collective.out_shapes, strict=False):
            if tensor.shape != shape:
                raise ValueError(f"out must have shape {shape}, but has {tuple(tensor.shape)}")
        return collective.inputs(args), args.outs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({_summary(*self._expects[:3])})"


def _is_usual(x: Any, shape: tuple[int, ...] | None, device: torch.device) -> bool:
    """Whether `x` can skip the full checks, which cost more than sending a small message."""
    return (
        type(x) is torch.Tensor
        and x.layout is torch.strided
        and not (x.is_nested or x.requires_grad or x.is_neg())
        and x.shape == shape
        and x.dtype in DTYPES
        and x.device == device
        and x.is_contiguous()
        and (not x.is_inference() or torch.is_inference_mode_enabled())
    )


def _summary(descriptors: Sequence[Descriptor], stored: Sequence[int], device: torch.device) -> str:
    parts = [
        f"{sent.format} {'storage' if index in stored else 'from'} {sent.dtype} {sent.shape}"
        for index, sent in enumerate(descriptors)
    ]
    return f"{', '.join(parts)} on {device}"
