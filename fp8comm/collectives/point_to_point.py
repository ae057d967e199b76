"""`send`, `recv` and `send_recv`: a descriptor goes first, so a receiver needs to know nothing."""

from typing import Any, overload

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from fp8comm import _streams, exchange, runtime
from fp8comm.collectives.arguments import Arguments, Value, one_tensor, warn_if_no_smaller
from fp8comm.collectives.options import Async, Blocking, Fmt, Rank, Receiving, Sending, Storage
from fp8comm.exchange import whole_tensors
from fp8comm.runtime import Call, Handle, Job, MismatchError, Pair, profiled
from fp8comm.storage import Recipe, StochasticRounding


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
    pair = _pair(group, {"dst": dst})
    outgoing = _Outgoing(pair.comm, "send", x, fmt, rounding)
    with pair.comm.health:
        announced = runtime.send_frame(pair.comm, pair.dst, outgoing.call)
        outgoing.raise_if_refused()
        result = _payload(pair, outgoing, Call(""))[0].submit("send", None, async_op)
        if not async_op:
            announced.wait()
    warn_if_no_smaller(pair.comm, outgoing.call.tensors)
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
    pair = _pair(group, {"src": src})
    comm, target = pair.comm, None if device is None else torch.device(device)
    if target is not None and target.type == "cuda" and target.index is None:
        target = comm.device_of_type("cuda")  # A worker thread has a current device of its own.

    def receive() -> Storage:
        job, received = prepared or _payload(pair, None, pair.receive(), target)
        job()
        return received if target is None else received.to(target)

    with comm.health, profiled("recv"):
        queue, prepared, written = pair.queue(), None, []
        if "nccl" in comm.backends.values() or _streams.has_streams(comm.control_device):
            # NCCL's part must be enqueued by the calling thread, in call order.
            prepared = _payload(pair, None, runtime.recv_frame(comm, pair.src), target)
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
    pair = _pair(group, ends, is_two_way=True)
    outgoing = None if dst is None else _Outgoing(pair.comm, "send_recv", x, fmt, rounding)
    with pair.comm.health:
        theirs = pair.queue().run_for_host(lambda: pair.swap(outgoing.call if outgoing else None))
        # A refusal stops its own message only, since the ring's other ranks know nothing of it.
        is_refused = theirs.refusal or (outgoing and outgoing.call.refusal)
        job, received = _payload(pair, outgoing, theirs)
        result = job.submit("send_recv", received, async_op and not is_refused)
    if outgoing:
        outgoing.raise_if_refused()
    if src is not None:
        runtime.raise_refusals([theirs], [src])
    warn_if_no_smaller(pair.comm, outgoing.call.tensors if outgoing else ())
    return result


def _pair(group: dist.ProcessGroup | None, ends: dict[str, int], is_two_way: bool = False) -> Pair:
    """`ends` has the global ranks that the user gave as "dst" and "src"."""
    comm = runtime.communicator(group)
    ranks = {end: comm.group_rank(rank, end) for end, rank in ends.items()}
    own = [end for end, rank in ranks.items() if rank == comm.rank]
    if len(own) == 1:  # A rank may be both its own dst and src, as a ring of one.
        raise ValueError(f"{own[0]} is {ends[own[0]]}, this rank itself")
    if not ends:
        raise ValueError("dst and src are both None")
    return Pair(comm, ranks.get("dst"), ranks.get("src"), is_two_way)


class _Outgoing:
    """A sender's checked arguments. If one is bad, `call` is a refusal for the waiting receiver."""

    def __init__(
        self, comm: runtime.Communicator, operation: str, x: object, fmt: Fmt, rounding: Any
    ) -> None:
        self.args: Arguments | None = None
        self._error: Exception | None = None
        self._global_rank = comm.global_ranks[comm.rank]
        try:
            args = one_tensor(comm, x, fmt, Recipe(None, rounding), operation)
            if not comm.has_pairs(args.device):
                raise ValueError("gloo cannot send CUDA tensors point to point; use NCCL")
            self.args = args
            self.call = Call(operation, (), args.descriptors, device=args.device.type)
        except Exception as error:
            self.call, self._error = runtime.refusal(operation, error), error

    def raise_if_refused(self) -> None:
        try:
            runtime.raise_refusals([self.call], [self._global_rank])
        except MismatchError as mismatch:
            raise mismatch from self._error


def _payload(
    pair: Pair, outgoing: _Outgoing | None, theirs: Call, wanted: torch.device | None = None
) -> tuple[Job, Any]:
    """The job that moves the tensors both ways, and the storage that it fills, if any."""
    comm, args = pair.comm, outgoing.args if outgoing else None
    kind, arriving = theirs.device, theirs.tensors
    device = wanted if wanted and wanted.type == kind else comm.device_of_type(kind)
    if args and kind not in (None, args.device.type):
        raise RuntimeError(f"a {kind} tensor is arriving, but x is on {args.device}")
    queue = pair.queue(args.device if args else device)
    network = comm.network(queue, comm.assumed_topology())
    sends = {pair.dst: whole_tensors(args.descriptors)} if args else {}
    receives = {pair.src: whole_tensors(arriving)} if arriving else {}
    inputs, stored = (args.inputs(), args.stored) if args else ([], ())
    moves = exchange.send_recv(network, pair.pattern, pair.tag, sends, receives, stored)
    lease = runtime.lease(queue, moves, private=bool(arriving) or not args)
    job = Job(queue, moves, inputs, lease=lease, recipe=args.recipe if args else runtime.PLAIN)
    buffer: Any = lease.buffer
    return job, arriving[0].view(buffer, 0) if arriving else None
