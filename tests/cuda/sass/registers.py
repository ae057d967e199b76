"""A warp's registers, as operands name them. A value is an array with an element for each lane.

No array is ever changed in place, so registers and constants can share them.
"""

import functools

import ml_dtypes
import numpy as np

from tests.cuda.sass.syntax import PREDICATE

LANES = np.arange(32)
WORD = 0xFFFFFFFF
REGISTER = r"U?R(?:\d+|Z)"
INTEGER = r"(-?0x[0-9a-f]+)"
_REAL = r"([-+]?(?:[\d.]+(?:e[-+]\d+)?|INF|QNAN))"
_ONE_REGISTER, _CHANGED_REGISTER = f"({REGISTER})", rf"([-~]?)({REGISTER})"
_SINGLE = rf"(-?)(\|?)({REGISTER})\2"
_HALVES = rf"{_SINGLE}(?:\.H([01])_H([01]))?"
_UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32}


@functools.lru_cache(4096, typed=True)
def everywhere(value):
    values = np.full(32, value)
    values.flags.writeable = False
    return values


def is_any(flags):
    """As `flags.any()`, which takes ten times as long."""
    return 1 in flags.tobytes()


def signed(word, bits=32):
    return word.astype(f"i{bits // 8}").astype(np.int64)


def to_float(bits, dtype=np.float32):
    return bits.astype(_UNSIGNED[np.dtype(dtype).itemsize]).view(dtype).astype(np.float64)


def to_bits(values, dtype=np.float32):
    size, is_nan = np.dtype(dtype).itemsize, np.isnan(values)
    bits = values.astype(dtype).view(_UNSIGNED[size]).astype(np.int64)
    # Whatever went in, the GPU's NaN is all ones but for the sign.
    return np.where(is_nan, (1 << 8 * size - 1) - 1, bits) if is_any(is_nan) else bits


def half_type(is_bfloat16):
    return ml_dtypes.bfloat16 if is_bfloat16 else np.float16


def immediate(operand):
    return int(*operand.read(INTEGER), 0)


@functools.cache
def _real_number(text, dtype):
    return np.full(32, float(text.replace("QNAN", "nan"))).astype(dtype).astype(float)


@functools.cache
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
            low = everywhere(0 if register[-1] == "Z" else 0xDEADBEEF)
        return low if count == 1 else low | self.named(_following(register, 1)) << 32

    def named_flag(self, predicate):
        name = predicate.lstrip("!")
        flags = self._values.get(name)
        if flags is None:
            return everywhere((name[-1] == "T") == (name == predicate))
        return flags if name == predicate else ~flags

    def word(self, operand):
        if operand.looks_like(INTEGER):
            return everywhere(immediate(operand) & WORD)
        change, register = operand.read(_CHANGED_REGISTER)
        # With a minus, this may reach 2^32, which an addition's carry shows.
        return WORD - self.named(register) + (change == "-") if change else self.named(register)

    def words(self, operand, count):
        (first,) = operand.read(_ONE_REGISTER)
        return [self.named(_following(first, index)) for index in range(count)]

    def part(self, operand, bits):
        """A register's low bits, or the byte or half that a suffix names."""
        suffix = {8: r"\.B([0-3])", 16: r"\.H([01])"}[bits]
        register, index = operand.read(f"({REGISTER})(?:{suffix})?")
        return self.named(register) >> bits * int(index or 0) & (1 << bits) - 1

    def wide(self, operand):
        if operand.looks_like(INTEGER):
            return everywhere(immediate(operand))
        return self.named(*operand.read(_ONE_REGISTER), count=2)

    def flag(self, operand):
        return self.named_flag("".join(operand.read(PREDICATE)))

    def real(self, operand, dtype=np.float32, half=0):
        """As float64. With a 16-bit `dtype`, the operand's first or second number."""
        if operand.looks_like(_REAL):
            return _real_number(*operand.read(_REAL), dtype)
        minus, bars, register, *halves = operand.read(_SINGLE if dtype is np.float32 else _HALVES)
        half = int(halves[half]) if halves and halves[0] else half
        values = to_float(self.named(register) >> 16 if half else self.named(register), dtype)
        values = abs(values) if bars else values
        return -values if minus else values

    def set(self, operand, *words):
        """Writes the active lanes of a register, and of as many after it as there are words."""
        (first,) = operand.read(_ONE_REGISTER)
        for index, word in enumerate(words):
            values = np.asarray(word).astype(np.int64, copy=False) & everywhere(WORD)
            self._write(_following(first, index), values, self.named)

    def set_wide(self, operand, values):
        self.set(operand, values, values >> 32)

    def set_flag(self, operand, values):
        self.set_named_flag(*operand.read(r"(U?P[0-6T])"), values)

    def set_named_flag(self, predicate, values):
        values = np.asarray(values).astype(bool, copy=False) & everywhere(True)
        self._write(predicate, values, self.named_flag)

    def _write(self, name, values, read):
        active = self.active.tobytes()
        if name[-1] in "ZT" or 1 not in active:
            return
        if name[0] == "U":
            values = everywhere(values[active.index(1)].item())
        elif 0 in active:
            values = np.where(self.active, values, read(name))
        self._values[name] = values
