"""Shortens a full step's messages on a slow link, without loss.

Every second byte of bfloat16 has the sign and most of the exponent, and takes few values. The 15
most common get a code of four bits, which saves a quarter. A Huffman code would save a third, but
making it is no faster than a link of 1 Gbit/s. Only `push` and `pull` see this form.
"""

import struct

import numpy as np
import torch

from fp8comm import kernels
from fp8comm.kernels.changes import Array

_RARE = 15  # The code of an odd byte that is not among the common ones.
_HEAD = struct.Struct(f"<Q{_RARE}s")
_SAMPLES, _MIN_COMMON_SHARE = 1 << 16, 0.8
# In bytes per second. A core inflates messages several times as fast.
_SLOW_LINK = 250e6
_MIN_BYTES = 1 << 20
_SLICE_BYTES = 1 << 18  # Larger temporaries would be fresh pages, which are slow.


def pays(message: torch.Tensor, sent_bytes: int, seconds: float, senders: int) -> bool:
    """Whether a receiver has time to inflate, if each sender's busy link took this long so far."""
    is_measured = min(len(message), sent_bytes) >= _MIN_BYTES
    return is_measured and sent_bytes * senders < seconds * _SLOW_LINK


def deflate(message: torch.Tensor) -> torch.Tensor | None:
    """The shorter form, or None if too many odd bytes are rare.

    It has the message's length and the common odd bytes; and then for each slice its even bytes,
    the codes of its odd ones, and those of them that are rare.
    """
    raw = message.numpy()
    stride = len(raw) // (2 * _SAMPLES) | 1  # Odd, so that it does not stay in one column.
    counts = np.bincount(raw[1 :: 2 * stride], minlength=256)
    common = np.argsort(counts)[-_RARE:]
    if counts[common].sum() < _MIN_COMMON_SHARE * counts.sum():
        return None
    deflated = kernels.empty(message.shape, torch.uint8, message.device)
    code_of = np.full(256, _RARE, np.uint8)
    code_of[common] = range(_RARE)
    out, end = deflated.numpy(), _HEAD.size
    _HEAD.pack_into(out.data, 0, len(raw), common.astype(np.uint8).tobytes())
    for start in range(0, len(raw), _SLICE_BYTES):
        words = raw[start : start + _SLICE_BYTES].view("<u2")
        odd = (words >> 8).astype(np.uint8)
        codes = _translated(odd, code_of.tobytes())
        front, back = np.split(codes, 2)
        for section in words.astype(np.uint8), front + 16 * back, odd[codes == _RARE]:
            if end + len(section) + 1 >= len(raw):
                return None
            out[end : end + len(section)] = section
            end += len(section)
    out[end] = 0
    return deflated[: end + end % 2]


def inflate(deflated: torch.Tensor) -> torch.Tensor:
    length, common = _HEAD.unpack_from(deflated.numpy().data)
    message = kernels.empty((length,), torch.uint8, deflated.device)
    rest = deflated.numpy()[_HEAD.size :]
    for start in range(0, length, _SLICE_BYTES):
        words = message.numpy()[start : start + _SLICE_BYTES].view("<u2")
        even, packed, rest = np.split(rest, [len(words), len(words) * 3 // 2])
        codes = np.concatenate([packed & 15, packed >> 4])
        odd, rare = _translated(codes, common.ljust(256)), np.flatnonzero(codes == _RARE)
        odd[rare], rest = np.split(rest, [len(rare)])
        words[:] = odd.astype(np.uint16) << 8 | even
    return message


def _translated(values: Array, table: bytes) -> Array:
    # Several times as fast as indexing, which first widens each byte to an int64.
    return np.frombuffer(bytearray(values.data).translate(table), np.uint8)
