"""`QuantizedGroup`: decides which calls are quantized, from what all ranks know of them."""

import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8comm import _torch_private, storage
from fp8comm._torch_private import group as torch_group
from fp8comm.collectives import parse_op, share_memory
from fp8comm.exchange import Scaling
from fp8comm.formats import DTYPES, FormatLike, get_format
from fp8comm.parallel import registration
from fp8comm.parallel.group import flat
from fp8comm.parallel.group.flat import UNCUT, Cuts, Flat
from fp8comm.parallel.group.idle import IdleWatch
from fp8comm.parallel.group.module_passes import ModulePasses
from fp8comm.parallel.group.passing import PassingGroup, first_tensor, nbytes
from fp8comm.parallel.group.works import RegisteredWork, Works
from fp8comm.parallel.selection import all_reduce_bytes, spelled
from fp8comm.runtime import (
    Handle,
    Job,
    Meter,
    agreeing,
    communicator,
    resolved,
    within_nodes_format,
)

MIN_BYTES = 65536
_OPERATION = "QuantizedGroup"
_OLD_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}
_NAMES = {new: new if hasattr(dist.ProcessGroup, new) else old for new, old in _OLD_NAMES.items()}
"""What this version of torch calls a method. 2.13 renamed them."""
_WHAT_IS_QUANTIZED = (
    "It takes only float tensors of min_bytes or more, in the operations that have a format, and "
    "gathers only in the passes of `during`."
)
Tensors = Sequence[Tensor]


@torch_group.never_compiled
class QuantizedGroup(PassingGroup):
    """A process group over `group` whose large float collectives are quantized. All ranks build it.

    Pass it wherever torch.distributed takes a group. All else passes through bit for bit: other
    operations, small tensors, integers, float64, and reductions other than sums and averages.
    If it has quantized nothing after 10 optimizer steps or 1,000 calls, it warns once.

    Args:
        group: The process group that moves the bytes; by default the world.
        all_reduce, reduce_scatter, all_gather, all_to_all: That operation's format, or None to
            leave it to torch.
        within_nodes: In a group that spans nodes, a format for the hop of each sum within a node.
        during: When gathers are quantized; a lossy `all_gather` needs it. Give a module, and they
            are in its forward and backward passes, while all others, such as a checkpoint's, are
            exact. "always" is for a group that gathers nothing that is kept.
        min_bytes: A smaller tensor passes through. An all-to-all's piece is exact if it is smaller
            than one rank's share of this.

    Attributes:
        inner: The group that it was built over.
        counters: What this rank has sent; `stock_bytes` is what passed through.

    Raises:
        MismatchError: On every rank, if options differ or one rank has a bad argument.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        all_reduce: FormatLike | None = None,
        reduce_scatter: FormatLike | None = None,
        all_gather: FormatLike | None = None,
        all_to_all: FormatLike | None = None,
        within_nodes: FormatLike | None = None,
        during: nn.Module | Literal["always"] | None = None,
        min_bytes: int = MIN_BYTES,
    ) -> None:
        comm = communicator(group)
        given = {"all_reduce": all_reduce, "reduce_scatter": reduce_scatter}
        given |= {"all_gather": all_gather, "all_to_all": all_to_all}
        with agreeing(comm, _OPERATION) as ranks:
            if isinstance(group, QuantizedGroup):
                raise TypeError("group is a QuantizedGroup already; pass its .inner")
            if type(min_bytes) is not int or min_bytes < 0:
                raise ValueError(f"min_bytes must be an integer of 0 or more, but is {min_bytes!r}")
            settings = {name: spelled(fmt) for name, fmt in given.items()}
            settings["within_nodes"] = spelled(near := within_nodes_format(within_nodes))
            settings["during"] = _spell_during(during, all_gather)
            (nodes,) = registration.agree(ranks, {**settings, "min_bytes": min_bytes}, [{}])
        super().__init__(comm.group)
        self._comm, self._nodes, self._min_bytes = comm, nodes, min_bytes
        self._formats = {name: get_format(f) for name, f in given.items() if f and comm.size > 1}
        self._within_nodes, self._during, self._passes = near, settings["during"], None
        if "all_gather" in self._formats and isinstance(during, nn.Module):
            self._passes = ModulePasses(during)
        self._given_formats = self._formats
        self._meter: Meter | None = None
        self._cuts = weakref.WeakKeyDictionary[torch.UntypedStorage, Cuts]()
        self._idle = IdleWatch(repr(self), _WHAT_IS_QUANTIZED)
        _torch_private.when_destroyed(comm.group, self._idle.stop)
        if not self._formats:
            self._idle.stop()

    def __repr__(self) -> str:
        options = "".join(f"{name}={fmt}, " for name, fmt in self._given_formats.items())
        if self._within_nodes:
            options += f"within_nodes={self._within_nodes}, "
        if "all_gather" in self._given_formats:
            options += f"during={self._during}, "
        return f"QuantizedGroup({options}min_bytes={self._min_bytes})"

    def allreduce(self, tensors: Any, *args: Any, **kwargs: Any) -> dist.Work:
        options = _options(args, kwargs)
        listed = [tensors] if isinstance(tensors, Tensor) else tensors
        if len(listed) == 1 and self._quantizes("all_reduce", listed[0], listed[0], options):
            return self._quantize("all_reduce", listed, listed, options)
        sent = all_reduce_bytes(nbytes(listed), self._ranks)
        return self._pass("allreduce", sent, tensors, *args, **kwargs)

    def allreduce_coalesced(self, tensors: Tensors, *args: Any, **kwargs: Any) -> dist.Work:
        return self._coalesced_call("all_reduce", tensors, tensors, args, kwargs)

    def all_gather_single(self, out: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> dist.Work:
        options = _options(args, kwargs)
        if self._quantizes("all_gather", out, x, options):
            results = [out]
            if self._comm.backends.get(x.device.type) == "gloo":  # Its work gives each rank's part.
                results = [*torch_group.awaited(out).detach().chunk(self._ranks)]
            return self._quantize("all_gather", [out], [x], options, results)
        sent = nbytes(x) * (self._ranks - 1)
        return self._pass(_NAMES["all_gather_single"], sent, out, x, *args, **kwargs)

    def all_gather_single_coalesced(
        self, outs: Tensors, xs: Tensors, *args: Any, **kwargs: Any
    ) -> dist.Work:
        return self._coalesced_call("all_gather", outs, xs, args, kwargs)

    def allgather(self, outs: Any, xs: Any, *args: Any, **kwargs: Any) -> dist.Work:
        if found := self._operands("all_gather", outs, xs):
            pieces, x = found
            layout = (Flat.of_list(pieces),)
            return self._run("all_gather", (layout,), pieces, [x], _options(args, kwargs))
        return self._pass("allgather", nbytes(xs) * (self._ranks - 1), outs, xs, *args, **kwargs)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> dist.Work:
        options = _options(args, kwargs)
        if self._quantizes("reduce_scatter", out, x, options):
            return self._quantize("reduce_scatter", [out], [x], options)
        sent = nbytes(out) * (self._ranks - 1)
        return self._pass(_NAMES["reduce_scatter_single"], sent, out, x, *args, **kwargs)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, xs: Tensors, *args: Any, **kwargs: Any
    ) -> dist.Work:
        return self._coalesced_call("reduce_scatter", outs, xs, args, kwargs)

    def reduce_scatter(self, outs: Any, xs: Any, *args: Any, **kwargs: Any) -> dist.Work:
        options = _options(args, kwargs)
        found = self._operands("reduce_scatter", xs, outs)
        if found and (scaling := self._scaling(options)):
            pieces, out = found
            layout = (Flat.of_list(pieces)._replace(is_list=False),), scaling
            x = torch.cat([torch_group.awaited(piece).detach().flatten() for piece in pieces])
            return self._run("reduce_scatter", layout, [out], [x], options)
        return self._pass("reduce_scatter", nbytes(xs) - nbytes(outs), outs, xs, *args, **kwargs)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_splits: Any, in_splits: Any, *args: Any, **kwargs: Any
    ) -> dist.Work:
        sent, received = self._split(x, in_splits), self._split(out, out_splits)
        if sent and received and self._quantizes_all_to_all([out, x], sent, received):
            if (cuts := self._cuts_in(x)) != UNCUT and not (in_splits or out_splits):
                sent = sent._replace(cuts=cuts)
                received = sent.gathering(self._comm.rank)
            layout = sent, received, self._min_bytes
            return self._run("all_to_all", layout, [out], [x], _options(args, kwargs))
        method, kept = _NAMES["all_to_all_single"], sent.lengths[self._comm.rank] if sent else 0
        leaving = nbytes(x) - kept * x.itemsize
        return self._pass(method, leaving, out, x, out_splits, in_splits, *args, **kwargs)

    def alltoall(self, outs: Tensors, xs: Tensors, *args: Any, **kwargs: Any) -> dist.Work:
        if len(outs) == len(xs) == self._ranks:
            sent, received = Flat.of_list(xs), Flat.of_list(outs)
            if self._quantizes_all_to_all([*outs, *xs], sent, received):
                layout = sent, received, self._min_bytes
                return self._run("all_to_all", layout, outs, xs, _options(args, kwargs))
        leaving = nbytes(xs) - nbytes(xs[self._comm.rank : self._comm.rank + 1])
        return self._pass("alltoall", leaving, outs, xs, *args, **kwargs)

    def _switch(self, is_on: bool) -> None:
        """While it is off, everything passes through. All ranks switch at the same point."""
        self._formats, self._idle.is_paused = self._given_formats if is_on else {}, not is_on

    def _cut_at(self, gradients: Iterable[tuple[Tensor, bool]]) -> None:
        """Learn the views that make up some flat buffers, and which of them must travel exactly.

        No block then spans two views when those buffers are summed, or sent by an even all-to-all.
        Padding joins the view before it. The buffers must be laid out alike on all ranks.
        """
        found: dict[torch.UntypedStorage, list[tuple[int, bool]]] = {}
        for view, is_exact in gradients:
            if view.numel():
                cuts = found.setdefault(view.untyped_storage(), [])
                cuts.append((int(view.storage_offset()), is_exact))
        self._cuts.update({memory: tuple(sorted(cuts)) for memory, cuts in found.items()})

    def _cuts_in(self, x: Tensor) -> Cuts:
        cuts = self._cuts.get(torch_group.awaited(x).untyped_storage()) if self._cuts else None
        return flat.within(cuts, int(x.storage_offset()), x.numel()) if cuts else UNCUT

    def _pass(self, method: str, sent: float, *args: Any, **kwargs: Any) -> dist.Work:
        if self._idle.is_on and not self._idle.is_paused:
            tensors = [first_tensor(arg) for arg in args]
            operands = [arg for arg, x in zip(args, tensors, strict=True) if x is not None]
            dtype = next((x.dtype for x in tensors if x is not None), None)
            self._idle.passed(method.strip("_"), dtype, max(map(nbytes, operands), default=0))
        return super()._pass(method, sent, *args, **kwargs)

    def _quantizes(self, operation: str, out: Tensor, x: Tensor, options: Any) -> bool:
        """Whether to quantize this call. Bad sizes pass through, so that torch reports them."""
        whole, part = (out, x) if operation == "all_gather" else (x, out)
        return (
            operation in self._formats
            and nbytes(whole) >= self._min_bytes
            # No format shrinks one element. DDP's `join` counts ranks in one, and hands the work
            # to C++, where only torch's own stays alive.
            and whole.numel() > 1
            and _are_floats([out, x])
            and whole.numel() == part.numel() * (1 if operation == "all_reduce" else self._ranks)
            and self._is_during(operation)
            and (operation == "all_gather" or self._scaling(options) is not None)
        )

    def _is_during(self, operation: str) -> bool:
        """Whether `during` lets this operation be quantized now."""
        return operation != "all_gather" or self._passes is None or self._passes.is_running()

    def _operands(self, operation: str, pieces: Any, own: Any) -> tuple[Tensors, Tensor] | None:
        """Unwrap a call's list of one tensor per rank, and its own tensor; None to pass it on."""
        if not isinstance(own, Tensor):
            if not len(pieces) == len(own) == 1:
                return None
            (pieces,), (own,) = pieces, own
        takes = (
            operation in self._formats
            and nbytes(pieces) >= max(self._min_bytes, 1)
            and _are_floats([*pieces, own])
            and len(pieces) == self._ranks
            and pieces[self._comm.rank].numel() == own.numel()
            and self._is_during(operation)
        )
        return (pieces, own) if takes else None

    def _quantizes_all_to_all(self, tensors: Tensors, sent: Flat, received: Flat) -> bool:
        """Ignore `min_bytes`: ranks do not know each other's sizes, and must decide alike."""
        fits = sent.lengths[self._comm.rank] == received.lengths[self._comm.rank]
        return "all_to_all" in self._formats and _are_floats(tensors) and fits

    def _split(self, x: Tensor, splits: Sequence[int] | None) -> Flat | None:
        rows = x.shape[0] if x.ndim else -1
        splits = splits or [rows // self._ranks] * self._ranks
        if len(splits) != self._ranks or sum(splits) != rows or min(splits) < 0:
            return None
        return Flat(tuple(int(split) * math.prod(x.shape[1:]) for split in splits), x.dtype)

    def _scaling(self, options: Any) -> Scaling | None:
        """What to do to the sum; None for a reduction that is neither a sum nor an average."""
        try:
            op = "sum" if options is None else getattr(options, "reduceOp", options)
            return parse_op(op, self._ranks)[1]
        except ValueError:
            return None

    def _coalesced_call(
        self, operation: str, outs: Tensors, xs: Tensors, args: Any, kwargs: Any
    ) -> dist.Work:
        """One exchange for the tensors that are quantized, and one call of torch's for the rest."""

        def stock(outs: Tensors, xs: Tensors) -> dist.Work:
            if operation == "all_reduce":
                sent = all_reduce_bytes(nbytes(xs), self._ranks)
                return self._pass("allreduce_coalesced", sent, xs, *args, **kwargs)
            sent = nbytes(xs if operation == "all_gather" else outs) * (self._ranks - 1)
            method = _NAMES[f"{operation}_single_coalesced"]
            return self._pass(method, sent, outs, xs, *args, **kwargs)

        def where(chosen: list[bool]) -> tuple[Tensors, Tensors]:
            return [*itertools.compress(outs, chosen)], [*itertools.compress(xs, chosen)]

        options = _options(args, kwargs)
        taken = [self._quantizes(operation, *pair, options) for pair in zip(outs, xs, strict=False)]
        if not any(taken) or len(outs) != len(xs):
            return stock(outs, xs)
        rest = None if all(taken) else stock(*where([not is_taken for is_taken in taken]))
        return Works([rest, self._quantize(operation, *where(taken), options)], list(outs))

    def _quantize(
        self, operation: str, outs: Tensors, xs: Tensors, options: Any, results: Any = None
    ) -> dist.Work:
        """Run a call in which all ranks' pieces are equally long."""
        ranks = 1 if operation == "all_reduce" else self._ranks
        parts = xs if operation == "all_gather" else outs
        wholes = tuple(Flat((part.numel(),) * ranks, part.dtype) for part in parts)
        if operation == "all_gather":
            return self._run(operation, (wholes,), outs, xs, options, results)
        cut = tuple(w._replace(cuts=self._cuts_in(x)) for w, x in zip(wholes, xs, strict=True))
        return self._run(operation, (cut, self._scaling(options)), outs, xs, options, results)

    def _run(
        self,
        operation: str,
        layout: tuple[Any, ...],
        outs: Tensors,
        xs: Tensors,
        options: Any,
        results: Tensors | None = None,
    ) -> dist.Work:
        """Run the exchange `flat.<operation>(*layout)`. Its work gives `results`, or `outs`."""
        comm, device, build = self._comm, xs[0].device, getattr(flat, operation)
        comm.check_device(device)
        if self._idle.is_on:
            self._idle.stop()
        queue = comm.queue(device)
        network = comm.network(queue, self._nodes, self._within_nodes)
        key = (network, self._formats[operation], *layout)
        steps = comm.cache.get((build, *key), lambda: build(*key))
        inputs = [storage.dense(torch_group.awaited(x)) for x in xs]
        # As torch's collectives do, this writes unseen by autograd.
        written = [torch_group.awaited(out).data for out in outs]
        in_place = share_memory(inputs, written)
        job = Job(queue, steps, inputs, written, in_place=in_place, meter=self._meter)
        async_op = getattr(options, "asyncOp", True)
        handle = job.submit(f"group_{operation}", None, async_op, (self.counters, *self._totals))
        if async_op:
            self._note_background_job(queue, handle)
        else:
            handle = Handle(resolved(None))
        handle._written = outs if results is None else results
        if async_op and torch_group.graphs_may_wait():
            return self._started(RegisteredWork(handle.work(), written))
        return self._started(handle.work())


for _new, _old in _OLD_NAMES.items():
    setattr(QuantizedGroup, _old, getattr(QuantizedGroup, _new))


def _options(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call's options, or only its `ReduceOp`, which a group's methods take as well."""
    return args[0] if args else kwargs.get("opts", kwargs.get("op"))


def _are_floats(tensors: Tensors) -> bool:
    """Whether the kernels can take them. A wrapper subclass has its own way with collectives."""
    dtype, device = tensors[0].dtype, tensors[0].device
    return dtype in DTYPES and all(
        (x.dtype, x.layout, x.device) == (dtype, torch.strided, device)
        and (torch_group.has_plain_memory(x) or _torch_private.is_shape_only(x))
        for x in tensors
    )


def _spell_during(during: object, all_gather: FormatLike | None) -> str:
    """Check `during`, and return the words by which ranks compare it."""
    if isinstance(during, nn.Module):
        return "a module"
    if during is not None and not (isinstance(during, str) and during == "always"):
        raise TypeError(f'during must be a module or "always", but is {during!r}')
    if during is None and all_gather is not None and get_format(all_gather) != get_format("exact"):
        raise ValueError(
            f"all_gather={spelled(all_gather)} needs during=, since checkpoints and updated "
            "weights are gathered too, and must stay exact. Pass during=model to quantize only "
            'the gathers in its forward and backward passes, or during="always" for all'
        )
    return "always"
