"""Random launches, and their comparison between the native kernels and the reference.

Everything is drawn from a `random.Random`, and needs only torch and numpy.
"""

import dataclasses
import functools
import itertools
import math
import random
import re
from pathlib import Path

import numpy as np
import torch

from fp8comm import kernels
from fp8comm.formats import DTYPES, FORMAT_NAMES, WHOLE, Format, get_format
from fp8comm.kernels import OWN, Packed, PackOptions, Peer, Segment, Table
from tests.unit.kernels.backends import native_builds

GUARD = 256
"""Bytes before and after every buffer, which no kernel may change."""

# Around the widths of blocks, of vectors, and of what a kernel takes at a time.
_COLS = (1, 2, 3, 15, 16, 17, 31, 32, 33, 48, 64, 96, 100, 127, 128, 129, 192, 256, 384, 1000, 1024)
_LONG_COLS = (2048, 4096, 4097, 4112, 8192 + 128, 9001)
_ROWS = (1, 1, 2, 3, 7, 16, 17, 32, 127, 128, 130, 257)


def variants(name: str) -> list[Format]:
    """A format with every combination of the options that it takes."""
    choices = get_format(name).choices
    combinations = itertools.product(*choices.values())
    return [get_format(name, **dict(zip(choices, each, strict=True))) for each in combinations]


ALL_FORMATS = [fmt for name in FORMAT_NAMES for fmt in variants(name)]
_SIDES = list(itertools.product((1, 2, 4, 8, 16, 32, 64, 128), (16, 32, 64, 128)))
BLOCKS = {
    "fixed": [block for block in _SIDES if math.prod(block) <= 2048],
    "large": [block for block in _SIDES if math.prod(block) > 2048],
    "run": [(1, 64)],
    "row": [(1, WHOLE)],
    "tensor": [(WHOLE, WHOLE)],
}


@dataclasses.dataclass(frozen=True)
class Unlisted(Format):
    """A combination that has no row in the format table."""

    def __str__(self):
        return repr(self)


def documented_combinations():
    """Every element, block shape and rule that the table in docs/kernels.md promises."""
    page = (Path(__file__).parents[3] / "docs/kernels.md").read_text(encoding="utf-8")
    table = page.split("| element | rule | blocks |\n")[1].split("\n\n")[0]
    for line in table.splitlines()[1:]:
        elements, (rule,), kinds = (re.findall(r"\w+", cell) for cell in line.split("|")[1:4])
        for element, kind in itertools.product(elements, kinds):
            yield from (Unlisted("unlisted", element, *block, rule) for block in BLOCKS[kind])


def check_combinations(formats, device):
    """Packs, and unpacks or reduces, in each format."""
    for fmt in formats:
        rng = random.Random(repr(fmt))
        for kernel in ("pack", rng.choice(("unpack", "reduce"))):
            check(random_case(rng, kernel, fmt, max_elements=20_000), device)


@dataclasses.dataclass
class Case:
    """A table and its buffers, which lie on the CPU between guards."""

    kernel: str  # "pack" (after amax, if it needs one), "unpack" or "reduce"
    table: Table
    buffers: dict[str, torch.Tensor]  # uint8
    residual_dtype: torch.dtype = torch.float32
    sum_dtype: torch.dtype = torch.float32
    factor: float = 1.0
    divisor: float = 1.0
    decoded: torch.Tensor | None = None  # Byte offsets of the floats written, if NaN is any NaN.

    def __repr__(self):
        return f"{self.kernel} with {', '.join(self.buffers)}: {self.table}"

    def run(self, backend: str, device: torch.device) -> dict[str, torch.Tensor]:
        """Run on copies of the buffers; return those, guards and all."""
        copies = {name: buffer.to(device, copy=True) for name, buffer in self.buffers.items()}
        inner = {name: buffer[GUARD:-GUARD] for name, buffer in copies.items()}
        with kernels.use_backend(backend):
            self.launch(inner, inner["tensor"], Packed(*[inner["message"]] * 3))
        return {name: buffer.cpu() for name, buffer in copies.items()}

    def launch(self, inner, plain, packed):
        if self.kernel == "pack":
            options = self._options(inner)
            if self.table.format.needs_amax and options.scale is None:
                kernels.amax(self.table, plain, packed, options)
            kernels.pack(self.table, plain, packed, options)
        elif self.kernel == "unpack":
            kernels.unpack(self.table, packed, plain)
        else:
            out = inner["sum"].view(self.sum_dtype)
            kernels.reduce(self.table, packed, plain, out, self.factor, self.divisor)

    def _options(self, inner):
        dtypes = {"key": torch.int64, "overflowed": torch.int32, "residual": self.residual_dtype}
        given = [name for name in PackOptions._fields if name in inner]
        return PackOptions(**{n: inner[n].view(dtypes.get(n, torch.float32)) for n in given})

    def assert_same(self, actual, expected, backend="native"):
        for name in expected:
            if torch.equal(actual[name], expected[name]):
                continue
            got, wanted = (self._plain_nans(name, side[name]) for side in (actual, expected))
            if not torch.equal(got, wanted):
                wrong = (got != wanted).nonzero().flatten()
                at = wrong[:8]
                raise AssertionError(
                    f"{backend}: {len(wrong)} bytes of {name} differ, at {(at - GUARD).tolist()}: "
                    f"{got[at].tolist()} for {wanted[at].tolist()}, in {self}"
                )

    def _plain_nans(self, name, buffer):
        written, dtype = {
            "pack": ("message", self.table.wire_dtype),
            "unpack": ("tensor", self.table.dtype),
            "reduce": ("sum", self.sum_dtype),
        }[self.kernel]
        if name != written or self.decoded is None:
            return buffer
        where = GUARD + self.decoded[:, None] + torch.arange(dtype.itemsize)
        is_nan = buffer[where].view(-1).view(dtype).isnan()
        return buffer.index_fill(0, where[is_nan].flatten(), 0xFF)


def check(case: Case, device: torch.device) -> None:
    """Each build of the native kernels on `device` writes what the reference does on the CPU."""
    expected = case.run("reference", torch.device("cpu"))
    for name, build in native_builds(device).items():
        with build:
            case.assert_same(case.run("native", device), expected, name)


def random_case(
    rng: random.Random,
    kernel: str,
    fmt: Format,
    max_elements: int = 40_000,
    cols: int | None = None,
    layout: str = "any",
) -> Case:
    """A launch of at most a few segments and peers, each of at most `max_elements`.

    An "aligned" layout is made of whole 16-byte vectors, and has no residual.
    """
    data = np.random.default_rng(rng.getrandbits(64))
    dtype, wire_dtype = _random_dtypes(rng, kernel, fmt)
    sum_dtype = rng.choice(DTYPES)
    feedback = kernel == "pack" and dtype != torch.uint8 and rng.random() < 0.3
    shape, aligned = functools.partial(_random_shape, rng, max_elements, cols), layout == "aligned"
    table = _random_table(rng, kernel, fmt, dtype, wire_dtype, sum_dtype, shape, aligned)
    feedback &= not aligned
    # A residual shares the plain tensor's indices, so those must step evenly from run to run.
    feedback &= all(segment.run_stride % dtype.itemsize == 0 for segment in table.segments)
    extents = table.extents
    tensor = _noise(data, extents.tensor)
    message = _noise(data, max(extents.data, extents.scales, extents.amax, 1))
    if dtype != torch.uint8:
        fill_tensor(data, table, tensor)

    case = Case(kernel, table, {"tensor": tensor, "message": message}, sum_dtype=sum_dtype)
    if kernel == "pack":
        case.residual_dtype = rng.choice((torch.float32, torch.bfloat16))
        case.buffers.update(_random_options(rng, data, case, feedback))
    elif dtype != torch.uint8 and rng.random() < 0.6:
        _fill_message(table, tensor, message)
    if kernel == "reduce":
        case.buffers["sum"] = _noise(data, table.sum_extent(sum_dtype.itemsize))
        case.factor = rng.choice((1.0, 1.0, 0.3, -2.0))
        case.divisor = rng.choice((1.0, 2.0, 3.0))
    case.decoded = _decoded_offsets(case)
    for name, buffer in case.buffers.items():
        case.buffers[name] = torch.cat((_noise(data, GUARD), buffer, _noise(data, GUARD)))
    return case


def random_values(data: np.random.Generator, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Values of one of several awkward kinds, sometimes with NaN, Inf and extremes among them."""
    info = torch.finfo(dtype)
    kind = data.integers(6)
    if kind == 0:
        return _noise(data, count * dtype.itemsize).view(dtype)
    values = data.standard_normal(count)
    if kind == 1:  # Few mantissa bits, so many ties.
        values = data.integers(-64, 65, count) * 2.0 ** data.integers(-12, 4, count)
    elif kind == 2:  # Neighbouring blocks of very different sizes.
        values *= np.repeat(2.0 ** data.integers(-20, 12, count // 24 + 1), 24)[:count]
    elif kind == 3:  # Anywhere in the dtype's range, its ends above all.
        low, high = math.log2(info.tiny * info.eps), math.log2(info.max)
        values *= 2.0 ** data.choice([low + 3, low + 12, high - 2, data.uniform(low, high)])
    if data.random() < 0.3:
        start = data.integers(count)
        values[start : start + data.integers(400)] *= 0
    if data.random() < 0.4:
        specials = [math.nan, math.inf, -math.inf, info.max, -info.max, info.tiny * info.eps, -0.0]
        places = data.integers(count, size=data.integers(1, 6))
        values[places] = data.choice(specials, len(places))
    return torch.from_numpy(values).to(dtype)


def every_value(dtype: torch.dtype) -> torch.Tensor:
    """All 65,536 bit patterns of a 16-bit dtype."""
    return torch.arange(-32768, 32768, dtype=torch.int16).view(dtype)


def _random_dtypes(rng, kernel, fmt):
    dtype = rng.choice(DTYPES)
    if not fmt.is_exact:
        return dtype, dtype
    if kernel != "reduce" and rng.random() < 0.2:
        return torch.uint8, torch.uint8
    return dtype, rng.choice((dtype, torch.float32) if kernel == "pack" else DTYPES)


def _random_table(rng, kernel, fmt, dtype, wire_dtype, sum_dtype, draw_shape, aligned):
    # Tidy layouts take the kernels' fast paths, and the others leave gaps of any number of bytes.
    tidy = rng.random() < 0.5 or aligned

    def after(end, alignment=1):
        return _round_up(end, 16) if tidy else _round_up(end + rng.randrange(20), alignment)

    segments, tensor_end, packed_end, sum_end = [], 0, 0, 0
    for _ in range(rng.choice((1, 1, 2, 3))):
        rows, cols = draw_shape()
        cols = _round_up(cols, 16) if aligned else cols
        divisors = [1] if aligned else [n for n in range(1, rows + 1) if rows % n == 0]
        rows_per_run = rng.choice((rows, rng.choice(divisors)))
        run_stride = after(rows_per_run * cols * dtype.itemsize + rng.choice((0, 32)))
        tensor_offset, data_offset = after(tensor_end), after(packed_end)
        scale_offset = after(data_offset + rows * fmt.row_bytes(cols, wire_dtype), 4)
        scale_bytes = math.prod(fmt.scale_shape((rows, cols))) * fmt.scale_dtype.itemsize
        amax_offset = _round_up(scale_offset + scale_bytes, 4)
        sum_offset = after(sum_end, sum_dtype.itemsize)
        offsets = tensor_offset, data_offset, scale_offset, amax_offset, sum_offset
        segments.append(Segment(rows, cols, rows_per_run, run_stride, *offsets))
        tensor_end = tensor_offset + rows // rows_per_run * run_stride
        packed_end, sum_end = amax_offset + 4, sum_offset + rows * cols * sum_dtype.itemsize

    tensor_stride, packed_stride = after(tensor_end), after(packed_end, 4)
    count = rng.choice((1, 2, 3, 5) if kernel == "reduce" else (1, 1, 2, 3))
    places = rng.sample(range(count), count)
    peers = [Peer(i * tensor_stride, place * packed_stride) for i, place in enumerate(places)]
    if kernel == "reduce" and rng.random() < 0.7:
        own = rng.randrange(count)
        peers[own] = Peer(peers[own].tensor_offset, OWN)
    return Table(fmt, dtype, wire_dtype, tuple(segments), tuple(peers))


def _random_shape(rng, max_elements, cols):
    if cols is not None:
        return rng.randint(1, max_elements // cols), cols
    cols = rng.choice((rng.choice(_COLS),) * 3 + (rng.choice(_LONG_COLS), rng.randint(1, 600)))
    cols = min(cols, max_elements)
    return min(rng.choice(_ROWS), max_elements // cols), cols


def _random_options(rng, data, case, feedback):
    def scalar(value, dtype=torch.float32):
        return torch.tensor([value], dtype=dtype).view(torch.uint8)

    table, options = case.table, {}
    if table.format.has_single_scale and rng.random() < 0.5:
        options["scale"] = scalar(rng.choice((1.0, 0.013, 2.0**-20, 3e30, 1e-37)))
        if rng.random() < 0.7:
            options["seen_amax"] = scalar(rng.choice((0.0, 2.5)))
    if rng.random() < 0.3 and not table.format.is_rotated:
        options["key"] = scalar(rng.getrandbits(64) - 2**63, torch.int64)
    if feedback:
        count = table.extents.tensor // table.dtype.itemsize
        options["residual"] = random_values(data, count, case.residual_dtype).view(torch.uint8)
        options["gain"] = scalar(rng.choice((1.0, 0.0, 0.01, 2.0)))
        options["overflowed"] = scalar(rng.choice((0, 0, 1)), torch.int32)
    return options


def fill_tensor(data, table, tensor):
    for segment, peer in itertools.product(table.segments, table.peers):
        runs = segment.rows // segment.rows_per_run
        values = random_values(data, segment.rows * segment.cols, table.dtype).view(torch.uint8)
        start = segment.tensor_offset + peer.tensor_offset
        view = tensor[start:].as_strided((runs, len(values) // runs), (segment.run_stride, 1))
        view.copy_(values.view(runs, -1))


def _fill_message(table, tensor, message):
    """Replace noise, which is what a damaged message holds, with what a sender would write."""
    peers = tuple(peer for peer in table.peers if peer.packed_offset != OWN)
    if not peers:
        return
    sender = dataclasses.replace(table, peers=peers, prepared={})
    packed = Packed(message, message, message)
    with kernels.use_backend("reference"):
        if table.format.needs_amax:
            kernels.amax(sender, tensor, packed)
        kernels.pack(sender, tensor, packed)


def _decoded_offsets(case):
    table = case.table
    copies = table.format.is_exact and table.dtype == table.wire_dtype
    if case.kernel == "pack" and (not table.format.is_exact or copies):
        return None
    if case.kernel == "unpack" and copies:
        return None
    offsets = []
    for segment, peer in itertools.product(table.segments, table.peers):
        index = torch.arange(segment.rows * segment.cols)
        if case.kernel == "pack":
            start = segment.data_offset + peer.packed_offset
            offsets.append(start + index * table.wire_dtype.itemsize)
        elif case.kernel == "unpack":
            run = segment.rows_per_run * segment.cols
            start = segment.tensor_offset + peer.tensor_offset + index // run * segment.run_stride
            offsets.append(start + index % run * table.dtype.itemsize)
        elif peer is table.peers[0]:
            offsets.append(segment.sum_offset + index * case.sum_dtype.itemsize)
    return torch.cat(offsets)


def _noise(data, nbytes):
    return torch.from_numpy(data.integers(256, size=nbytes, dtype=np.uint8))


def _round_up(value, multiple):
    return -(-value // multiple) * multiple
