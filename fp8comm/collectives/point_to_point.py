"""`send`, `recv` and `send_recv`: a descriptor goes first, so a receiver needs to know nothing."""

from typing import Any, NamedTuple, overload

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from fp8comm import _streams, _torch_private, _version, exchange
from fp8comm.collectives.arguments import Arguments, Value, one_tensor, warn_if_no_smaller
from fp8comm.collectives.options import Async, Blocking, RecvOptions, SendOptions
from fp8comm.exchange import Run, profiled, whole_tensors
from fp8comm.formats import FormatLike
from fp8comm.runtime import (
    PLAIN,
    Call,
    Communicator,
    Handle,
    Job,
    MismatchError,
    Queue,
    communicator,
    frames,
)
from fp8comm.storage import QuantizedTensorStorage, Recipe, StochasticRounding
from fp8comm.transport import Pattern, Span, Tag, Transfer


@overload
def send(
    x: Value,
    dst: int,
    fmt: FormatLike | None = ...,
    *,
    async_op: Blocking = ...,
    **options: Unpack[SendOptions],
) -> None: ...
@overload
def send(
    x: Value,
    dst: int,
    fmt: FormatLike | None = ...,
    *,
    async_op: Async,
    **options: Unpack[SendOptions],
) -> Handle[None]: ...
@overload
def send(
    x: Value,
    dst: int,
    fmt: FormatLike | None = ...,
    *,
    async_op: bool,
    **options: Unpack[SendOptions],
) -> Handle[None] | None: ...
def send(
    x: Value,
    dst: int,
    fmt: FormatLike | None = None,
    *,
    rounding: StochasticRounding | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Handle[None] | None:
    """Quantize `x` and send it to a rank that calls `recv`.

    On NCCL, even with `async_op`, a cycle of ranks that all send first hangs: use `send_recv`.

    Args:
        x: A float32, float16 or bfloat16 tensor, or a storage, which travels as it is.
        dst: The receiver's global rank.
        fmt: The format on the wire, such as "mxfp8".
        rounding, group, async_op: As for `all_gather`.

    Raises:
        MismatchError: On both ranks, if `x`, `fmt` or `rounding` is bad.
    """
    comm = communicator(group)
    peers = _Peers(comm, "send", dst=_other(comm, dst, "dst"))
    mine = _Outgoing.of(peers, x, fmt, rounding)
    with comm.health:
        announced = peers.queue(comm.control_device).start(lambda: peers.swap(mine.call))
        mine.raise_if_refused(comm)
        assert mine.args is not None
        job, _ = peers.payload(mine.args.device, mine, None)
        result = job.submit("send", None, async_op)
        if not async_op:
            announced.wait()
    warn_if_no_smaller(comm, mine.call.tensors)
    return result


@overload
def recv(
    src: int, *, async_op: Blocking = ..., **options: Unpack[RecvOptions]
) -> QuantizedTensorStorage: ...
@overload
def recv(
    src: int, *, async_op: Async, **options: Unpack[RecvOptions]
) -> Handle[QuantizedTensorStorage]: ...
@overload
def recv(
    src: int, *, async_op: bool, **options: Unpack[RecvOptions]
) -> QuantizedTensorStorage | Handle[QuantizedTensorStorage]: ...
def recv(
    src: int,
    *,
    device: torch.device | str | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> QuantizedTensorStorage | Handle[QuantizedTensorStorage]:
    """Receive what a rank passes to `send`.

    In a group with NCCL the host waits for the descriptor, even with `async_op`.

    Args:
        src: The sender's global rank.
        device: Where the result lies; by default on the sender's kind of device.
        group, async_op: As for `all_gather`.

    Returns:
        The sender's storage.

    Raises:
        MismatchError: If the sender had a bad argument.
    """
    comm = communicator(group)
    peers = _Peers(comm, "send", src=_other(comm, src, "src"))
    target = None if device is None else torch.device(device)
    if target is not None and target.type == "cuda" and target.index is None:
        target = comm.device_of_type("cuda")  # A worker thread has a current device of its own.

    def prepare(theirs: Call) -> tuple[Job, QuantizedTensorStorage]:
        _raise_if_refused(theirs, src)
        is_there = target is not None and target.type == theirs.device
        arrival = target if target and is_there else comm.device_of_type(theirs.device)
        return peers.payload(arrival, None, theirs)

    def receive(job: Job, received: QuantizedTensorStorage) -> QuantizedTensorStorage:
        job()
        return received if target is None else received.to(target)

    queue, parts = peers.queue(comm.control_device), []
    with comm.health, profiled("recv"):
        if "nccl" in comm.backends.values() or _streams.has_streams(comm.control_device):
            # NCCL's part must be enqueued by the calling thread, in call order.
            job, received = prepare(queue.run_for_host(lambda: peers.swap(None)))
            queue, parts, work = job.queue, [received.data], lambda: receive(job, received)
        else:
            work = lambda: receive(*prepare(peers.swap(None)))  # noqa: E731
        if not async_op:
            return queue.run(work)
        handle = queue.start(work, parts)
    handle._written = parts
    return handle


@overload
def send_recv(
    x: Value | None,
    dst: int | None,
    src: int | None,
    fmt: FormatLike | None = ...,
    *,
    async_op: Blocking = ...,
    **options: Unpack[SendOptions],
) -> QuantizedTensorStorage | None: ...
@overload
def send_recv(
    x: Value | None,
    dst: int | None,
    src: int | None,
    fmt: FormatLike | None = ...,
    *,
    async_op: Async,
    **options: Unpack[SendOptions],
) -> Handle[QuantizedTensorStorage | None]: ...
@overload
def send_recv(
    x: Value | None,
    dst: int | None,
    src: int | None,
    fmt: FormatLike | None = ...,
    *,
    async_op: bool,
    **options: Unpack[SendOptions],
) -> QuantizedTensorStorage | Handle[QuantizedTensorStorage | None] | None: ...
def send_recv(
    x: Value | None,
    dst: int | None,
    src: int | None,
    fmt: FormatLike | None = None,
    *,
    rounding: StochasticRounding | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> QuantizedTensorStorage | Handle[QuantizedTensorStorage | None] | None:
    """Send `x` to one rank while receiving from another, as one step of a ring or a chain.

    Both peers call `send_recv` too. The host waits for the descriptor, even with `async_op`.

    Args:
        x: A float32, float16 or bfloat16 tensor, or a storage. Ranks may differ in every respect
            but the type of device.
        dst: The receiver's global rank, or None to send nothing.
        src: The sender's global rank, or None to receive nothing.
        fmt: The format on the wire, such as "mxfp8".
        rounding, group, async_op: As for `all_gather`.

    Returns:
        The storage that `src` sent, or None without one.

    Raises:
        MismatchError: On a rank with a bad `x`, `fmt` or `rounding`, and on its `dst`.
    """
    comm = communicator(group)
    to = None if dst is None else comm.group_rank(dst, "dst")
    source = None if src is None else comm.group_rank(src, "src")
    if (to == comm.rank) != (source == comm.rank) or to is source is None:
        raise ValueError(f"dst {dst} and src {src} must name another rank, or both be this one")
    peers = _Peers(comm, "send_recv", to, source)
    mine = None if to is None else _Outgoing.of(peers, x, fmt, rounding)
    with comm.health:
        control = peers.queue(comm.control_device)
        theirs = control.run_for_host(lambda: peers.swap(mine and mine.call))
        # A refusal stops its own message only, since the ring's other ranks know nothing of it.
        sent = mine if mine and mine.args else None
        arriving = theirs if theirs and not theirs.refusal else None
        device = (
            sent.args.device
            if sent and sent.args
            else comm.device_of_type(theirs.device if theirs else None)
        )
        if arriving and arriving.device != device.type:
            raise RuntimeError(f"rank {src} sends a {arriving.device} tensor, but x is on {device}")
        job, received = peers.payload(device, sent, arriving)
        is_whole = sent is mine and arriving is theirs
        result = job.submit("send_recv", received, async_op and is_whole)
    if mine:
        mine.raise_if_refused(comm)
        warn_if_no_smaller(comm, mine.call.tensors)
    if theirs:
        _raise_if_refused(theirs, src)
    return result


class _Outgoing(NamedTuple):
    """What a rank sends. The receiver is waiting, so after a bad argument it gets the cause."""

    call: Call
    args: Arguments | None = None
    recipe: Recipe = PLAIN
    error: Exception | None = None

    @staticmethod
    def of(
        peers: "_Peers", x: object, fmt: FormatLike | None, rounding: StochasticRounding | None
    ) -> "_Outgoing":
        try:
            args = one_tensor(peers.comm, x, fmt, peers.name)
            if not peers.comm.has_pairs(args.device):
                raise ValueError("gloo cannot send CUDA tensors point to point; use NCCL")
            call = Call(peers.name, (), args.descriptors, device=args.device.type)
            return _Outgoing(call, args, args.checked(Recipe(None, rounding)))
        except Exception as error:
            return _Outgoing(frames.refusal(peers.name, error), error=error)

    def raise_if_refused(self, comm: Communicator) -> None:
        _raise_if_refused(self.call, comm.global_ranks[comm.rank], self.error)


class _Peers(NamedTuple):
    """The group ranks that one call sends to and receives from."""

    comm: Communicator
    name: str
    dst: int | None = None
    src: int | None = None

    @property
    def way(self) -> tuple[Pattern, Tag]:
        return (
            (Pattern.ONE_WAY, Tag.SEND) if self.name == "send" else (Pattern.PAIRS, Tag.SEND_RECV)
        )

    def queue(self, device: torch.device) -> Queue:
        return self.comm.queue(device, (self.dst, self.src) if self.name == "send" else self.name)

    def swap(self, mine: Call | None) -> Any:
        """Send a descriptor, and return the `Call` that arrives. It runs as a job."""
        if self.dst == self.comm.rank:
            return mine
        frame, first = frames.encode(mine) if mine else b"", frames.FRAME_BYTES
        theirs = self._move(frame[:first], 0 if self.src is None else first)
        theirs += self._move(frame[first:], frames.length(theirs) - first if theirs else 0)
        if self.src is None:
            return None
        if frames.version(theirs) != _version.__version__:
            there, here = (self.comm.global_ranks[rank] for rank in (self.src, self.comm.rank))
            raise MismatchError(
                f"fp8comm needs the same version on all ranks, but rank {there} has "
                f"{frames.version(theirs)} and rank {here} has {_version.__version__}"
            )
        return frames.decode(theirs)

    def payload(
        self, device: torch.device, mine: _Outgoing | None, theirs: Call | None
    ) -> tuple[Job, Any]:
        """The job that moves the tensors, and the storage that it fills, if any."""
        queue, args = self.queue(device), mine.args if mine else None
        outgoing = [(self.dst, whole_tensors(args.descriptors))] if args else []
        incoming = [(self.src, whole_tensors(theirs.tensors))] if theirs else []
        network = self.comm.network(queue, self.comm.assumed_topology())
        moves = exchange.send_recv(
            network, *self.way, outgoing, incoming, args.stored if args else ()
        )
        buffer = queue.transport.allocate(moves.nbytes) if theirs or not args else None
        inputs, recipe = args.inputs() if args else [], mine.recipe if mine else PLAIN
        received = theirs.tensors[0].view(buffer, 0) if theirs and buffer is not None else None
        return Job(queue, moves, inputs, (), buffer, recipe), received

    def _move(self, data: bytes, nbytes: int) -> bytes:
        if not (data or nbytes):
            return b""
        sends = [Span(self.dst, nbytes, len(data))] if data and self.dst is not None else []
        receives = [Span(self.src, 0, nbytes)] if nbytes and self.src is not None else []
        (pattern, tag), via = self.way, self.queue(self.comm.control_device).transport
        with _torch_private.real_tensors():
            buffer = _streams.upload(bytes(nbytes) + data, via.device)
            exchange.raw(Transfer(pattern, [sends], [receives], tag)).start(
                Run(None, via, (), buffer, ())
            )
            return _streams.download(buffer[:nbytes]) if nbytes else b""


def _raise_if_refused(call: Call, rank: int | None, cause: Exception | None = None) -> None:
    if call.refusal:
        message = f"{call.operation} got a bad argument on rank {rank}: {call.refusal}"
        raise MismatchError(message) from cause


def _other(comm: Communicator, global_rank: int, name: str) -> int:
    peer = comm.group_rank(global_rank, name)
    if peer == comm.rank:
        raise ValueError(f"{name} is {global_rank}, this rank itself")
    return peer
