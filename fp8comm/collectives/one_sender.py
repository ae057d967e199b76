"""`broadcast`, `send` and `recv`: receivers learn shape, format and dtype from the message."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _streams, _version, kernels, storage
from fp8comm.collectives import agreement, counting, deliver, transport
from fp8comm.collectives.agreement import FRAME_BYTES, Call, MismatchError, Refusing
from fp8comm.collectives.arguments import Arguments, Destinations, Input
from fp8comm.collectives.communicator import Communicator, communicator
from fp8comm.collectives.gather import whole_tensors
from fp8comm.collectives.lanes import Handle
from fp8comm.collectives.message import Message, Piece, Placed
from fp8comm.collectives.operation import (
    check_out_shapes,
    checked_recipe,
    pack_options,
    submit,
    warn_if_no_smaller,
)
from fp8comm.collectives.transport import Span
from fp8comm.formats import FormatLike, get_format
from fp8comm.kernels import NO_OPTIONS
from fp8comm.storage import QuantizedTensorStorage, Recipe, StochasticRounding


def broadcast(
    x: Input | None,
    src: int,
    fmt: FormatLike | None = None,
    *,
    rounding: StochasticRounding | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Give every rank the quantized `x` of global rank `src`, and return it as a storage.

    Receivers may pass None for `x` and `fmt`. Wherever `x` is a plain tensor, on `src` too, it is
    overwritten with the decoded values, so that all copies are equal.
    """
    comm = communicator(group)
    with Refusing(comm, "broadcast"):
        root = comm.group_rank(src, "src")
        args = _one(comm, x, fmt, "broadcast") if comm.rank == root else None
        recipe = checked_recipe(args, Recipe(None, rounding)) if args else Recipe()
        targets = _in_place_targets(comm, x, is_root=args is not None)
        call = Call(
            "broadcast",
            (("src", src),),
            args.descriptors if args else (),
            out_shapes=tuple(tuple(each.shape) for each in targets),
            device=(args or targets[0]).device.type if args or targets else None,
            format=None if fmt is None else str(get_format(fmt)),
        )
    agreed = agreement.exchange(comm, call)
    sender = agreed.calls[root]
    (descriptor,) = sender.tensors
    wanted = str(descriptor.format)
    agreed.require_equal("format", (each.format or wanted for each in agreed.calls))
    agreed.require_equal("device type", (each.device or sender.device for each in agreed.calls))
    check_out_shapes(agreed, lambda _: [descriptor.shape])

    device = (args or targets[0]).device if args or targets else comm.device_of_type(sender.device)
    seat = comm.seat(agreed.topology, device)
    delivery = deliver.broadcast(seat, whole_tensors(sender.tensors), root)
    unpacker = (
        delivery.unpacker([Placed(Message([Piece(descriptor, 0, targets[0].dtype)]))])
        if targets
        else None
    )
    sources, destinations = args.sources() if args else [], Destinations(targets)
    buffer = kernels.empty([delivery.nbytes], torch.uint8, device)

    def job() -> QuantizedTensorStorage:
        with pack_options(recipe, sources, [descriptor.format]) as options:
            outputs, link = dict(enumerate(destinations.tensors)), comm.transport(device)
            delivery.run(link, buffer, sources, options, unpacker, outputs, overwrites_input=True)
        destinations.commit()
        return descriptor.view(buffer, 0)

    counting.record(delivery.traffic)
    touched = (sources, buffer, targets, destinations.tensors)
    result = submit(comm.lane(device), "broadcast", job, touched, async_op)
    warn_if_no_smaller(comm, sender.tensors)
    return result


def send(
    x: Input,
    dst: int,
    fmt: FormatLike | None = None,
    *,
    rounding: StochasticRounding | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Quantize `x` and send it to global rank `dst`, which calls `recv`.

    On NCCL, even with `async_op`, two ranks must not both send before either receives.
    """
    comm = communicator(group)
    peer = _peer(comm, dst, "dst")
    try:
        args = _one(comm, x, fmt, "send")
        recipe = checked_recipe(args, Recipe(None, rounding))
        comm.check_point_to_point(args.device)
    except Exception as error:
        # The receiver is waiting: it gets the cause in place of the tensor.
        call = agreement.refusal("send", error)
        _send_call(comm, call, peer)
        raise _refused(call, comm.global_ranks[comm.rank]) from error

    device, sources = args.device, args.sources()
    announced = _send_call(comm, Call("send", (), args.descriptors, device=device.type), peer)
    seat = comm.seat(comm.assumed_topology(), device)
    delivery = deliver.send(seat, whole_tensors(args.descriptors), peer)
    lane = comm.lane(device, ("send", peer))

    def job() -> None:
        with pack_options(recipe, sources, [args.descriptors[0].format]) as options:
            buffer = lane.scratch(delivery.nbytes, device)
            delivery.run(comm.transport(device), buffer, sources, options)

    counting.record(delivery.traffic)
    result = submit(lane, "send", job, sources, async_op)
    if not async_op:
        announced.wait()
    warn_if_no_smaller(comm, args.descriptors)
    return result


def recv(
    src: int,
    *,
    device: torch.device | str | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Receive the storage that global rank `src` sends; by default on the sender's kind of device.

    In a group with NCCL the host waits for the descriptor, even with `async_op`.
    """
    comm = communicator(group)
    peer = _peer(comm, src, "src")
    target = None if device is None else torch.device(device)
    if target is not None and target.type == "cuda" and target.index is None:
        target = comm.device_of_type("cuda")  # A worker thread has a current device of its own.
    control_lane = comm.lane(comm.control_device, ("recv", peer))

    def payload(call: Call, arrival: torch.device, buffer: torch.Tensor) -> QuantizedTensorStorage:
        seat = comm.seat(comm.assumed_topology(), arrival)
        delivery = deliver.receive(seat, whole_tensors(call.tensors), peer)
        delivery.run(comm.transport(arrival), buffer, [], [NO_OPTIONS])
        received = call.tensors[0].view(buffer, 0)
        return received if target is None else received.to(target)

    def announcement() -> tuple[Call, torch.device, torch.Tensor]:
        call = _receive_call(comm, peer)
        kind = call.device
        arrival = target if target and target.type == kind else comm.device_of_type(kind)
        nbytes = call.tensors[0].sections.nbytes
        return call, arrival, kernels.empty([nbytes], torch.uint8, arrival)

    if "nccl" not in comm.backends.values() and not _streams.has_streams(comm.control_device):
        return submit(control_lane, "recv", lambda: payload(*announcement()), (), async_op)
    # NCCL's part must be enqueued by the calling thread, in call order.
    call, arrival, buffer = control_lane.run(announcement)
    lane = comm.lane(arrival, ("recv", peer))
    return submit(lane, "recv", lambda: payload(call, arrival, buffer), [buffer], async_op)


def _send_call(comm: Communicator, call: Call, peer: int) -> Handle[None]:
    device = comm.control_device
    frame = agreement.frame(call, b"")
    parts = [Span(peer, 0, FRAME_BYTES), Span(peer, FRAME_BYTES, len(frame) - FRAME_BYTES)]
    hop = transport.point_hop([[part for part in parts if part.nbytes]], [])
    link, data = comm.transport(device), agreement.as_tensor(frame, device)
    return comm.lane(device, ("send", peer)).start(lambda: link.run(data, hop), [data])


def _receive_call(comm: Communicator, peer: int) -> Call:
    def receive(nbytes: int) -> bytes:
        data = torch.empty(nbytes, dtype=torch.uint8, device=comm.control_device)
        if nbytes:
            hop = transport.point_hop([], [[Span(peer, 0, nbytes)]])
            comm.transport(data.device).run(data, hop)
        return _streams.download(data)

    frame = receive(FRAME_BYTES)
    frame += receive(agreement.frame_length(frame) - FRAME_BYTES)
    sender, version = comm.global_ranks[peer], agreement.frame_version(frame)
    if version != _version.__version__:
        raise MismatchError(
            f"fp8comm needs the same version on all ranks, but rank {sender} has {version} and "
            f"rank {comm.global_ranks[comm.rank]} has {_version.__version__}"
        )
    call = agreement.parse(frame)
    if call.refusal:
        raise _refused(call, sender)
    return call


def _refused(call: Call, rank: int) -> MismatchError:
    return MismatchError(f"send got a bad argument on rank {rank}: {call.refusal}")


def _one(comm: Communicator, x: object, fmt: FormatLike | None, operation: str) -> Arguments:
    if isinstance(x, list | tuple):
        raise TypeError(f"{operation} takes one tensor, but got a {type(x).__name__}")
    return Arguments(comm, x, fmt)


def _in_place_targets(comm: Communicator, x: object, is_root: bool) -> Sequence[torch.Tensor]:
    if x is None or (is_root and storage.as_storage(x) is not None):
        return []
    storage.check_input(x, "x")
    assert isinstance(x, torch.Tensor)
    comm.check_device(x.device)
    storage.check_out(x.detach(), x.shape, x.device)
    return [x.detach()]


def _peer(comm: Communicator, global_rank: int, name: str) -> int:
    peer = comm.group_rank(global_rank, name)
    if peer == comm.rank:
        raise ValueError(f"{name} is {global_rank}, this rank itself")
    return peer
