"""A launch that would reach outside its buffers is refused before native code sees it."""

import pytest
import torch

import fp8comm
from fp8comm import kernels
from fp8comm.kernels import OWN, Packed, PackOptions, Peer, Segment
from tests.unit.kernels.messages import Layout, as_packed, normal

SHAPE = (4, 64)
NVFP4 = Layout("nvfp4", SHAPE, torch.float32)


def launch(kernel, device, **replaced):
    sizes = {"plain": 1024, "out": 1024, "data": 128, "scale": 144, "amax": 148}
    buffers = {name: torch.zeros(n, dtype=torch.uint8, device=device) for name, n in sizes.items()}
    buffers.update({name: change(buffers[name]) for name, change in replaced.items()})
    packed = Packed(buffers["data"], buffers["scale"], buffers["amax"])
    if kernel == "reduce":
        table = NVFP4.vary(peers=(Peer(), Peer(0, OWN)))
        kernels.reduce(table, packed, buffers["plain"], buffers["out"].view(torch.float32))
    elif kernel == "unpack":
        kernels.unpack(NVFP4.table, packed, buffers["plain"])
    else:
        getattr(kernels, kernel)(NVFP4.table, buffers["plain"], packed)


def freed(buffer):
    buffer.untyped_storage().resize_(0)
    return buffer


@pytest.mark.parametrize(
    ("kernel", "buffer"),
    [("amax", "plain"), ("amax", "amax"), ("reduce", "out")]
    + [(k, b) for k in ("pack", "unpack", "reduce") for b in ("plain", "data", "scale", "amax")],
)
def test_a_buffer_of_just_the_right_size_is_taken_and_no_less(kernel, buffer, device):
    launch(kernel, device)
    with pytest.raises(ValueError, match=r"needs \d+ bytes, but has [1-9]"):
        launch(kernel, device, **{buffer: lambda whole: whole[4:]})
    if buffer != "out":
        with pytest.raises(ValueError, match="but has 0"):
            launch(kernel, device, **{buffer: freed})
        with pytest.raises(ValueError, match="must be a contiguous tensor"):
            launch(kernel, device, **{buffer: lambda whole: whole.repeat(2)[::2]})


def test_a_message_must_hold_its_last_section_and_lie_on_the_same_device(device):
    x = normal(*SHAPE).to(device)
    message = NVFP4.pack(x)
    with pytest.raises(ValueError, match="message buffer needs 148 bytes, but has 147"):
        kernels.unpack(NVFP4.table, as_packed(message[:147]), x)
    with pytest.raises(ValueError, match=f"contiguous tensor on {device}"):
        kernels.unpack(NVFP4.table, as_packed(message.to("meta")), x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": torch.zeros(1, dtype=torch.int32)}, "key buffer must be torch.int64"),
        ({"key": torch.zeros(0, dtype=torch.int64)}, "key buffer needs 8 bytes"),
        ({"scale": torch.ones(1)}, "nvfp4 has no single scale"),
        ({"residual": torch.zeros(255)}, "residual buffer needs 1024 bytes"),
        ({"residual": torch.zeros(256)}, "gain buffer must be"),
        ({"residual": torch.zeros(256), "gain": torch.ones(1)}, "overflowed buffer must be"),
    ],
)
def test_bad_options_are_refused(options, message, device):
    options = PackOptions(**{name: value.to(device) for name, value in options.items()})
    with pytest.raises(ValueError, match=message):
        NVFP4.pack(normal(*SHAPE).to(device), options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"segments": ()}, "needs a segment"),
        ({"segments": (Segment(0, 4, 1),)}, "needs elements"),
        ({"segments": (Segment(4, 4, 3),)}, "whole runs"),
        ({"segments": (Segment(4, 4, 4, data_offset=-16),)}, "negative offset"),
        ({"peers": (Peer(0, -16),)}, "negative offset"),
        ({"peers": (Peer(0, OWN),) * 2}, "at most one"),
        ({"peers": (Peer(0, OWN),)}, "only reduce"),
    ],
)
def test_bad_tables_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        NVFP4.pack(normal(*SHAPE), table=NVFP4.vary(**fields))


def test_a_format_without_an_amax_has_none_to_write():
    x = normal(*SHAPE)
    with pytest.raises(ValueError, match="mxfp8 has no amax slot"):
        kernels.amax(Layout("mxfp8", SHAPE, x.dtype).table, x, Packed(x, None, None))


def test_raw_bytes_can_only_be_copied(device):
    x = torch.zeros(SHAPE, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="uint8"):
        Layout("mxfp8", SHAPE, x.dtype).pack(x)


def test_an_unknown_backend_is_refused():
    refusal = pytest.raises(ValueError, match="'reference' or 'native', but got 'cuda'")
    with refusal, fp8comm.use_backend("cuda"):
        pass
