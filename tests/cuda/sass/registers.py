"""A warp's registers, as operands name them. A value is an array with an element for each lane."""

import ml_dtypes
import numpy as np

from tests.cuda.sass.syntax import PREDICATE

LANES = np.arange(32)
WORD = 0xFFFFFFFF
REGISTER = r"U?R(?:\d+|Z)"
INTEGER = r"(-?0x[0-9a-f]+)"
_REAL = r"([-+]?(?:[\d.]+(?:e[-+]\d+)?|INF|QNAN))"


def signed(word, bits=32):
    return (word & (1 << bits) - 1) - 2 * (word & 1 << bits - 1)


def to_float(bits, dtype=np.float32):
    return bits.astype(f"u{np.dtype(dtype).itemsize}").view(dtype).astype(np.float64)


def to_bits(values, dtype=np.float32):
    bits = values.astype(dtype).view(f"u{np.dtype(dtype).itemsize}").astype(np.int64)
    # Whatever went in, the GPU's NaN is all ones but for the sign.
    return np.where(np.isnan(values), (1 << 8 * np.dtype(dtype).itemsize - 1) - 1, bits)


def half_type(is_bfloat16):
    return ml_dtypes.bfloat16 if is_bfloat16 else np.float16


def immediate(operand):
    return int(*operand.read(INTEGER), 0)


def _following(register, count):
    prefix, _, number = register.partition("R")
    return register if number == "Z" else f"{prefix}R{int(number) + count}"


class Registers:
    def __init__(self, log2_error=0.0, exp2_error=0.0):
        self._values = {}
        self.active = np.ones(32, bool)
        self.log2_error, self.exp2_error = log2_error, exp2_error

    def named(self, register, count=1):
        """The bits of one register, or of it and the next."""
        low = self._values.get(register)
        if low is None:
            low = np.full(32, 0 if register[-1] == "Z" else 0xDEADBEEF)
        return low if count == 1 else low | self.named(_following(register, 1)) << 32

    def named_flag(self, predicate):
        name = predicate.lstrip("!")
        return self._values.get(name, np.full(32, name[-1] == "T")) ^ (name != predicate)

    def word(self, operand):
        if operand.looks_like(INTEGER):
            return np.full(32, immediate(operand) & WORD)
        change, register = operand.read(rf"([-~]?)({REGISTER})")
        # With a minus, this may reach 2^32, which an addition's carry shows.
        return WORD - self.named(register) + (change == "-") if change else self.named(register)

    def words(self, operand, count):
        (first,) = operand.read(f"({REGISTER})")
        return [self.named(_following(first, index)) for index in range(count)]

    def part(self, operand, bits):
        """A register's low bits, or the byte or half that a suffix names."""
        suffix = {8: r"\.B([0-3])", 16: r"\.H([01])"}[bits]
        register, index = operand.read(f"({REGISTER})(?:{suffix})?")
        return self.named(register) >> bits * int(index or 0) & (1 << bits) - 1

    def wide(self, operand):
        if operand.looks_like(INTEGER):
            return np.full(32, immediate(operand))
        return self.named(*operand.read(f"({REGISTER})"), count=2)

    def flag(self, operand):
        return self.named_flag("".join(operand.read(PREDICATE)))

    def real(self, operand, dtype=np.float32, half=0):
        """As float64. With a 16-bit `dtype`, the operand's first or second number."""
        if operand.looks_like(_REAL):
            number = float(operand.read(_REAL)[0].replace("QNAN", "nan"))
            return np.full(32, number).astype(dtype).astype(float)
        choice = "" if dtype == np.float32 else r"(?:\.H([01])_H([01]))?"
        minus, bars, register, *halves = operand.read(rf"(-?)(\|?)({REGISTER})\2{choice}")
        half = int(halves[half]) if halves and halves[0] else half
        values = to_float(self.named(register) >> 16 * half, dtype)
        values = abs(values) if bars else values
        return -values if minus else values

    def set(self, operand, *words):
        """Writes the active lanes of a register, and of as many after it as there are words."""
        (first,) = operand.read(f"({REGISTER})")
        for index, word in enumerate(words):
            register = _following(first, index)
            self._write(register, np.asarray(word).astype(np.int64) & WORD, self.named(register))

    def set_wide(self, operand, values):
        self.set(operand, values, values >> 32)

    def set_flag(self, operand, values):
        self.set_named_flag(*operand.read(r"(U?P[0-6T])"), values)

    def set_named_flag(self, predicate, values):
        self._write(predicate, np.asarray(values) != 0, self.named_flag(predicate))

    def _write(self, name, values, before):
        if name[-1] in "ZT" or not self.active.any():
            return
        if name[0] == "U":
            self._values[name] = np.full(32, np.broadcast_to(values, 32)[self.active][0])
        else:
            self._values[name] = np.where(self.active, values, before)
