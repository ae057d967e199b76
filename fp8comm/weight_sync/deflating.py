"""Shortens a full step's messages on a slow link, without loss.

Every second byte of 16-bit floats has the sign and the exponent, and takes few values. Those bytes
get a Huffman code, which saves about 30% of bfloat16. Only `push` and `pull` see this form.
"""

import zlib

import numpy as np
import torch

from fp8comm import kernels

_LENGTH_BYTES = 8
# A core inflates messages about twice as fast as this, in bytes per second.
_SLOW_LINK = 250e6
_MIN_BYTES = 1 << 20
_SLICE_BYTES = 1 << 18  # Larger temporaries would be fresh pages, which are slow.


def pays(message: torch.Tensor, sent_bytes: int, seconds: float, senders: int) -> bool:
    """Whether a receiver has time to inflate, if each sender's busy link took this long so far."""
    is_measured = min(len(message), sent_bytes) >= _MIN_BYTES
    return is_measured and sent_bytes * senders < seconds * _SLOW_LINK


def deflate(message: torch.Tensor) -> torch.Tensor | None:
    """The message's length, its even bytes and its coded odd ones. None unless that is shorter."""
    deflated, raw = kernels.empty(message.shape, torch.uint8, message.device), message.numpy()
    out, end = deflated.numpy(), _LENGTH_BYTES + len(raw) // 2
    out[:_LENGTH_BYTES].view("<u8")[0], out[_LENGTH_BYTES:end] = len(raw), raw[::2]
    coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    for start in range(0, len(raw), _SLICE_BYTES):
        coded = coder.compress(raw[start + 1 : start + _SLICE_BYTES : 2].copy().data)
        if start + _SLICE_BYTES >= len(raw):
            coded += coder.flush()
            coded += bytes((end + len(coded)) % 2)
        if end + len(coded) >= len(raw):
            return None
        out[end : end + len(coded)] = np.frombuffer(coded, np.uint8)
        end += len(coded)
    return deflated[:end]


def inflate(deflated: torch.Tensor) -> torch.Tensor:
    raw, decoder, filled = deflated.numpy(), zlib.decompressobj(), 0
    half = int.from_bytes(raw[:_LENGTH_BYTES].data, "little") // 2
    even, coded = np.split(raw[_LENGTH_BYTES:], [half])
    message = kernels.empty((2 * len(even),), torch.uint8, deflated.device)
    pairs = message.numpy().reshape(-1, 2)
    pairs[:, 0] = even
    for start in range(0, len(coded), _SLICE_BYTES):
        odd = np.frombuffer(decoder.decompress(coded[start : start + _SLICE_BYTES].data), np.uint8)
        pairs[filled : filled + len(odd), 1] = odd
        filled += len(odd)
    return message
