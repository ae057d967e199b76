"""The machine code inside the built module, as cuobjdump shows it."""

import os
import re
from pathlib import Path

import pytest

from fp8comm import _C
from tests.cuda.toolkit import find, lacking, output_of

ELEMENTS = ("e4m3", "e5m2", "e2m1", "int8", "exact")
HOT_KERNELS = [
    *(f"{kernel} {element}" for kernel in ("unpack", "reduce") for element in ELEMENTS),
    *(f"pack {element}{extras}" for element in ELEMENTS[:4] for extras in ("", " with extras")),
    "pack_exact",
]


def cuobjdump(*arguments):
    if _C.cuda is None or 90 not in _C.cuda.architectures():
        lacking("a build with CUDA for sm_90")
    path = f"{Path(find('nvdisasm')).parent}:{os.environ['PATH']}"
    return output_of(find("cuobjdump"), *arguments, _C.__file__, env=os.environ | {"PATH": path})


def short_name(symbol):
    kernel, element, extras = re.search(
        r"cuda\d+(\w+?)_kernel(?:ILNS_7ElementE(\d)E(Lb1)?)?", symbol
    ).groups()
    return (
        kernel + (f" {ELEMENTS[int(element)]}" if element else "") + " with extras" * bool(extras)
    )


@pytest.fixture(scope="module")
def opcodes():
    """For each kernel on sm_90, its instructions' names, one to a line."""
    _, *functions = cuobjdump("--dump-sass", "--gpu-architecture", "sm_90").split("Function : ")
    instruction = re.compile(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ )?([\w.]+)")
    found = {short_name(text): "\n".join(instruction.findall(text)) for text in functions}
    assert set(found) == {*HOT_KERNELS, "amax", "visit_slots"}
    return found


def using(pattern, opcodes):
    return {name for name, text in opcodes.items() if re.search(pattern, text, re.MULTILINE)}


def test_hot_kernels_load_and_store_16_bytes_at_a_time(opcodes):
    assert using(r"^LDGSTS\..*128$", opcodes) == {*HOT_KERNELS, "amax"}
    assert using(r"^STG\..*128$", opcodes) == set(HOT_KERNELS)


def test_fp8_is_converted_in_hardware(opcodes):
    for element in ("e4m3", "e5m2"):
        packs = {f"pack {element}", f"pack {element} with extras"}
        assert packs <= using(rf"^F2FP\.SATFINITE\.{element.upper()}\.F32", opcodes)
    # An e5m2 code is the high byte of a float16 already.
    assert {"unpack e4m3", "reduce e4m3"} <= using(r"^F2FP\.F16\.E4M3", opcodes)


def test_no_kernel_uses_float64_or_local_memory(opcodes):
    assert using(r"^(DADD|DMUL|DFMA|DSETP|DMNMX)|F64|64H", opcodes) == set()
    assert using(r"^(LDL|STL)", opcodes) == set()


def test_stages_are_reached_by_shared_memory_instructions(opcodes):
    assert using(r"^(LD|ST)\..*128$", opcodes) == set()


def test_nothing_spills_on_any_architecture():
    usage = re.findall(r"Function (\S+):\n.*STACK:(\d+).*LOCAL:(\d+)", cuobjdump("-res-usage"))
    assert len(usage) == (len(HOT_KERNELS) + 3) * len(_C.cuda.architectures())
    assert [short_name(symbol) for symbol, *sizes in usage if sizes != ["0", "0"]] == []


def test_a_default_build_has_machine_code_from_ampere_to_consumer_blackwell():
    listed = cuobjdump("--list-elf")
    if os.environ.get("FP8COMM_CUDA_ARCHS"):
        pytest.skip("this build is for chosen GPUs")
    assert set(re.findall(r"sm_(\d+)", listed)) == {"80", "89", "90", "100", "120"}


def test_later_gpus_get_ptx():
    assert f"sm_{max(_C.cuda.architectures())}.ptx" in cuobjdump("--list-ptx")
