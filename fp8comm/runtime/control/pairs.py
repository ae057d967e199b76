"""Frames between two ranks. They keep their order with the payload of `send` and `recv`."""

from typing import TYPE_CHECKING, Any

import torch

from fp8comm import _streams, _torch_private, _version
from fp8comm.runtime.control import frames
from fp8comm.runtime.control.frames import FRAME_BYTES, Call
from fp8comm.runtime.control.verdict import raise_refusals, require_one_version
from fp8comm.transport import Pattern, Span, Tag, Transfer

if TYPE_CHECKING:  # A communicator's peer memory imports this package.
    from fp8comm.runtime.communicator import Communicator
    from fp8comm.runtime.handle import Handle
    from fp8comm.runtime.queues import Queue


def send_frame(comm: "Communicator", dst: int, call: Call) -> "Handle[Any]":
    """Start sending a call, or a `refusal`, to the rank `dst` of the group."""
    pair = Pair(comm, dst, None)
    with comm.health:
        return pair.queue().start(lambda: pair.swap(call))


def recv_frame(comm: "Communicator", src: int) -> Call:
    """Wait for the next call from the group's rank `src`. A refusal raises `MismatchError`."""
    pair = Pair(comm, None, src)
    with comm.health:
        return pair.queue().run_for_host(pair.receive)


class Pair:
    """The connections to the group's rank `dst` and from its rank `src`; either may be None.

    `send_recv` is two-way: it has a tag and a queue of its own, even with one end missing.
    """

    def __init__(self, comm: "Communicator", dst: Any, src: Any, is_two_way: bool = False) -> None:
        self.comm, self.dst, self.src = comm, dst, src
        self.pattern = Pattern.PAIRS if is_two_way else Pattern.ONE_WAY
        self.tag = Tag.SEND_RECV if is_two_way else Tag.SEND
        self._queue_name = "send_recv" if is_two_way else (dst, src)

    def queue(self, device: torch.device | None = None) -> "Queue":
        """The queue for payload on `device`; by default the one for frames."""
        return self.comm.queue(device or self.comm.control_device, self._queue_name)

    def swap(self, call: Call | None) -> Call:
        """Send `call`, and return the call of `src`, or an empty one. Run it on `queue()`."""
        if call and self.dst == self.comm.rank:
            return call
        mine = frames.encode(call) if call else b""
        theirs = self._move(mine[:FRAME_BYTES], 0 if self.src is None else FRAME_BYTES)
        rest = frames.length(theirs) - FRAME_BYTES if theirs else 0
        theirs += self._move(mine[FRAME_BYTES:], rest)
        if not theirs:
            return Call("")
        ends = [self.comm.global_ranks[rank] for rank in (self.src, self.comm.rank)]
        require_one_version(ends, [frames.version(theirs), _version.__version__])
        return frames.decode(theirs)

    def receive(self) -> Call:
        """The call of `src`; a refusal raises `MismatchError`. Run it on `queue()`."""
        call = self.swap(None)
        raise_refusals([call], [self.comm.global_ranks[self.src]])
        return call

    def _move(self, data: bytes, incoming_bytes: int) -> bytes:
        if not (data or incoming_bytes):
            return b""
        sends = [Span(self.dst, incoming_bytes, len(data))] if data else []
        receives = [Span(self.src, 0, incoming_bytes)] if incoming_bytes else []
        transfer = Transfer(self.pattern, [sends], [receives], self.tag)
        with _torch_private.real_tensors():
            buffer = frames.move(self.queue().transport, transfer, bytes(incoming_bytes) + data)
            return _streams.download(buffer[:incoming_bytes]) if incoming_bytes else b""
