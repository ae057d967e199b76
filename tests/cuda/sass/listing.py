"""The machine code inside the built module, as cuobjdump shows it."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

import fp8comm
from fp8comm import _C
from tests.cuda.toolkit import find, lacking, output_of

_TEMPLATE_ARGUMENTS = {
    "Element": ("e4m3", "e5m2", "e2m1", "int8", "exact", "int2", "int4", "int6", "cubic"),
    "Rule": ("float", "mx", "nv", "none", "hadamard", "bf16"),
    "DType": ("float32", "float16", "bfloat16"),
    "Visit": ("clear", "scale"),
}
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/ +(?:@(\S+) )?([\w.]+)(.*?);")


class Instruction(NamedTuple):
    guard: str
    opcode: str
    operands: list[str]


def cuobjdump(*arguments):
    if _C.cuda is None:
        lacking("a build with CUDA")
    # Not `_C.__file__`, which may be the shim.
    module = next(Path(fp8comm.__file__).parent.glob("_C*.so"))
    folder = Path(find("nvdisasm")).parent
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "LD_PRELOAD": ""}
    return output_of(find("cuobjdump"), *arguments, module, env=environment)


def short_name(symbol):
    """Such as "pack_aligned e4m3 mx bfloat16"."""
    words = [re.search(r"\d([a-z_]+)_kernel", symbol)[1]]
    for kind, number in re.findall(r"(Element|Rule|DType|Visit)E(\d)E", symbol):
        words.append(_TEMPLATE_ARGUMENTS[kind][int(number)])
    words += [f"{bits} bits" for bits in re.findall(r"ILi([1-8])E", symbol)]
    return " ".join(words) + " with extras" * ("Lb1" in symbol)


@functools.cache
def symbols():
    found = re.findall(r"Function (\S+):", cuobjdump("-res-usage"))
    return {short_name(symbol): symbol for symbol in found}


@functools.cache
def disassemble(architecture, names=()):
    """The text of each of these kernels, or of all. Picking some takes a second for each."""
    chosen = ("--function", ",".join(symbols()[name] for name in names)) if names else ()
    listing = cuobjdump("-sass", "--gpu-architecture", f"sm_{architecture}", *chosen)
    return {short_name(text[: text.index("\n")]): text for text in listing.split("Function : ")[1:]}


@functools.cache
def parse(text):
    return [
        Instruction(guard or "PT", opcode, operands.replace(".reuse", "").replace(",", " ").split())
        for guard, opcode, operands in _INSTRUCTION.findall(text)
    ]
