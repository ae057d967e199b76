"""The sm_90 instructions that touch only registers, as far as the kernels use them.

Each function takes the registers, the opcode's suffixes and the operands, of which results come
first. If it returns a value, that is the first operand's.
"""

import functools
import operator

import ml_dtypes
import numpy as np

from tests.cuda.sass.registers import LANES, WORD, half_type, is_predicate, signed, to_bits

_FP8 = {"E4M3": ml_dtypes.float8_e4m3fn, "E5M2": ml_dtypes.float8_e5m2}


def _carries(operands):
    """Splits off the predicates that follow the result."""
    count = next(index for index, each in enumerate(operands) if not is_predicate(each))
    return operands[:count], operands[count:]


def _add(r, carries, terms, carried):
    total = sum(terms) + sum(r.flag(each).astype(int) for each in carried)
    for index, carry in enumerate(carries):
        r.set(carry, total >> 32 > index)
    return total


def _integer(r, flags, operand):
    return r.word(operand) & WORD if "U32" in flags else signed(r.word(operand))


def iadd3(r, flags, out, *operands):
    carries, sources = _carries(operands)
    return _add(r, carries, map(r.word, sources[:3]), sources[3:])


def imad(r, flags, out, *operands):
    carries, (a, b, c, *carried) = _carries(operands)
    product = _integer(r, flags, a) * _integer(r, flags, b)
    if "WIDE" not in flags and "HI" not in flags:
        return _add(r, (), (product, r.word(c)), carried)
    total = product + r.wide(c)
    for carry in carries:
        r.set(carry, total.view(np.uint64) < product.view(np.uint64))
    return total >> 32 if "HI" in flags else r.set_wide(out, total)


def lea(r, flags, out, *operands):
    carries, (a, b, *rest) = _carries(operands)
    carried = [rest.pop()] if "X" in flags else []
    high = r.word(rest[0]) << 32 if len(rest) == 2 else 0
    shifted = (signed(r.word(a)) if "SX32" in flags else r.word(a) | high) << r.word(rest[-1])
    return _add(r, carries, (shifted >> 32 * ("HI" in flags) & WORD, r.word(b)), carried)


def shf(r, flags, out, low, count, high):
    most = 63 if flags[1].endswith("64") else 32
    count = r.word(count) % 32 if "W" in flags else np.minimum(r.word(count), most)
    both = r.word(low) | r.word(high) << 32
    if flags[0] == "R" and flags[1][0] != "S":
        both, count = both.view(np.uint64), count.view(np.uint64)
    shifted = (both << count if flags[0] == "L" else both >> count).view(np.int64)
    return shifted >> 32 * ("HI" in flags)


def _look_up(table, a, b, c):
    rows = (row for row in range(8) if int(table, 0) >> row & 1)
    terms = ((a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in rows)
    return functools.reduce(operator.or_, terms, a ^ a)


def lop3(r, flags, *operands):
    nonzero, (out, a, b, c, table, _) = _carries(operands)
    result = _look_up(table, r.word(a), r.word(b), r.word(c)) & WORD
    r.set(out, result)
    for each in nonzero:
        r.set(each, result != 0)


def prmt(r, flags, out, low, selectors, high):
    both, result = r.word(low) | r.word(high) << 32, 0
    for place in range(4):
        selector = r.word(selectors) >> 4 * place
        byte = both >> 8 * (selector & 7) & 0xFF
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def _combine(r, flags, result, other):
    return result | r.flag(other) if "OR" in flags else result & r.flag(other)


def isetp(r, flags, out, _, a, b, other, low_words=None):
    a, b = _integer(r, flags, a), _integer(r, flags, b)
    result = getattr(operator, flags[0].lower())(a, b)
    if low_words:
        result = np.where(a == b, r.flag(low_words), result)
    return _combine(r, flags, result, other)


def fsetp(r, flags, out, _, a, b, other):
    a, b = r.real(a), r.real(b)
    ordered = getattr(operator, flags[0][:2].lower())(a, b)
    return _combine(r, flags, np.where(np.isnan(a) | np.isnan(b), "U" in flags[0], ordered), other)


def vimnmx(r, flags, out, *operands):
    *terms, b, wants_least = operands
    a, b = sum(map(r.word, terms)) & WORD, _integer(r, flags, b)
    a = a if "U32" in flags else signed(a)
    result = np.where(r.flag(wants_least) == (a < b), a, b)
    return np.maximum(result, 0) if "RELU" in flags else result


def _rounded(flags, a, b):
    """The float32 of a + b, rounded once."""
    total = a + b
    lost = np.nan_to_num((a - (total - (total - a))) + (b - (total - a)))
    # An odd last bit stands for what float64 lost, and is far below float32's.
    is_even = total.view(np.int64) & 1 == 0
    total = np.where((lost != 0) & is_even, np.nextafter(total, lost * np.inf), total)
    result = total.astype(np.float32)
    goals = {"RP": np.inf, "RM": -np.inf, "RZ": 0.0}
    for goal in (np.float32(goals[flag]) for flag in flags if flag in goals):
        is_wrong_side = np.where(total < goal, result < total, result > total)
        result = np.where(is_wrong_side, np.nextafter(result, goal), result)
    return to_bits(np.where(result > 0, np.minimum(result, 1), 0) if "SAT" in flags else result)


def _extreme(r, flags, values, wants_least):
    least, most = (np.minimum, np.maximum) if "NAN" in flags else (np.fmin, np.fmax)
    return np.where(r.flag(wants_least), least.reduce(values), most.reduce(values))


def _pairwise(flags, compute):
    dtype = half_type(flags)
    low, high = (to_bits(compute(dtype, half), dtype) for half in (0, 1))
    return low | high << 16


def hmnmx2(r, flags, out, *operands):
    *sources, wants_least = operands
    return _pairwise(
        flags, lambda *half: _extreme(r, flags, [r.real(x, *half) for x in sources], wants_least)
    )


def hfma2(r, flags, out, a, b, *c):
    # An immediate is two operands, the high half first.
    return _pairwise(
        flags,
        lambda t, half: r.real(a, t, half) * r.real(b, t, half) + r.real(c[half - 1], t, half),
    )


def f2fp(r, flags, out, high, low=None, merged=None):
    if "UNPACK_B" in flags:
        codes = r.word(high.removesuffix(".H1")) >> 16 * high.endswith(".H1")
        return _pairwise(
            flags, lambda _, half: (codes >> 8 * half).astype("u1").view(_FP8[flags[1]]).astype("f")
        )
    if "SATFINITE" not in flags:
        return _pairwise(flags, lambda _, half: r.real((low, high)[half]))
    dtype = _FP8[flags[1]]
    most = float(ml_dtypes.finfo(dtype).max)
    first, second = (to_bits(r.real(each).clip(-most, most), dtype) for each in (low, high))
    return first | second << 8 | r.word(merged) << 16


def i2f(r, flags, out, a):
    if "U64" in flags:
        return _rounded(flags, (r.wide(a) >> 32 & WORD) * 2.0**32, r.word(a) * 1.0)
    return _rounded(flags, _integer(r, flags, a) * 1.0, 0.0)


def f2i(r, flags, out, a):
    if "FLOOR" in flags:
        return np.floor(np.nan_to_num(r.real(a))).clip(-(2**31), 2**31 - 1).astype(np.int64)
    whole = np.nan_to_num(r.real(a)).clip(0, 2.0**64 - 2048).astype(np.uint64)
    return r.set_wide(out, whole.view(np.int64)) if "U64" in flags else np.minimum(whole, WORD)


def fchk(r, flags, out, a, b):
    """Whether a division takes its slow path. The real bounds are not public."""
    sizes = abs(np.array([r.real(a), r.real(b)]))
    return ~((sizes > 2.0**-50) & (sizes < 2.0**50)).all(0)


def shfl(r, flags, _, out, a, lane, __):
    assert r.active.all(), "a shuffle that some lanes miss"
    r.set(out, r.word(a)[(r.word(lane) ^ LANES * (flags[0] == "BFLY")) % 32])


def vote(r, flags, *operands):
    *ballot, out, source = operands
    votes = r.flag(source)[r.active]
    for register in ballot:
        r.set(register, (1 << LANES[r.active][votes]).sum())
    r.set(out, votes.all() if flags[0] == "ALL" else votes.any())


def p2r(r, flags, out, _, base, mask):
    bits = sum(r.flag(f"P{number}").astype(int) << number for number in range(7))
    shift = 8 * int(flags[0][1]) if flags else 0
    return r.word(base) & ~(r.word(mask) << shift) | (bits & r.word(mask)) << shift


def r2p(r, flags, _, source, mask):
    name, _, byte = source.partition(".B")
    for number in range(7):
        if int(mask, 0) >> number & 1:
            r.set(f"P{number}", r.word(name) >> 8 * int(byte or 0) + number & 1)


OPERATIONS = {
    **{each.__name__.upper(): each for each in (iadd3, imad, lea, shf, lop3, prmt, isetp, fsetp)},
    **{each.__name__.upper(): each for each in (hfma2, f2fp, f2i, fchk, shfl, p2r, r2p)},
    **dict.fromkeys(("VIMNMX", "VIADDMNMX"), vimnmx),
    **dict.fromkeys(("HMNMX2", "VHMNMX"), hmnmx2),
    **dict.fromkeys(("I2F", "I2FP"), i2f),
    **dict.fromkeys(("VOTE", "VOTEU"), vote),
    **dict.fromkeys(("MOV", "R2UR"), lambda r, f, out, a: r.word(a)),
    "CS2R": lambda r, f, out, a: r.set_wide(out, r.word(a)),
    "VIADD": lambda r, f, out, a, b: r.word(a) + r.word(b),
    "IABS": lambda r, f, out, a: abs(signed(r.word(a))),
    "FLO": lambda r, f, out, a: np.frexp(r.word(a))[1] - 1,
    "SEL": lambda r, f, out, a, b, p: np.where(r.flag(p), r.word(a), r.word(b)),
    "FSEL": lambda r, f, out, a, b, p: to_bits(np.where(r.flag(p), r.real(a), r.real(b))),
    "PLOP3": lambda r, f, out, _, a, b, c, table, __: _look_up(table, *map(r.flag, (a, b, c))),
    "REDUX": lambda r, f, out, a: (signed if "S32" in f else abs)(r.word(a))[r.active].max(),
    "FADD": lambda r, f, out, a, b: _rounded(f, r.real(a), r.real(b)),
    "FMUL": lambda r, f, out, a, b: _rounded(f, r.real(a) * r.real(b), -0.0),
    "FFMA": lambda r, f, out, a, b, c: _rounded(f, r.real(a) * r.real(b), r.real(c)),
    "FMNMX": lambda r, f, out, a, b, p: to_bits(_extreme(r, f, [r.real(a), r.real(b)], p)),
    "HADD2": lambda r, f, out, a, b: to_bits(r.real(a, np.float16) + r.real(b, np.float16)),
    "MUFU": lambda r, f, out, a: to_bits(r.real(a) ** {"RCP": -1, "RSQ": -0.5}[f[0]]),
}
