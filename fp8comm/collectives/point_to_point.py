"""`send`, `recv` and `send_recv`: a descriptor goes first, so a receiver needs to know nothing."""

from typing import Any, overload

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from fp8comm import _streams, _torch_private, _version, exchange, runtime
from fp8comm.collectives.arguments import Arguments, Value, one_tensor, warn_if_no_smaller
from fp8comm.collectives.options import Async, Blocking, Fmt, Rank, Receiving, Sending, Storage
from fp8comm.exchange import profiled, whole_tensors
from fp8comm.runtime import Call, Handle, Job, MismatchError, Queue, frames
from fp8comm.storage import Recipe, StochasticRounding
from fp8comm.transport import Pattern, Span, Tag, Transfer


@overload
def send(
    x: Value, dst: int, fmt: Fmt = ..., *, async_op: Blocking = ..., **kw: Unpack[Sending]
) -> None: ...
@overload
def send(
    x: Value, dst: int, fmt: Fmt = ..., *, async_op: Async, **kw: Unpack[Sending]
) -> Handle[None]: ...
@overload
def send(
    x: Value, dst: int, fmt: Fmt = ..., *, async_op: bool, **kw: Unpack[Sending]
) -> Handle[None] | None: ...
def send(
    x: Value,
    dst: int,
    fmt: Fmt = None,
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
    peers = _Peers(group, "send", {"dst": dst})
    peers.describe(x, fmt, rounding)
    with peers.comm.health:
        announced = peers.queue().start(peers.swap)
        peers.raise_if_refused()
        result = peers.payload()[0].submit("send", None, async_op)
        if not async_op:
            announced.wait()
    peers.warn()
    return result


@overload
def recv(src: int, *, async_op: Blocking = ..., **kw: Unpack[Receiving]) -> Storage: ...
@overload
def recv(src: int, *, async_op: Async, **kw: Unpack[Receiving]) -> Handle[Storage]: ...
@overload
def recv(src: int, *, async_op: bool, **kw: Unpack[Receiving]) -> Storage | Handle[Storage]: ...
def recv(
    src: int,
    *,
    device: torch.device | str | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Storage | Handle[Storage]:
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
    peers = _Peers(group, "send", {"src": src})
    comm, target = peers.comm, None if device is None else torch.device(device)
    if target is not None and target.type == "cuda" and target.index is None:
        target = comm.device_of_type("cuda")  # A worker thread has a current device of its own.

    def receive() -> Storage:
        if prepared is None:
            peers.swap()
            peers.raise_if_refused()
        job, received = prepared or peers.payload(target)
        job()
        return received if target is None else received.to(target)

    with comm.health, profiled("recv"):
        queue, prepared, written = peers.queue(), None, []
        if "nccl" in comm.backends.values() or _streams.has_streams(comm.control_device):
            # NCCL's part must be enqueued by the calling thread, in call order.
            queue.run_for_host(peers.swap)
            peers.raise_if_refused()
            prepared = peers.payload(target)
            queue, written = prepared[0].queue, [prepared[1].data]
        if not async_op:
            return queue.run(receive)
        handle = queue.start(receive, written)
    handle._written = handle._results = written
    return handle


@overload
def send_recv(
    x: Value | None,
    dst: Rank,
    src: Rank,
    fmt: Fmt = ...,
    *,
    async_op: Blocking = ...,
    **kw: Unpack[Sending],
) -> Storage | None: ...
@overload
def send_recv(
    x: Value | None, dst: Rank, src: Rank, fmt: Fmt = ..., *, async_op: Async, **kw: Unpack[Sending]
) -> Handle[Storage | None]: ...
@overload
def send_recv(
    x: Value | None, dst: Rank, src: Rank, fmt: Fmt = ..., *, async_op: bool, **kw: Unpack[Sending]
) -> Storage | Handle[Storage | None] | None: ...
def send_recv(
    x: Value | None,
    dst: int | None,
    src: int | None,
    fmt: Fmt = None,
    *,
    rounding: StochasticRounding | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Storage | Handle[Storage | None] | None:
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
    ends = {end: rank for end, rank in (("dst", dst), ("src", src)) if rank is not None}
    peers = _Peers(group, "send_recv", ends)
    if dst is not None:
        peers.describe(x, fmt, rounding)
    with peers.comm.health:
        peers.queue().run_for_host(peers.swap)
        # A refusal stops its own message only, since the ring's other ranks know nothing of it.
        job, received = peers.payload()
        result = job.submit("send_recv", received, async_op and not peers.refusals())
    peers.raise_if_refused()
    peers.warn()
    return result


class _Peers:
    """One call's descriptors and payload: to the rank `dst`, and from the rank `src`."""

    def __init__(self, group: dist.ProcessGroup | None, name: str, ends: dict[str, int]) -> None:
        self.comm, self._name = runtime.communicator(group), name
        ranks = {end: self.comm.group_rank(rank, end) for end, rank in ends.items()}
        self._dst: Any = ranks.get("dst")
        self._src: Any = ranks.get("src")
        own = [end for end, rank in ranks.items() if rank == self.comm.rank]
        if len(own) == 1:  # A rank may be both its own dst and src, as a ring of one.
            raise ValueError(f"{own[0]} is {ends[own[0]]}, this rank itself")
        if not ends:
            raise ValueError("dst and src are both None")
        self._way = (
            (Pattern.ONE_WAY, Tag.SEND) if name == "send" else (Pattern.PAIRS, Tag.SEND_RECV)
        )
        self._mine = self._theirs = Call("")
        self._args: Arguments | None = None
        self._recipe, self._error = runtime.PLAIN, list[Exception]()

    def describe(self, x: object, fmt: Fmt, rounding: StochasticRounding | None) -> None:
        """Describe `x`. After a bad argument, the waiting receiver gets the cause instead."""
        try:
            args = one_tensor(self.comm, x, fmt, self._name)
            if not self.comm.has_pairs(args.device):
                raise ValueError("gloo cannot send CUDA tensors point to point; use NCCL")
            self._recipe, self._args = args.checked(Recipe(None, rounding)), args
            self._mine = Call(self._name, (), args.descriptors, device=args.device.type)
        except Exception as error:
            self._mine, self._error = frames.refusal(self._name, error), [error]

    def queue(self, device: torch.device | None = None) -> Queue:
        name = (self._dst, self._src) if self._name == "send" else self._name
        return self.comm.queue(device or self.comm.control_device, name)

    def swap(self) -> None:
        """Send our descriptor, and receive theirs. It runs as a job."""
        if self._dst == self.comm.rank:
            self._theirs = self._mine
            return
        mine, first = b"" if self._dst is None else frames.encode(self._mine), frames.FRAME_BYTES
        theirs = self._move(mine[:first], 0 if self._src is None else first)
        theirs += self._move(mine[first:], frames.length(theirs) - first if theirs else 0)
        if theirs and frames.version(theirs) != _version.__version__:
            there, here = (self.comm.global_ranks[rank] for rank in (self._src, self.comm.rank))
            raise MismatchError(
                f"fp8comm needs the same version on all ranks, but rank {there} has "
                f"{frames.version(theirs)} and rank {here} has {_version.__version__}"
            )
        if theirs:
            self._theirs = frames.decode(theirs)

    def payload(self, wanted: torch.device | None = None) -> tuple[Job, Any]:
        """The job that moves the tensors, and the storage that it fills, if any."""
        args, kind, arriving = self._args, self._theirs.device, self._theirs.tensors
        device = wanted if wanted and wanted.type == kind else self.comm.device_of_type(kind)
        if args and kind not in (None, args.device.type):
            raise RuntimeError(f"a {kind} tensor is arriving, but x is on {args.device}")
        queue = self.queue(args.device if args else device)
        network = self.comm.network(queue, self.comm.assumed_topology())
        outgoing = {self._dst: whole_tensors(args.descriptors)} if args else {}
        incoming = {self._src: whole_tensors(arriving)} if arriving else {}
        inputs, stored = (args.inputs(), args.stored) if args else ([], ())
        moves = exchange.send_recv(network, *self._way, outgoing, incoming, stored)
        buffer: Any = queue.transport.allocate(moves.nbytes) if arriving or not args else None
        job = Job(queue, moves, inputs, (), buffer, self._recipe)
        return job, arriving[0].view(buffer, 0) if arriving else None

    def refusals(self) -> list[str]:
        ranks = self.comm.global_ranks
        return [
            f"{self._name} got a bad argument on rank {ranks[rank]}: {call.refusal}"
            for rank, call in ((self.comm.rank, self._mine), (self._src, self._theirs))
            if call.refusal
        ]

    def raise_if_refused(self) -> None:
        if refusals := self.refusals():
            raise MismatchError(refusals[0]) from next(iter(self._error), None)

    def warn(self) -> None:
        warn_if_no_smaller(self.comm, self._mine.tensors)

    def _move(self, data: bytes, nbytes: int) -> bytes:
        if not (data or nbytes):
            return b""
        sends = [Span(self._dst, nbytes, len(data))] if data else []
        receives = [Span(self._src, 0, nbytes)] if nbytes else []
        transfer = Transfer(self._way[0], [sends], [receives], self._way[1])
        with _torch_private.real_tensors():
            buffer = frames.move(self.queue().transport, transfer, bytes(nbytes) + data)
            return _streams.download(buffer[:nbytes]) if nbytes else b""
