"""`register_ddp`: quantized gradient all-reduce under `DistributedDataParallel`."""

# DDP inspects its hook's annotations, so they must not become strings.

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp8comm import _streams, _text, _torch_private
from fp8comm.collectives import counting, topology
from fp8comm.collectives.communicator import Communicator, communicator
from fp8comm.collectives.feedback import ErrorFeedback
from fp8comm.collectives.message import Message, Piece, Placed
from fp8comm.collectives.operation import submit
from fp8comm.collectives.round_trip import RoundTrip, Stretch
from fp8comm.collectives.summing import parse_op
from fp8comm.collectives.topology import Topology
from fp8comm.formats import DTYPES, Format, FormatLike, ceil_div
from fp8comm.parallel import registration
from fp8comm.parallel.gradients import Gradients, Packing
from fp8comm.parallel.handle import Hooks, Row
from fp8comm.parallel.selection import Named, Names, Overrides, describe, select, spelled
from fp8comm.storage import StochasticRounding

_OPERATION = "register_ddp"


def register_ddp(
    model: nn.Module,
    *,
    grads: FormatLike | None = "mxfp8",
    grad_overrides: Overrides | None = None,
    error_feedback: bool | ErrorFeedback = False,
    rounding: StochasticRounding | None = None,
    ranks_per_node: int | None = None,
) -> Hooks:
    """Quantize the gradients that a `DistributedDataParallel` averages. All its ranks call this.

    The options are those of `register_fsdp`. Names are the wrapped module's, without "module.".
    """
    ddp = _unwrap(model)
    comm = communicator(ddp.process_group)
    try:
        topology.check_ranks_per_node(ranks_per_node)
        gradients = Gradients(grads, error_feedback, rounding)
        socket = _Socket.of(ddp)
        parameters, unquantizable = _parameters(ddp)
        formats = select(parameters, "grads", grads, grad_overrides)
    except Exception as error:
        raise registration.refuse(_OPERATION, [comm], error) from error

    reduced = {each: None if each in unquantizable else formats.get(each) for each in parameters}
    settings = {**gradients.settings, "ranks_per_node": ranks_per_node}
    details = {
        f"grads of {each.name}": f"{spelled(fmt)} from {each.parameter.dtype}"
        for each, fmt in reduced.items()
    }
    (nodes,) = registration.agree(_OPERATION, [comm], settings, [details])
    if ranks_per_node:
        nodes = topology.consecutive(comm.size, ranks_per_node)
    if comm.size == 1:
        _text.warn("register_ddp: the group has one rank, so nothing is sent")
        reduced = dict.fromkeys(reduced)
    elif formats and (stock := [each.name for each in _trainable(reduced) if not reduced[each]]):
        which = f"{stock[0]} and {len(stock) - 1} more" if stock[1:] else stock[0]
        _text.warn(
            f"register_ddp: the gradients of {which} stay stock, since they are sparse, or not "
            "float32, float16 or bfloat16"
        )
    return DDPHooks(socket or _Socket(ddp), comm, nodes, reduced, gradients)


class _Socket:
    """DDP takes one hook for life, so this stays, and handles plug into it."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.group = ddp.process_group
        self.hooks: DDPHooks | None = None
        ddp.register_comm_hook(self, _hook)

    @staticmethod
    def of(ddp: DistributedDataParallel) -> "_Socket | None":
        if _torch_private.ddp_reduces_in_python(ddp):
            raise ValueError(
                "DDP's Python reducer has no buckets; leave torch._dynamo.config.optimize_ddp at "
                "its default"
            )
        for state in _torch_private.ddp_hook_states(ddp):
            if not isinstance(state, _Socket):
                raise ValueError(
                    "this model has another communication hook, and DDP takes only one"
                )
            if state.hooks is not None:
                raise ValueError("this model is already registered; call remove() on its handle")
            if state.group is not None:
                return state
        return None

    def __getstate__(self) -> dict[str, None]:
        # A copy of a DDP model lists the original's hooks, but does not run them.
        return {"group": None, "hooks": None}


def _hook(socket: _Socket, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    started = socket.hooks._start(bucket) if socket.hooks and socket.hooks.active else None
    return allreduce_hook(socket.group, bucket) if started is None else started


class _Bucket(NamedTuple):
    names: tuple[str, ...]
    trip: RoundTrip
    packing: Packing


class DDPHooks(Hooks):
    def __init__(
        self,
        socket: _Socket,
        comm: Communicator,
        nodes: Topology,
        formats: Mapping[Named, Format | None],
        gradients: Gradients,
    ) -> None:
        super().__init__()
        self._socket, self._comm, self._nodes = socket, comm, nodes
        self._formats, self._gradients = formats, gradients
        self._quantized = {id(each.parameter): each for each, fmt in formats.items() if fmt}
        self._buckets: dict[int, tuple[tuple[int, ...], _Bucket]] = {}
        socket.hooks = self

    def rows(self) -> list[Row]:
        return [self._row(each) for each in _trainable(self._formats)]

    def _row(self, each: Named) -> Row:
        if self._formats[each] is None:
            return Row(each.name, "grads", None)
        _, trip, packing = self._lay_out([each])
        sent, plain, *_ = trip.traffic
        residual = sum(packing.sizes) * self._gradients.residual_itemsize
        return Row(each.name, "grads", packing.format, plain, sent, residual)

    def _start(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor] | None:
        """Average a bucket in the background. Returns None for one that stays stock."""
        flat, identity = bucket.buffer(), tuple(map(id, bucket.parameters()))
        if identity[0] not in self._quantized:  # A bucket has one dtype, or one sparse gradient.
            return None
        is_new = self._buckets.get(bucket.index(), [None])[0] != identity
        if is_new:
            members = [self._quantized[each] for each in identity]
            _check_bucket(bucket, members)
            self._buckets[bucket.index()] = identity, self._lay_out(members)
        names, trip, packing = self._buckets[bucket.index()][1]
        device = flat.device
        lane, link = self._comm.lane(device), self._comm.transport(device)
        scaling, loss_scale = (
            parse_op("avg", self._comm.size)[1],
            self._gradients.loss_scale(device),
        )
        done = _streams.future(device)

        def job() -> None:
            try:
                # The first step's bucket holds the whole model: too much to keep for later.
                fresh = flat.new_empty(trip.nbytes, dtype=torch.uint8) if is_new else None
                buffer = lane.scratch(trip.nbytes, device) if fresh is None else fresh
                with self._gradients.step(names, packing, flat, loss_scale) as options:
                    trip.run(link, buffer, [flat], options, scaling)
            except Exception as error:
                done.set_exception(error)  # type: ignore[arg-type]
            else:
                done.set_result(flat)  # On CUDA this records the event that DDP's stream waits for.

        counting.record(trip.traffic, self.counters)
        submit(lane, "ddp_all_reduce", job, (flat, loss_scale), async_op=True)
        # DDP sees an exception only if a callback raises it.
        return done.then(lambda future: future.value())

    def _lay_out(self, members: Sequence[Named]) -> _Bucket:
        dtype, device = members[0].parameter.dtype, members[0].parameter.device
        seat = self._comm.seat(self._nodes, device)
        stretches, elements = [], 0
        for each in members:
            stretches.append(self._stretch(each, elements))
            elements += each.parameter.numel()

        def build() -> tuple[RoundTrip, Packing]:
            trip = RoundTrip(seat, stretches, [dtype], [dtype], dtype)
            sums, offset = [], 0
            for piece in trip.messages[seat.rank].message.pieces:
                sums.append(Piece(piece.descriptor, 0, dtype, offset))
                offset += piece.descriptor.plain_bytes
            first = Packing.of(trip.reduction, trip.messages, elements)
            return trip, first.then(trip.sum_sizes[0], [Placed(Message(sums))])

        built = self._comm.remember((RoundTrip, seat, tuple(stretches), dtype), build)
        return _Bucket(tuple(each.name for each in members), *built)

    def _stretch(self, each: Named, start: int) -> Stretch:
        fmt, (rows, *rest) = self._formats[each], each.parameter.shape or (1,)
        assert fmt is not None
        shard = describe(fmt, (ceil_div(rows, self._comm.size), *rest), each.parameter.dtype)
        if len(shard.shape) == 1:
            return Stretch(shard.format, 0, start, rows * math.prod(rest))
        return Stretch(shard.format, 0, start, rows, shard.shape[1:])

    def _uninstall(self) -> None:
        self._socket.hooks = None
        self._gradients.clear()

    def _state(self) -> dict[str, Any]:
        return self._gradients.state(self._residual_sizes(), self._nodes.fingerprint)

    def _load(self, state: Mapping[str, Any]) -> None:
        self._gradients.load(state, self._residual_sizes(), self._nodes.fingerprint)

    def _residual_sizes(self) -> dict[str, int]:
        members = _trainable(self._quantized.values()) if self._gradients.residual_itemsize else ()
        packings = {each.name: self._lay_out([each]).packing for each in members}
        return {name: each.elements(0) for name, each in packings.items() if each.loses(0)}


def _unwrap(model: nn.Module) -> DistributedDataParallel:
    registration.check_model(model, _OPERATION)
    found = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if len(found) > 1:
        raise ValueError(
            f"this {type(model).__name__} holds {len(found)} DistributedDataParallel modules; "
            "register each by itself"
        )
    if not found:
        raise ValueError(
            f"register_ddp needs a DistributedDataParallel, but got a {type(model).__name__}; "
            "wrap it first, or call register_fsdp on a model under fully_shard"
        )
    return found[0]


def _parameters(ddp: DistributedDataParallel) -> tuple[list[Named], set[Named]]:
    """The parameters that DDP looks after, and those whose gradients the kernels cannot take."""
    ignored = {p for name, p in ddp.module.named_parameters() if name in ddp.parameters_to_ignore}
    owners: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module in ddp.module.modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter not in ignored:
                owners.setdefault(parameter, []).append((module, attribute))
    names = Names(ddp.module)
    parameters = [names.of(parameter, held) for parameter, held in owners.items()]
    return parameters, {
        each
        for each in parameters
        if each.parameter.dtype not in DTYPES
        or (each.is_embedding and any(getattr(m, "sparse", 0) for m, _ in owners[each.parameter]))
    }


def _trainable(parameters: Iterable[Named]) -> list[Named]:
    return [each for each in parameters if each.parameter.requires_grad]


def _check_bucket(bucket: dist.GradBucket, members: Sequence[Named]) -> None:
    flat, expected = bucket.buffer(), sum(each.parameter.numel() for each in members)
    if (flat.numel(), flat.dtype) != (expected, members[0].parameter.dtype):
        raise RuntimeError(
            f"DDP in torch {torch.__version__} does not work as fp8comm expects: a bucket has "
            f"{flat.numel()} elements of {flat.dtype} for parameters that have {expected} of "
            f"{members[0].parameter.dtype}. Upgrade fp8comm, or use a torch from 2.11 to 2.14"
        )
