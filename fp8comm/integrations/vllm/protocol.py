"""What the trainer tells the workers through vLLM's calls, and what they answer in its store.

Each `send_weights` is a *call*. In `init_weight_transfer_engine` the workers count themselves, so
the trainer notices one that is new or has restarted. In `update_weights` they receive the step into
their mirrors. Only `finish_weight_update` touches their models.
"""

import base64
import dataclasses
import zlib
from collections.abc import Sequence

from vllm.distributed.weight_transfer import base

from fp8comm import weight_sync
from fp8comm.weight_sync import Listed

WORKERS, CONNECTED, ERROR = "workers", "connected", "error"
"""A call's keys: how many workers there are, how many are in its meeting, and why one failed."""


@dataclasses.dataclass
class Greeting(base.WeightTransferInitInfo):
    tensors: str
    """From `pack`."""
    whole_mirror: bool
    timeout: float
    folder: str | None = None
    address: str | None = None
    call: str = ""
    meeting: str | None = None
    """The call in which the trainer's present meeting began."""


@dataclasses.dataclass
class Update(base.WeightTransferUpdateInfo):
    """Without a `run`, it makes the workers raise, which ends an update that was left open."""

    run: str | None = None
    """In hexadecimal, since JSON's numbers may be rounded."""
    step: int = 0
    """The one to read from a folder."""
    senders: int = 0
    workers: int = 0
    reconnects: bool = False


def pack(tensors: Sequence[Listed]) -> str:
    return base64.b64encode(zlib.compress(weight_sync.to_text(tensors).encode())).decode()


def unpack(packed: str) -> list[Listed]:
    return weight_sync.from_text(zlib.decompress(base64.b64decode(packed)).decode())
