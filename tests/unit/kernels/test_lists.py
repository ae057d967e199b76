"""Launches on lists of tensors and of messages give what the same table gives on flat buffers."""

import dataclasses
import math
import random

import pytest
import torch

from fp8comm import kernels
from fp8comm.formats import FORMAT_NAMES
from fp8comm.kernels import OWN, Home, Packed, Peer
from tests.cuda.launches import case_of, dense_table
from tests.unit.kernels.backends import native_builds
from tests.unit.kernels.cases import Case, random_case, variants

KERNELS = ("pack", "unpack", "reduce")


class Scattered(Case):
    """Moves each segment to its home, and gives each peer a message of its own, for the launch."""

    def launch(self, inner, plain, packed):
        table, spans = self.table, []
        for segment, home in zip(table.segments, table.homes, strict=True):
            for peer in table.peers:
                start = home.offset + peer.tensor_offset // table.peer_stride * home.peer_stride
                flat = plain[segment.tensor_offset + peer.tensor_offset :]
                spans.append((home.tensor, start, flat[: segment.span(table.dtype)]))
        sizes = [0] * (len(table.homes) + 1)
        for tensor, start, flat in spans:
            sizes[tensor] = max(sizes[tensor], start + len(flat))
        tensors = [plain.new_zeros(size) for size in sizes]
        for tensor, start, flat in spans:
            tensors[tensor][start:][: len(flat)] = flat
        size = table.extents.message - max(peer.packed_offset for peer in table.peers)
        places = [
            slice(0) if offset == OWN else slice(offset, offset + size) for _, offset in table.peers
        ]
        messages = [packed.data.new_zeros(place.stop) for place in places]
        for message, place in zip(messages, places, strict=True):
            message[place] = packed.data[place]

        super().launch(inner, tensors, messages)

        for tensor, start, flat in spans:
            flat.copy_(tensors[tensor][start:][: len(flat)])
        for message, place in zip(messages, places, strict=True):
            packed.data[place] = message[place]


def check_scattered(case, rng, device, gaps):
    """Homes in any order, of which one stays empty. The table's own offsets are unchanged."""
    flat = case.table
    tensors = rng.sample(range(len(flat.segments) + 1), len(flat.segments))
    homes = tuple(
        Home(tensor, rng.choice(gaps), -(-segment.span(flat.dtype) // 16) * 16 + rng.choice(gaps))
        for tensor, segment in zip(tensors, flat.segments, strict=True)
    )
    table = dataclasses.replace(
        flat,
        homes=homes,
        peer_stride=math.gcd(*(peer.tensor_offset for peer in flat.peers)) or 1,
        max_sms=rng.choice((0, 1, 2)),
        prepared={},
    )
    scattered = Scattered(**vars(case) | {"table": table})
    expected = case.run("reference", torch.device("cpu"))
    case.assert_same(scattered.run("reference", device), expected, "reference")
    for name, build in native_builds(device).items():
        with build:
            case.assert_same(scattered.run("native", device), expected, name)


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_lists_change_no_byte_random_bit_or_residual(kernel, name, device):
    for seed in range(6 if kernel == "pack" else 2):
        rng = random.Random(f"lists {kernel} {name} {seed}")
        layout, gaps = ("aligned", (0, 48)) if seed % 3 == 1 else ("any", (0, 3, 16))
        case = random_case(rng, kernel, rng.choice(variants(name)), 5000, layout=layout)
        check_scattered(case, rng, device, gaps)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("segments", [45, 46])
def test_as_many_addresses_as_a_kernels_arguments_hold_and_one_more(kernel, segments, device):
    own = 1 if kernel == "reduce" else None
    table = dense_table("mxfp8", [(1, 32 + i % 2) for i in range(segments)], peers=2, own=own)
    check_scattered(case_of(kernel, table), random.Random(0), device, (0,))


def two_homes(**fields):
    flat = dense_table("mxfp8", [(1, 32), (2, 32)], torch.float32, peers=2)
    homes = {"homes": (Home(1, 0, 128), Home(0, 16, 256)), "peer_stride": 384}
    return dataclasses.replace(flat, **homes | fields)


@pytest.mark.parametrize(
    ("sizes", "message_sizes", "error"),
    [
        ((527, 256), (160, 320), "tensor 0 buffer needs 528 bytes, but has 527"),
        ((528, 255), (160, 320), "tensor 1 buffer needs 256 bytes, but has 255"),
        ((528,), (160, 320), "tensor 1 buffer must be a contiguous tensor"),
        ((), (160, 320), "list of plain tensors is empty"),
        ((528, 256), (160,), "2 peers need as many messages, not 1"),
        ((528, 256), (160, 289), "message buffer needs 290 bytes, but has 289"),
    ],
)
def test_a_list_that_falls_short_is_refused(sizes, message_sizes, error):
    def buffers(sizes):
        return [torch.zeros(size, dtype=torch.uint8) for size in sizes]

    kernels.pack(two_homes(), buffers((528, 256)), buffers((130, 290)))
    with pytest.raises(ValueError, match=error):
        kernels.pack(two_homes(), buffers(sizes), buffers(message_sizes))


def test_only_a_table_with_homes_takes_a_list_and_it_takes_nothing_else():
    x = torch.zeros(1024, dtype=torch.uint8)
    for table, plain in ((two_homes(), x), (two_homes(homes=()), [x])):
        with pytest.raises(ValueError, match="if and only if it has homes"):
            kernels.unpack(table, Packed(x, x, x), plain)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"homes": (Home(0),)}, "one segment each"),
        ({"homes": (Home(0), Home(-1))}, "no negative field"),
        ({"homes": (), "base_shift": 2}, "bases need homes"),
        ({"peers": (Peer(0, OWN),), "base_shift": 2}, "no OWN peer"),
        ({"base_shift": 1}, "the last tensor is 1, base_shift 1"),
        ({"flags_index": 4}, "base_shift 0 and flags_index 4"),
        ({"base_shift": 2, "flags_index": 3}, "base_shift 2 and flags_index 3"),
        ({"peer_stride": 256}, "peer_stride 256 does not divide"),
        ({"max_sms": -1}, "max_sms -1"),
    ],
)
def test_bad_tables_are_refused(fields, error):
    with pytest.raises(ValueError, match=error):
        two_homes(**fields)
