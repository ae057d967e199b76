"""The interpreter of machine code models each part of an instruction, or refuses it."""

import itertools
import re

import numpy as np
import pytest

from fp8comm import _C
from tests.cuda.sass import arithmetic, grid, listing
from tests.cuda.sass.registers import LANES, to_bits
from tests.cuda.sass.syntax import Operand, UnmodelledError

# These take no table, and are never interpreted.
OTHER_KERNELS = r"columns|transpose|swizzle|changes|records|compare_rows|snapshot"


def new_warp(**errors):
    return grid.Warp(grid.Launch((1, 1), 32, 0, 0, **errors), (0, 0), np.zeros(0, np.uint8), 0)


def after(text, errors=None, **given):
    """The registers once an instruction has run on the given ones."""
    warp = new_warp(**errors or {})
    for name, values in given.items():
        write = warp.registers.set_flag if name[0] == "P" else warp.registers.set
        write(Operand(name), values)
    (instruction,) = listing.parse(f"/*0000*/ {text};")
    with np.errstate(all="ignore"):
        warp.execute(instruction)
    return warp.registers


def is_accepted(instruction):
    warp = new_warp()
    warp.registers.active[:] = False
    try:
        with np.errstate(all="ignore"):
            warp.execute(instruction)
    except UnmodelledError:
        return False
    return True


def bits(value):
    return to_bits(np.array([value], np.float64))[0]


@pytest.fixture(scope="module")
def forms():
    """One instruction of the built kernels for each opcode and each kind of operands."""
    listing.cuobjdump("--list-elf")
    if 90 not in _C.cuda.architectures() or _C.cuda.runtime_version() != 13000:
        pytest.skip("the interpreter knows CUDA 13.0's instructions for sm_90")
    texts = [t for name, t in listing.disassemble(90).items() if not re.search(OTHER_KERNELS, name)]
    distinct = {
        (opcode, " ".join(operands)): listing.Instruction("PT", opcode, operands)
        for _, opcode, operands in itertools.chain(*map(listing.parse, texts))
    }
    numbers = re.compile(r"0x\w+|(?<![BH\d])\d[\d.e+-]*")
    by_form = {(opcode, numbers.sub("0", text)): one for (opcode, text), one in distinct.items()}
    assert len(by_form) > 300
    return list(by_form.values())


def test_every_instruction_of_the_built_kernels_is_modelled(forms):
    assert [form for form in forms if not is_accepted(form)] == []


def test_a_further_operand_or_modifier_is_refused_on_every_instruction(forms):
    def changed(form):
        opcode, operands = form.opcode.split("."), form.operands
        for place in range(1, len(opcode) + 1):
            yield form._replace(opcode=".".join([*opcode[:place], "NEW", *opcode[place:]]))
        for place, operand in enumerate(operands):
            for unknown in (f"{operand}.NEW", f"%{operand}"):
                yield form._replace(operands=[*operands[:place], unknown, *operands[place + 1 :]])
        for further in ("P1", "R1", "0x1"):
            yield form._replace(operands=[*operands, further])

    assert [one for form in forms for one in changed(form) if is_accepted(one)] == []


def test_a_model_cannot_ignore_an_operand(monkeypatch):
    monkeypatch.setitem(arithmetic.MODELS, "SEL", lambda r, _, out, a, b, p: r.set(out, r.word(a)))
    with pytest.raises(UnmodelledError, match=r"`SEL R0, R1, R2, P0`: .* ignores \[R2, P0\]"):
        after("SEL R0, R1, R2, P0")


@pytest.mark.parametrize(
    "text",
    [
        "LOP3.LUT R0, R1, R2, RZ, 0xc0, P1",
        "LOP3.LUT.PAND P0, R0, R1, R2, RZ, 0xc0, P1",
        "ISETP.NE.AND P0, P1, R1, R2, PT",
        "ISETP.NE.XOR P0, PT, R1, R2, P1",
        "ISETP.NE.AND P0, PT, R1, R2, PT, P1",
        "FSETP.NE.AND P0, P1, R1, R2, PT",
        "PLOP3.LUT P0, R1, P2, P3, PT, 0x80, 0x8",
        "SHFL.DOWN PT, R0, R1, 0x1, 0x1f",
        "SHFL.BFLY PT, R0, R1, 0x1, 0x101f",
        "SHFL.IDX P0, R0, R1, RZ, 0x1f",
        "REDUX.SUM UR4, R1",
        "IMAD R0, P0, R1, R2, R3",
        "IMAD.WIDE R0, R2, R3, -R4",
        "PRMT.F4E R0, R1, R2, R3",
        "LDS.S8 R0, [R1]",
        "LDC R0, c[0x4][0x0]",
        "LDGSTS.E [R0], desc[UR4][R2.64], P0",
        "BAR.SYNC.DEFER_BLOCKING 0x1",
        "EXIT P0",
        "UFADD UR4, UR5, UR6",
    ],
)
def test_what_has_no_model_is_refused(text):
    assert not is_accepted(*listing.parse(f"/*0000*/ {text};"))


def test_plop3_has_a_table_for_each_output():
    odd, high = LANES % 2 == 1, LANES >= 16
    registers = after("PLOP3.LUT P0, P1, P2, PT, !P0, 0x80, 0xc8", P0=odd, P2=high)
    assert np.array_equal(registers.named_flag("P0"), high & ~odd)
    assert np.array_equal(registers.named_flag("P1"), high | ~odd)


@pytest.mark.parametrize(
    ("last", "holds"), [("!PT", False), ("PT", True), ("P1", LANES >= 16), ("!P1", LANES < 16)]
)
def test_lop3_joins_its_last_predicate_with_whether_the_result_is_not_zero(last, holds):
    registers = after(f"LOP3.LUT P0, R0, R1, 0x3, RZ, 0xc0, {last}", R1=LANES, P1=LANES >= 16)
    assert np.array_equal(registers.named("R0"), LANES % 4)
    assert np.array_equal(registers.named_flag("P0"), (LANES % 4 != 0) | holds)


@pytest.mark.parametrize(
    ("text", "source", "expected"),
    [
        ("I2F.S8 R0, R1", 0x7F80FF01, 1.0),
        ("I2F.S8 R0, R1.B1", 0x7F80FF01, -1.0),
        ("I2F.S8 R0, R1.B2", 0x7F80FF01, -128.0),
        ("I2F.U8 R0, R1.B2", 0x7F80FF01, 128.0),
        ("I2F.U32.RP R0, R1", 2**24 + 1, 2.0**24 + 2),
        ("FADD R0, R1, RZ", 1, 2.0**-149),
        ("FADD.FTZ R0, R1, RZ", 1, 0.0),
        ("FMUL.FTZ R0, R1, -0.5", 1 << 23, -0.0),
        ("FFMA R0, R1, 1, -R1", 1 << 23, 0.0),
        ("FFMA.RM R0, R1, 1, -R1", 1 << 23, -0.0),
        ("MUFU.LG2 R0, R1", 1, -np.inf),
    ],
)
def test_modifiers_and_suffixes_change_the_result(text, source, expected):
    assert after(text, R1=source).named("R0")[0] == bits(expected)


def test_approximate_functions_are_off_by_what_the_launch_says():
    errors = {"log2_error": 0.25, "exp2_error": -0.125}
    assert after("MUFU.LG2 R0, |R1|", errors, R1=bits(-8.0)).named("R0")[0] == bits(3.25)
    assert after("MUFU.EX2 R0, R1", errors, R1=bits(3.0)).named("R0")[0] == bits(7.0)
