"""A warp's registers. A value is an array with an element for each lane."""

import re

import ml_dtypes
import numpy as np

LANES = np.arange(32)
WORD = 0xFFFFFFFF


def signed(word):
    return (word & WORD) - 2 * (word & 0x80000000)


def to_float(bits, dtype=np.float32):
    return bits.astype(f"u{np.dtype(dtype).itemsize}").view(dtype).astype(np.float64)


def to_bits(values, dtype=np.float32):
    bits = values.astype(dtype).view(f"u{np.dtype(dtype).itemsize}").astype(np.int64)
    # Whatever went in, the GPU's NaN is all ones but for the sign.
    return np.where(np.isnan(values), (1 << 8 * np.dtype(dtype).itemsize - 1) - 1, bits)


def half_type(flags):
    return ml_dtypes.bfloat16 if {"BF16", "BF16_V2"} & set(flags) else np.float16


def is_predicate(operand):
    return re.fullmatch(r"!?U?P[\dT]", operand) is not None


def following(register, count):
    return re.sub(r"\d+", lambda number: str(int(number[0]) + count), register)


class Registers:
    def __init__(self):
        self._values = {}
        self.active = np.ones(32, bool)

    def word(self, operand):
        if operand[0] in "-~" and "R" in operand:
            # With a minus, this may reach 2^32, which an addition's carry shows.
            return WORD - self.word(operand[1:]) + (operand[0] == "-")
        if "R" not in operand:
            return np.full(32, int(operand, 0) & WORD)
        return self._values.get(operand, np.full(32, 0 if operand[-1] == "Z" else 0xDEADBEEF))

    def wide(self, operand):
        if "R" not in operand:
            return np.full(32, int(operand, 0))
        return self.word(operand) | self.word(following(operand, 1)) << 32

    def flag(self, operand):
        name = operand.lstrip("!")
        return (self._values.get(name, np.full(32, name[-1] == "T")) != 0) ^ (name != operand)

    def real(self, operand, dtype=np.float32, half=0):
        """As float64. With a 16-bit `dtype`, the operand's first or second number."""
        if "R" not in operand:
            return np.full(32, float(operand.replace("QNAN", "nan"))).astype(dtype).astype(float)
        name, _, halves = operand.replace("|", "").lstrip("-").partition(".")
        half = int(halves.split("_")[half][1]) if halves else half
        values = to_float(self.word(name) >> 16 * half, dtype)
        values = abs(values) if "|" in operand else values
        return -values if operand[0] == "-" else values

    def set(self, register, values):
        if register[-1] in "ZT":
            return
        values = np.broadcast_to(values, 32).astype(np.int64) & WORD
        if register[0] == "U":
            self._values[register] = np.full(32, values[self.active][0])
        else:
            before = self.flag(register) if register[0] == "P" else self.word(register)
            self._values[register] = np.where(self.active, values, before)

    def set_wide(self, register, values):
        self.set(register, values)
        self.set(following(register, 1), values >> 32)
