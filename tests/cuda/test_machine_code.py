"""Which instructions the built module has, and which it must not have."""

import os
import re

import pytest

from fp8comm import _C
from tests.cuda.sass.listing import cuobjdump, disassemble, parse, short_name, symbols

CODECS = ("e4m3 float", "e4m3 mx", "e5m2 float", "e5m2 mx", "e2m1 mx", "e2m1 nv", "int8 float")
CODECS += ("cubic bf16",)
ELEMENTS = ("e4m3", "e5m2", "e2m1", "int8", "cubic")
GENERAL = {
    *(f"{kernel} {element}" for kernel in ("unpack", "reduce") for element in (*ELEMENTS, "exact")),
    *(f"pack {element}{extras}" for element in ELEMENTS for extras in ("", " with extras")),
    "pack_exact",
    *(f"{kernel}_rotated" for kernel in ("unpack", "reduce")),
    *(f"pack_rotated {bits} bits" for bits in (2, 4, 6, 8)),
    "pack_rotated with extras",
}
ALIGNED = {
    f"{kernel}_aligned {codec} {dtype}{extras}"
    for kernel, extras in (("pack", ""), ("pack", " with extras"), ("unpack", ""), ("reduce", ""))
    for codec in CODECS
    for dtype in ("float32", "float16", "bfloat16")
}
COLUMNS = {
    *(f"pack_columns {element}" for element in ELEMENTS),
    *(f"pack_whole_columns {element}" for element in ELEMENTS[:2]),
    "pack_rotated_columns",
    "transpose",
}
OTHERS = {"amax", "visit_slots clear", "visit_slots scale", "write_shifts", "swizzle", *COLUMNS}
OTHERS |= {"find_changes", "join_records", "apply_changes", "compare_rows", "update_snapshot"}


def opcodes_on(architecture, names=()):
    """For each of these kernels or of all, its instructions' names, one to a line."""
    texts = disassemble(built_for(architecture), tuple(names))
    return {name: "\n".join(each.opcode for each in parse(texts[name])) for name in texts}


@pytest.fixture(scope="module")
def opcodes():
    assert set(symbols()) == GENERAL | ALIGNED | OTHERS
    return opcodes_on(90)


def built_for(architecture):
    if _C.cuda is not None and architecture not in _C.cuda.architectures():
        pytest.skip("this build is for other GPUs")
    return architecture


def using(pattern, opcodes):
    return {name for name, text in opcodes.items() if re.search(pattern, text, re.MULTILINE)}


def test_hot_kernels_load_and_store_16_bytes_at_a_time(opcodes):
    assert using(r"^LDGSTS\..*128$", opcodes) == {*GENERAL, "amax"}
    assert using(r"^LDG\..*128$", opcodes) >= {name for name in ALIGNED if "e2m1" not in name}
    assert {"find_changes", "compare_rows", "update_snapshot"} <= using(r"^LDG\..*128$", opcodes)
    narrow_codes = {name for name in ALIGNED if name.startswith("pack_aligned e2m1")}
    narrow_codes.add("pack_columns e2m1")
    wide = GENERAL | ALIGNED | COLUMNS | {"update_snapshot"}
    assert using(r"^STG\..*128$", opcodes) == wide - narrow_codes


def test_sums_and_losses_are_staged_16_bytes_at_a_time(opcodes):
    # Split, the float32 values of a single chunk would take 16 narrow stores.
    narrow = {name: len(re.findall(r"^STS$", opcodes[name], re.MULTILINE)) for name in GENERAL}
    assert max(narrow.values()) < 16, narrow


def test_stochastic_rounding_needs_no_slow_conversion(opcodes):
    assert using(r"^FRND", opcodes) == set()


def test_software_fp8_has_no_branch_for_each_element(opcodes):
    names = ["pack e4m3", "pack e5m2", "pack_aligned e4m3 mx bfloat16"]
    software = opcodes_on(80, names)
    for name in names:
        assert software[name].count("BRA") < opcodes[name].count("BRA") + 16, name


@pytest.mark.parametrize("architecture", [100, 120])
def test_fp4_is_converted_in_hardware_on_blackwell(architecture):
    packs, decodes = {"pack_aligned e2m1 nv bfloat16"}, {"unpack e2m1"}
    code = opcodes_on(architecture, packs | decodes)
    assert using(r"^F2FP\.SATFINITE\.E2M1", code) == packs
    assert using(r"^F2FP\.F16\.E2M1", code) == decodes


def test_fp8_is_converted_in_hardware(opcodes):
    for element in ("e4m3", "e5m2"):
        packs = {f"pack {element}", f"pack {element} with extras"}
        assert packs <= using(rf"^F2FP\.SATFINITE\.{element.upper()}\.F32", opcodes)
    # An e5m2 code is the high byte of a float16 already.
    assert {"unpack e4m3", "reduce e4m3"} <= using(r"^F2FP\.F16\.E4M3", opcodes)


def test_no_kernel_uses_float64_or_local_memory(opcodes):
    assert using(r"^(DADD|DMUL|DFMA|DSETP|DMNMX)|F64|64H", opcodes) == set()
    assert using(r"^(LDL|STL)", opcodes) == set()


def test_no_wide_access_is_to_a_generic_address(opcodes):
    assert using(r"^(LD|ST)\..*128$", opcodes) == set()


def test_nothing_spills_on_any_architecture():
    usage = re.findall(r"Function (\S+):\n.*STACK:(\d+).*LOCAL:(\d+)", cuobjdump("-res-usage"))
    assert len(usage) == len(GENERAL | ALIGNED | OTHERS) * len(_C.cuda.architectures())
    assert [short_name(symbol) for symbol, *sizes in usage if sizes != ["0", "0"]] == []


def test_the_default_formats_aligned_kernels_take_at_most_128_registers_on_any_architecture():
    usage = re.findall(r"Function (\S+):\n *REG:(\d+)", cuobjdump("-res-usage"))
    named = [(short_name(symbol), int(count)) for symbol, count in usage]
    counts = [(name, count) for name, count in named if "cubic" in name and name in ALIGNED]
    assert len(counts) == 12 * len(_C.cuda.architectures())
    assert [(name, count) for name, count in counts if count > 128] == []


def test_a_build_for_all_has_machine_code_from_ampere_to_consumer_blackwell():
    listed = cuobjdump("--list-elf")
    if os.environ.get("FP8COMM_CUDA_ARCHS") != "all":
        pytest.skip("needs FP8COMM_CUDA_ARCHS=all, as in .ci/run")
    assert set(re.findall(r"sm_(\d+)", listed)) == {"80", "89", "90", "100", "120"}


def test_later_gpus_get_ptx():
    assert f"sm_{max(_C.cuda.architectures())}.ptx" in cuobjdump("--list-ptx")
