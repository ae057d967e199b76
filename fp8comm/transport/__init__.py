"""Moves spans of a uint8 buffer between ranks. It knows nothing of formats or tensors."""

from fp8comm.transport.base import Members, Pattern, Span, Tag, Transfer, Transport
from fp8comm.transport.collective import CollectiveTransport
from fp8comm.transport.gloo import GlooTransport
from fp8comm.transport.host_window import HostWindow
from fp8comm.transport.journal import Journal
from fp8comm.transport.peer import Copying, PeerTransport
from fp8comm.transport.stamps import (
    MARK,
    ROOM_BYTES,
    STAMP_BYTES,
    UNNAMED,
    Purpose,
    diverged,
    stamp_of,
)
from fp8comm.transport.stamps import require as require_stamps
from fp8comm.transport.stamps import write as write_stamps
from fp8comm.transport.subgroups import Subgroups
from fp8comm.transport.symmetric_window import SymmetricWindow
from fp8comm.transport.window import ClosedWindow, Window
