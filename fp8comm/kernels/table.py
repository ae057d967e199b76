"""What a kernel launch works on. `csrc/codec/launch.h` mirrors these types."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from fp8comm.formats import Format, check_is_implemented

OWN = -1
"""As a peer's `packed_offset` in `reduce`: this term is read from the plain tensor."""


class Segment(NamedTuple):
    """A non-empty matrix that is quantized by itself. Offsets and strides are in bytes.

    In the plain tensor its rows lie in runs of `rows_per_run` adjacent rows, `run_stride` apart,
    which describes a slice of a contiguous tensor along any dimension. Everywhere else it is dense.
    """

    rows: int
    cols: int
    rows_per_run: int
    run_stride: int = 0
    tensor_offset: int = 0
    data_offset: int = 0
    scale_offset: int = 0
    amax_offset: int = 0
    sum_offset: int = 0

    def span(self, dtype: torch.dtype) -> int:
        """The bytes from its first element to the end of its last, in the plain tensor."""
        gaps = self.rows // self.rows_per_run - 1
        return gaps * self.run_stride + self.rows_per_run * self.cols * dtype.itemsize


class Peer(NamedTuple):
    """One rank's copy of all the segments: byte offsets that are added to each segment's own."""

    tensor_offset: int = 0
    packed_offset: int = 0


class Home(NamedTuple):
    """Where a segment's values lie if the plain tensor is a list of tensors.

    A peer's part starts at `offset + n * peer_stride` bytes, where `n` is its `tensor_offset`
    divided by the table's `peer_stride`. The table's own offsets still give elements their index.
    """

    tensor: int
    offset: int = 0
    peer_stride: int = 0


class Extents(NamedTuple):
    """How many bytes of each buffer a table reaches."""

    tensor: int
    own: int
    data: int
    scales: int
    amax: int

    @property
    def message(self) -> int:
        """The size of a single buffer that holds the data, the scales and the amax."""
        return max(self.data, self.scales, self.amax)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Segments × peers of one format: the work of one launch. It holds offsets, never pointers.

    `dtype` is how the plain tensor's bytes are read and written. For `exact`, `wire_dtype` is the
    payload's element type; both may be uint8, for a copy of raw bytes.
    """

    format: Format
    dtype: torch.dtype
    wire_dtype: torch.dtype
    segments: tuple[Segment, ...]
    peers: tuple[Peer, ...] = (Peer(),)
    homes: tuple[Home, ...] = ()
    """Empty, or a `Home` for each segment if the kernel gets a list of plain tensors."""
    peer_stride: int = 1
    max_sms: int = 0
    """The most SMs that a CUDA launch may use; 0 is all."""
    base_shift: int = 0
    """If not 0, each listed tensor has a *base* of the same layout, this many places after it.

    What is quantized is then `tensor - base`, and `unpack` writes `base + decoded` to both. Each
    result is rounded to `dtype`. `exact` sends the tensor itself, which then replaces the base.
    """
    flags_index: int = 0
    """If not 0, the place in the list of a byte for each tensor: 0 makes its differences zeros."""
    prepared: dict[Any, Any] = dataclasses.field(default_factory=dict, repr=False)
    """What backends derive from the table once, such as its copy on a device."""

    def __post_init__(self) -> None:
        check_is_implemented(self.format)
        if not (self.segments and self.peers):
            raise ValueError("a table needs a segment and a peer")
        for segment in self.segments:
            if min(segment[:3]) < 1 or min(segment) < 0 or segment.rows % segment.rows_per_run:
                raise ValueError(f"{segment} needs elements, whole runs and no negative offset")
        if any(plain < 0 or packed < OWN for plain, packed in self.peers):
            raise ValueError(f"peers {self.peers} have a negative offset")
        if sum(packed == OWN for _, packed in self.peers) > 1:
            raise ValueError(f"at most one peer is the receiver's OWN, but got {self.peers}")
        if not 0 <= self.max_sms < 2**31:
            raise ValueError(f"out of range: max_sms {self.max_sms}")
        if self.peer_stride < 1 or any(plain % self.peer_stride for plain, _ in self.peers):
            raise ValueError(f"peer_stride {self.peer_stride} does not divide {self.peers}")
        fits = len(self.homes) == len(self.segments)
        if self.homes and (not fits or min(map(min, self.homes)) < 0):
            raise ValueError("homes need one segment each, and no negative field")
        if self.base_shift or self.flags_index:
            self._check_bases()

    def _check_bases(self) -> None:
        if not self.homes or any(packed == OWN for _, packed in self.peers):
            raise ValueError("bases need homes, and no OWN peer")
        last, shift = max(home.tensor for home in self.homes), self.base_shift
        if shift <= last or (self.flags_index and self.flags_index <= last + shift):
            raise ValueError(
                f"bases follow the tensors, and flags the bases; but the last tensor is {last}, "
                f"base_shift {shift} and flags_index {self.flags_index}"
            )

    def locate(self, index: int, peer: Peer) -> tuple[int, int]:
        """Which plain tensor holds a peer's part of a segment, and from which byte on."""
        if not self.homes:
            return 0, self.segments[index].tensor_offset + peer.tensor_offset
        tensor, offset, stride = self.homes[index]
        return tensor, offset + peer.tensor_offset // self.peer_stride * stride

    @functools.cached_property
    def home_extents(self) -> dict[int, int]:
        """How many bytes of each listed tensor the table reaches; only the OWN peer's, if any."""
        last = max([peer for peer in self.peers if peer.packed_offset == OWN] or self.peers)
        extents: dict[int, int] = {}
        for index, segment in enumerate(self.segments):
            tensor, start = self.locate(index, last)
            extents[tensor] = max(extents.get(tensor, 0), start + segment.span(self.dtype))
        flags = {self.flags_index: max(extents) + 1} if self.flags_index else {}
        return extents | {at + self.base_shift: nbytes for at, nbytes in extents.items()} | flags

    @functools.cached_property
    def extents(self) -> Extents:
        fmt = self.format
        tensor = data = scales = amax = 0
        for segment in self.segments:
            data_bytes = segment.rows * fmt.row_bytes(segment.cols, self.wire_dtype)
            scale_rows, scale_cols = fmt.scale_shape((segment.rows, segment.cols))
            scale_bytes = scale_rows * scale_cols * fmt.scale_dtype.itemsize
            tensor = max(tensor, segment.tensor_offset + segment.span(self.dtype))
            data = max(data, segment.data_offset + data_bytes)
            scales = max(scales, segment.scale_offset + scale_bytes)
            amax = max(amax, segment.amax_offset + 4)
        own = [peer.tensor_offset for peer in self.peers if peer.packed_offset == OWN]
        packed = [peer.packed_offset for peer in self.peers if peer.packed_offset != OWN]
        return Extents(
            tensor=tensor + max(peer.tensor_offset for peer in self.peers),
            own=tensor + max(own) if own else 0,
            data=data + max(packed) if packed else 0,
            scales=scales + max(packed) if packed and not fmt.is_exact else 0,
            amax=amax + max(packed) if packed and fmt.needs_amax else 0,
        )

    def sum_extent(self, itemsize: int) -> int:
        """How many bytes of its output `reduce` reaches, for elements of `itemsize` bytes."""
        return max(part.sum_offset + part.rows * part.cols * itemsize for part in self.segments)


class Packed(NamedTuple):
    """The buffers that a table's packed offsets count from. In a message all three are one.

    Formats that need an amax keep it, as float32, in `amax`; only NVFP4 reads it back to decode.
    """

    data: torch.Tensor
    scales: torch.Tensor | None
    amax: torch.Tensor | None


Plain = torch.Tensor | list[torch.Tensor]
"""The unquantized tensor; a list of them if the table has `homes`."""

Messages = Packed | list[torch.Tensor]
"""A list has a message for each of the table's peers, from which its `packed_offset` counts."""


class PackOptions(NamedTuple):
    """What `pack` can do besides rounding to nearest. All live on the device: no host sync.

    An element's *index* is its byte offset in the plain tensor, divided by the size of the
    table's dtype.
    """

    scale: torch.Tensor | None = None
    """float32[1], `fp8` only: the decode factor to use, in place of one from the amax."""
    seen_amax: torch.Tensor | None = None
    """float32[1], with `scale` only: raised to the largest finite magnitude packed."""
    key: torch.Tensor | None = None
    """int64[1]: round stochastically, with random bits from this key and the element's index."""
    residual: torch.Tensor | None = None
    """float32 or bfloat16, by element index. `value + residual * gain` is what is packed, and
    what that loses (0 where either side is not finite) is the new residual."""
    gain: torch.Tensor | None = None
    """float32[1], with `residual`."""
    overflowed: torch.Tensor | None = None
    """int32[1], with `residual`: set to 1 if a value was not finite, else left alone."""


NO_OPTIONS = PackOptions()
