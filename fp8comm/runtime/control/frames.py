"""One rank's side of a call, and its frame: the bytes in which it travels before the payload."""

import functools
import json
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fp8comm import _streams, _version
from fp8comm.exchange import Network, WindowSpec, consecutive, equal_slots, node_window
from fp8comm.runtime.health import MismatchError
from fp8comm.transport import MARK, Purpose, Transfer, Transport, diverged
from fp8comm.wire import Descriptor

# The size and the header never change, so that any two releases can tell that they differ.
FRAME_BYTES = 512
_HEADER = struct.Struct("<32sQQ")  # Version, node, length of the JSON body that follows.

_MAX_CAUSE = 2000
_AGREEING = Purpose("the comparison of a call", 0)

Setting = str | int | float | None
Carrier = tuple[Transport, Transfer]


class Call(NamedTuple):
    """`operation` and `settings` must be equal on all ranks."""

    operation: str
    settings: tuple[tuple[str, Setting], ...] = ()
    tensors: tuple[Descriptor, ...] = ()
    stored: tuple[int, ...] = ()
    """Which of the tensors are storages."""
    out_shapes: tuple[tuple[int, ...], ...] = ()
    splits: tuple[int, ...] = ()
    residual_nodes: str | None = None
    """The fingerprint of the topology that this rank's error feedback was built for."""
    device: str | None = None
    format: str | None = None
    """The device type and format, for operations in which not every rank has a tensor."""
    refusal: tuple[str, str] | None = None
    """What happened, such as "failed", and the error."""
    note: Any = None
    """This rank's own, and never compared: anything that JSON holds. Lists arrive as tuples."""


def refusal(operation: str, error: Exception) -> Call:
    """What a rank sends in place of its call when `error` has stopped it."""
    is_argument = isinstance(error, ValueError | TypeError) and not isinstance(error, MismatchError)
    cause = f"{type(error).__name__}: {error}"[:_MAX_CAUSE]
    return Call(operation, refusal=("got a bad argument" if is_argument else "failed", cause))


def encode(call: Call, node: int = 0) -> bytes:
    """The call as bytes: `FRAME_BYTES` of them, or more if its body needs it."""
    body = json.dumps(call._replace(tensors=tuple(map(_to_json, call.tensors)))).encode()
    header = _HEADER.pack(_version.__version__.encode(), node, len(body))
    return (header + body).ljust(FRAME_BYTES)


def decode(frame: bytes) -> Call:
    call = Call(*_tuples(json.loads(frame[_HEADER.size :])))
    return call._replace(tensors=tuple(map(Descriptor.from_json, call.tensors)))


def move(transport: Transport, transfer: Transfer, data: bytes) -> torch.Tensor:
    """Make a transfer of one chunk, on a buffer that starts as `data`."""
    buffer = _streams.upload(data, transport.device)
    transport.send(posted := transport.post(transfer, buffer, _AGREEING), 0)
    transport.wait(posted, 0)
    return buffer


def all_gather(mine: bytes, size: int, route: Callable[[int], Carrier]) -> tuple[bytes, ...]:
    """Every rank's frame. `route(nbytes)` says how to gather that many bytes from each rank."""

    def gather(data: bytes) -> tuple[bytes, ...]:
        nbytes = len(data)
        # Every slot starts with our frame, so torch's fake backend, which moves nothing, agrees.
        whole = _streams.download(move(*route(nbytes), data * size))
        # Payload starts with MARK. A frame never does, so that any release can read its header.
        if MARK in (first_bytes := whole[::nbytes]):
            raise RuntimeError(diverged(_AGREEING, first_bytes.index(MARK)))
        return tuple(whole[start : start + nbytes] for start in range(0, len(whole), nbytes))

    starts = gather(mine[:FRAME_BYTES])
    longest = max(map(length, starts))
    return gather(mine.ljust(longest)) if longest > FRAME_BYTES else starts


def slots(rank: int, size: int, nbytes: int) -> tuple[Transfer, WindowSpec | None]:
    """The transfer that gathers `nbytes` from each rank, and what it needs of peer memory."""
    network = Network(rank, consecutive(size, size))
    return equal_slots(network, nbytes), node_window(network, nbytes * size)


def version(start: bytes) -> str:
    return _HEADER.unpack_from(start)[0].rstrip(b"\0").decode(errors="replace")


def node(start: bytes) -> int:
    return _HEADER.unpack_from(start)[1]


def length(start: bytes) -> int:
    return max(FRAME_BYTES, _HEADER.size + _HEADER.unpack_from(start)[2])


_to_json: Any = functools.lru_cache(maxsize=4096)(Descriptor.to_json)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
