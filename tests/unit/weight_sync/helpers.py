import itertools
import math
import struct
import zlib

import torch

import fp8comm

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw(x):
    return x.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).cpu()


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, x in actual.items():
        assert (x.dtype, x.shape) == (expected[name].dtype, expected[name].shape), name
        assert torch.equal(raw(x), raw(expected[name])), name


def copied(state):
    return {name: x.detach().clone() for name, x in state.items()}


def zeros_like(state):
    return {name: torch.zeros_like(x) for name, x in state.items()}


def nudge(x, share, seed=0, most=3):
    """Move a share of the elements by up to `most` units in the last place. Returns how many."""
    generator = torch.Generator().manual_seed(seed)
    steps = torch.randint(1, most + 1, x.shape, generator=generator)
    steps *= 1 - 2 * torch.randint(2, x.shape, generator=generator)
    steps *= torch.rand(x.shape, generator=generator) < share
    bits = x.detach().view(INTEGERS[x.itemsize])
    bits += steps.to(x.device, bits.dtype)
    return int(steps.count_nonzero())


def normal(*shape, seed=0, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def sync(sender, *receivers, **options):
    messages = list(sender.update(**options))
    for receiver in receivers:
        for message in messages:
            receiver.apply(message)
    return messages


def pair(state, **options):
    """A sender, and a receiver that holds its first step in a state of its own."""
    theirs = zeros_like(state)
    sender, receiver = fp8comm.WeightSender(state, None, **options), fp8comm.WeightReceiver(theirs)
    sync(sender, receiver)
    return sender, receiver, theirs


def resealed(message):
    """The bytes, with a checksum that fits their head."""
    message = bytearray(message)
    described, parts, spans = struct.unpack_from("<3I", message, 48)
    end = 64 + described + 4 * (parts + spans)
    struct.pack_into("<I", message, 8, zlib.crc32(message[12:end]))
    return message


def fp8_checkpoint(state, quantized):
    """The state with these tensors in tiles of 128 x 128, each with a power of two as its scale."""
    out = dict(state)
    for name in quantized:
        x = state[name].float().cpu()
        (rows, cols), codes = x.shape[-2:], torch.empty_like(x)
        scales = x.new_empty(*x.shape[:-2], -(-rows // 128), -(-cols // 128))
        for *matrix, i, j in itertools.product(*map(range, scales.shape)):
            tile = *matrix, slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
            factor = 2.0 ** math.floor(math.log2(448 / x[tile].abs().max().item()))
            codes[tile], scales[(*matrix, i, j)] = x[tile] * factor, 1 / factor
        out[name], out[f"{name}_scale_inv"] = codes.to(torch.float8_e4m3fn), scales
    return out
