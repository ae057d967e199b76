"""Models of the sm_90 instructions that touch only registers, as far as the kernels use them.

Each takes the registers, the opcode's modifiers and the operands, of which results come first.
"""

import functools
import itertools
import operator

import ml_dtypes
import numpy as np

from tests.cuda.sass.registers import LANES, WORD, half_type, immediate, is_any, signed, to_bits
from tests.cuda.sass.syntax import PREDICATE, UnmodelledError

_FP8 = {"E4M3": ml_dtypes.float8_e4m3fn, "E5M2": ml_dtypes.float8_e5m2}
_COMPARISONS = ("LT", "LE", "EQ", "NE", "GE", "GT")
_ROUNDING_GOALS = {"RP": np.inf, "RM": -np.inf, "RZ": 0.0}
_BYTES = np.arange(4)[:, None]

# Integers.


def _leading_predicates(operands):
    predicates = list(itertools.takewhile(lambda operand: operand.looks_like(PREDICATE), operands))
    return predicates, operands[len(predicates) :]


def _split_carries(operands, count):
    """Splits off the last `count` operands, which are carries that come in."""
    return operands[: len(operands) - count], operands[len(operands) - count :]


def _add(r, out, terms, carries_out, carries_in):
    total = functools.reduce(operator.add, terms)
    for carry in carries_in:
        total = total + r.flag(carry).astype(int)
    for index, carry in enumerate(carries_out):
        r.set_flag(carry, total >> 32 > index)
    r.set(out, total)


def _as_integer(word, is_unsigned):
    return word & WORD if is_unsigned else signed(word)


def iadd3(r, modifiers, out, *operands):
    carries_out, sources = _leading_predicates(operands)
    (a, b, c), carries_in = _split_carries(sources, 2 if modifiers.take("X") else 0)
    _add(r, out, map(r.word, (a, b, c)), carries_out, carries_in)


def imad(r, modifiers, out, *operands):
    # MOV, SHL and IADD only name what the operands make of a multiplication.
    kind, is_unsigned = modifiers.take("WIDE", "HI", "MOV", "SHL", "IADD"), modifiers.take("U32")
    carries_out, sources = _leading_predicates(operands)
    (a, b, c), carries_in = _split_carries(sources, 1 if modifiers.take("X") else 0)
    product = _as_integer(r.word(a), is_unsigned) * _as_integer(r.word(b), is_unsigned)
    if kind not in ("WIDE", "HI"):
        return _add(r, out, (product, r.word(c)), (), carries_in)
    total = product + r.wide(c) + sum(r.flag(carry) for carry in carries_in)
    if carries_out and not carries_in:
        r.set_flag(carries_out[0], total.view(np.uint64) < product.view(np.uint64))
    return r.set(out, total >> 32) if kind == "HI" else r.set_wide(out, total)


def lea(r, modifiers, out, *operands):
    is_high = modifiers.take("HI") is not None
    carries_out, sources = _leading_predicates(operands)
    sources, carries_in = _split_carries(sources, 1 if modifiers.take("X") else 0)
    if is_high and not modifiers.take("SX32"):
        low, b, high, count = sources
        a = r.word(low) & WORD | r.word(high) << 32
    else:
        low, b, count = sources
        a = signed(r.word(low))
    shifted = a << immediate(count) >> 32 * is_high & WORD
    _add(r, out, (shifted, r.word(b)), carries_out, carries_in)


def shf(r, modifiers, out, low, count, high):
    direction, wraps = modifiers.need("L", "R"), modifiers.take("W")
    kind = modifiers.need("U32", "S32", "U64", "S64")
    bits = int(kind[1:])
    count = r.word(count) % bits if wraps else np.minimum(r.word(count), min(bits, 63))
    both = r.word(low) | r.word(high) << 32
    if direction == "R" and kind[0] == "U":
        both, count = both.view(np.uint64), count.view(np.uint64)
    shifted = (both << count if direction == "L" else both >> count).view(np.int64)
    r.set(out, shifted >> 32 if modifiers.take("HI") else shifted)


@functools.cache
def _products(table):
    """A truth table of (a, b, c) as an exclusive or of products. Each lists its factors' places."""
    return [
        [place for place in range(3) if row & 4 >> place]
        for row in range(8)
        if sum(table >> part & 1 for part in range(8) if part & row == part) % 2
    ]


def _look_up(table, *inputs):
    result = zeros = inputs[0] ^ inputs[0]
    for places in _products(table):
        factors = [inputs[place] for place in places] or [~zeros]
        result = result ^ functools.reduce(operator.and_, factors)
    return result


def lop3(r, modifiers, *operands):
    """A predicate result says whether the word is not zero, or else the last operand holds."""
    modifiers.need("LUT")
    predicates, (out, a, b, c, table, other) = _leading_predicates(operands)
    result = _look_up(immediate(table), r.word(a), r.word(b), r.word(c)) & WORD
    if predicates:
        r.set_flag(predicates[0], (result != 0) | r.flag(other))
    else:
        other.read("!U?PT")
    r.set(out, result)


def plop3(r, modifiers, out, second_out, a, b, c, table, second_table):
    modifiers.need("LUT")
    flags = [*map(r.flag, (a, b, c))]
    first, second = (_look_up(immediate(bits), *flags) for bits in (table, second_table))
    r.set_flag(out, first)
    r.set_flag(second_out, second)


def prmt(r, modifiers, out, low, selectors, high):
    both, selector = r.word(low) | r.word(high) << 32, r.word(selectors) >> 4 * _BYTES
    byte = both >> 8 * (selector & 7) & 0xFF
    r.set(out, (np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * _BYTES).sum(0))


def _combination(modifiers):
    return {"AND": operator.and_, "OR": operator.or_}[modifiers.need("AND", "OR")]


def isetp(r, modifiers, out, second_out, a, b, other, *low_words):
    compare, is_unsigned = modifiers.need(*_COMPARISONS), modifiers.take("U32")
    combine = _combination(modifiers)
    second_out.read("U?PT")
    a, b = _as_integer(r.word(a), is_unsigned), _as_integer(r.word(b), is_unsigned)
    result = getattr(operator, compare.lower())(a, b)
    if modifiers.take("EX"):
        result = np.where(a == b, r.flag(*low_words), result)
    r.set_flag(out, combine(result, r.flag(other)))


def _integer_extreme(r, modifiers, out, first, b, wants_least):
    is_unsigned = modifiers.take("U32")
    a, b = _as_integer(first, is_unsigned), _as_integer(r.word(b), is_unsigned)
    result = np.where(r.flag(wants_least) == (a < b), a, b)
    r.set(out, np.maximum(result, 0) if modifiers.take("RELU") else result)


def vimnmx(r, modifiers, out, a, b, wants_least):
    _integer_extreme(r, modifiers, out, r.word(a), b, wants_least)


def viaddmnmx(r, modifiers, out, a, addend, b, wants_least):
    _integer_extreme(r, modifiers, out, r.word(a) + r.word(addend), b, wants_least)


def flo(r, modifiers, out, a):
    modifiers.need("U32")
    r.set(out, np.frexp(r.word(a))[1] - 1)


def cs2r(r, modifiers, out, source):
    source.read("SRZ")
    r.set(out, 0, 0)


def p2r(r, modifiers, out, predicates, base, mask):
    predicates.read("PR")
    bits = sum(r.named_flag(f"P{number}").astype(int) << number for number in range(7))
    shift, mask = 8 * int((modifiers.take("B1", "B2", "B3") or "B0")[1]), immediate(mask)
    r.set(out, r.word(base) & ~(mask << shift) | (bits & mask) << shift)


def r2p(r, modifiers, predicates, source, mask):
    predicates.read("PR")
    bits, mask = r.part(source, 8), immediate(mask)
    for number in range(7):
        if mask >> number & 1:
            r.set_named_flag(f"P{number}", bits >> number & 1)


# Floats.


def _flushed(values, flushes=True):
    return np.where(abs(values) < 2.0**-126, values * 0, values) if flushes else values


def _rounded(a, b, rounding):
    """The float32 of a + b, rounded once."""
    total = -(-a - b) if rounding == "RM" else a + b  # Downwards, x - x is -0.
    part = total - a
    lost = (a - (total - part)) + (b - part)
    if is_any(is_inexact := abs(lost) > 0):
        # An odd last bit stands for what float64 lost, and is far below float32's.
        is_even = total.view(np.int64) & 1 == 0
        total = np.where(is_inexact & is_even, np.nextafter(total, lost * np.inf), total)
    result = total.astype(np.float32)
    if rounding is None:
        return result
    goal = np.float32(_ROUNDING_GOALS[rounding])
    is_wrong_side = np.where(total < goal, result < total, result > total)
    return np.where(is_wrong_side, np.nextafter(result, goal), result)


def _sum_of(terms):
    """The model of an instruction that rounds the sum of the two values of `terms(*sources)`."""

    def model(r, modifiers, out, *sources):
        flushes, rounding = modifiers.take("FTZ"), modifiers.take(*_ROUNDING_GOALS)
        values = (_flushed(r.real(source), flushes) for source in sources)
        result = _flushed(_rounded(*terms(*values), rounding), flushes)
        if modifiers.take("SAT"):
            result = np.where(result > 0, np.minimum(result, 1), 0)
        r.set(out, to_bits(result))

    return model


def fsetp(r, modifiers, out, second_out, a, b, other):
    compare = modifiers.need(*_COMPARISONS, *(name + "U" for name in _COMPARISONS))
    flushes, combine = modifiers.take("FTZ"), _combination(modifiers)
    second_out.read("PT")
    a, b = _flushed(r.real(a), flushes), _flushed(r.real(b), flushes)
    ordered = getattr(operator, compare[:2].lower())(a, b)
    result = np.where(np.isnan(a) | np.isnan(b), compare.endswith("U"), ordered)
    r.set_flag(out, combine(result, r.flag(other)))


def _extreme(values, wants_least, keeps_nan):
    least, most = (np.minimum, np.maximum) if keeps_nan else (np.fmin, np.fmax)
    return np.where(wants_least, functools.reduce(least, values), functools.reduce(most, values))


def fmnmx(r, modifiers, out, a, b, wants_least):
    values = [r.real(a), r.real(b)]
    r.set(out, to_bits(_extreme(values, r.flag(wants_least), modifiers.take("NAN"))))


def _pair(dtype, low, high):
    return to_bits(low, dtype) | to_bits(high, dtype) << 16


def _pairwise_extreme(r, modifiers, out, sources, wants_least):
    dtype, keeps_nan = half_type(modifiers.take("BF16_V2")), modifiers.take("NAN")
    halves = ([r.real(source, dtype, half) for source in sources] for half in (0, 1))
    r.set(out, _pair(dtype, *(_extreme(half, r.flag(wants_least), keeps_nan) for half in halves)))


def hmnmx2(r, modifiers, out, a, b, wants_least):
    _pairwise_extreme(r, modifiers, out, (a, b), wants_least)


def vhmnmx(r, modifiers, out, a, b, c, wants_least):
    _pairwise_extreme(r, modifiers, out, (a, b, c), wants_least)


def hfma2(r, modifiers, out, a, b, c, *low_c):
    modifiers.take("MMA")  # It only names the unit that runs it.
    dtype = half_type(modifiers.take("BF16_V2"))
    # An immediate is two operands, the high half first.
    addends = (low_c[0] if low_c and not c.looks_like(".*R.*") else c), c
    halves = (
        r.real(a, dtype, half) * r.real(b, dtype, half) + r.real(addends[half], dtype, half)
        for half in (0, 1)
    )
    r.set(out, _pair(dtype, *halves))


def hadd2(r, modifiers, out, a, b):
    if modifiers.take("F32"):
        return r.set(out, to_bits(r.real(a, np.float16) + r.real(b, np.float16)))
    halves = (r.real(a, np.float16, half) + r.real(b, np.float16, half) for half in (0, 1))
    return r.set(out, _pair(np.float16, *halves))


def f2fp(r, modifiers, out, *sources):
    if modifiers.take("SATFINITE"):
        dtype, (high, low, merged) = _FP8[modifiers.need(*_FP8)], sources
        modifiers.need_all("F32.PACK_AB_MERGE_C")
        most = float(ml_dtypes.finfo(dtype).max)
        first, second = (to_bits(r.real(one).clip(-most, most), dtype) for one in (low, high))
        return r.set(out, first | second << 8 | r.word(merged) << 16)
    dtype = half_type(modifiers.need("F16", "BF16") == "BF16")
    if fp8 := modifiers.take(*_FP8):
        modifiers.need("UNPACK_B")
        codes = r.part(*sources, 16)
        halves = ((codes >> 8 * half).astype("u1").view(_FP8[fp8]).astype("f") for half in (0, 1))
        return r.set(out, _pair(dtype, *halves))
    modifiers.need_all("F32.PACK_AB")
    high, low = sources
    return r.set(out, _pair(dtype, r.real(low), r.real(high)))


def i2f(r, modifiers, out, a):
    kind = modifiers.take("S8", "U8", "S16", "U16", "S32", "U32", "U64") or "S32"
    bits = int(kind[1:])
    word = r.wide(a) if bits == 64 else r.word(a) & WORD if bits == 32 else r.part(a, bits)
    low = signed(word, bits) if kind[0] == "S" else word & WORD
    high = (word >> 32 & WORD) * 2.0**32
    r.set(out, to_bits(_rounded(high, low * 1.0, modifiers.take("RP", "RZ"))))


def i2fp(r, modifiers, out, a):
    modifiers.need("F32")
    i2f(r, modifiers, out, a)


def f2i(r, modifiers, out, a):
    values, kind = _flushed(r.real(a), modifiers.take("FTZ")), modifiers.take("U32", "U64")
    whole = {"TRUNC": np.trunc, "FLOOR": np.floor}[modifiers.need("TRUNC", "FLOOR")]
    if not modifiers.take("NTZ") and np.isnan(values[r.active]).any():  # NaN to zero.
        raise UnmodelledError("what NaN becomes is not known")
    least, most = {None: (-(2**31), 2**31 - 1), "U32": (0, WORD), "U64": (0, 2.0**64 - 2048)}[kind]
    result = whole(np.nan_to_num(values)).clip(least, most)
    if kind == "U64":
        return r.set_wide(out, result.astype(np.uint64).view(np.int64))
    return r.set(out, result)


def fchk(r, modifiers, out, a, b):
    """Whether a division takes its slow path. The real bounds are not public."""
    sizes = abs(np.array([r.real(a), r.real(b)]))
    r.set_flag(out, ~((sizes > 2.0**-50) & (sizes < 2.0**50)).all(0))


def mufu(r, modifiers, out, a):
    functions = {
        "RCP": lambda value: value**-1,
        "RSQ": lambda value: value**-0.5,
        "LG2": lambda value: np.log2(value) + r.log2_error,
        "EX2": lambda value: np.exp2(value) * (1 + r.exp2_error),
    }
    r.set(out, to_bits(_flushed(functions[modifiers.need(*functions)](_flushed(r.real(a))))))


# Across lanes.


def shfl(r, modifiers, is_in_range, out, a, lane, last_lane):
    assert r.active.all() or not r.active.any(), "a shuffle that some lanes miss"
    is_in_range.read("PT")
    last_lane.read("0x1f")
    is_relative = modifiers.need("IDX", "BFLY") == "BFLY"
    r.set(out, r.word(a)[(r.word(lane) ^ LANES * is_relative) % 32])


def vote(r, modifiers, *operands):
    *ballot, out, source = operands
    votes = r.flag(source)[r.active]
    if ballot:
        r.set(ballot[0], (1 << LANES[r.active][votes]).sum())
    r.set_flag(out, votes.all() if modifiers.need("ALL", "ANY") == "ALL" else votes.any())


def redux(r, modifiers, out, a):
    modifiers.need("MAX")
    values = _as_integer(r.word(a), is_unsigned=not modifiers.take("S32"))
    r.set(out, values.max(where=r.active, initial=-(2**31)))


_NAMED = (
    *(iadd3, imad, lea, shf, lop3, plop3, prmt, isetp, vimnmx, viaddmnmx, flo, cs2r, p2r, r2p),
    *(fsetp, fmnmx, hmnmx2, vhmnmx, hfma2, hadd2, f2fp, i2f, i2fp, f2i, fchk, mufu),
    *(shfl, vote, redux),
)
MODELS = {
    **{model.__name__.upper(): model for model in _NAMED},
    **dict.fromkeys(("MOV", "R2UR"), lambda r, _, out, a: r.set(out, r.word(a))),
    "VOTEU": vote,
    "VIADD": lambda r, _, out, a, b: r.set(out, r.word(a) + r.word(b)),
    "IABS": lambda r, _, out, a: r.set(out, abs(signed(r.word(a)))),
    "SEL": lambda r, _, out, a, b, p: r.set(out, np.where(r.flag(p), r.word(a), r.word(b))),
    "FSEL": lambda r, _, out, a, b, p: r.set(
        out, to_bits(np.where(r.flag(p), r.real(a), r.real(b)))
    ),
    "FADD": _sum_of(lambda a, b: (a, b)),
    "FMUL": _sum_of(lambda a, b: (a * b, np.copysign(0.0, a * b))),
    "FFMA": _sum_of(lambda a, b, c: (a * b, c)),
}
# These have twins that work on the registers which a warp's lanes share.
_UNIFORM = ("IADD3", "IMAD", "LEA", "SHF", "LOP3", "PLOP3", "PRMT", "ISETP", "FLO", "MOV", "SEL")
MODELS |= {f"U{name}": MODELS[name] for name in _UNIFORM}
