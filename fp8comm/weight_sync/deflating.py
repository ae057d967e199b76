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


def pays(message: torch.Tensor, sent_bytes: int, seconds: float, senders: int) -> bool:
    """Whether a receiver has time to inflate, if each sender's busy link took this long so far."""
    is_measured = min(len(message), sent_bytes) >= _MIN_BYTES
    return is_measured and sent_bytes * senders < seconds * _SLOW_LINK


def deflate(message: torch.Tensor) -> torch.Tensor:
    """The message's length, its even bytes and its coded odd ones, filled up to an even length."""
    raw, coder = message.numpy(), zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    coded = coder.compress(raw[1::2].copy().data) + coder.flush()
    length = len(raw).to_bytes(_LENGTH_BYTES, "little")
    sections = length, raw[::2].copy().data, coded, bytes(len(coded) % 2)
    return torch.frombuffer(bytearray().join(sections), dtype=torch.uint8)


def inflate(deflated: torch.Tensor) -> torch.Tensor:
    raw = deflated.numpy()
    half = int.from_bytes(raw[:_LENGTH_BYTES].data, "little") // 2
    even, coded = np.split(raw[_LENGTH_BYTES:], [half])
    message = kernels.empty((2 * len(even),), torch.uint8, deflated.device)
    message.numpy()[::2] = even
    message.numpy()[1::2] = np.frombuffer(
        zlib.decompressobj().decompress(coded.data, half), np.uint8
    )
    return message
