"""Bugs to plant in a copy of csrc/cuda, each with a launch that meets it and what must be said."""

import shutil
from typing import NamedTuple

from tests.cuda.toolkit import ROOT


class Bug(NamedTuple):
    file: str
    line: str  # Occurs once, and has the expression that is right between « and ».
    wrong: str
    launch: tuple[str, str, tuple[int, int]]
    symptom: str


RAGGED, WIDE, ALIGNED, TILE = (3, 41), (8, 264), (3, 256), (128, 128)
BUGS = {
    "read past the end": Bug(
        "staging.cuh",
        "words[i] = «rect.holds(at)» ?",
        "at >> rect.log_pitch < rect.rows",
        ("pack", "mxfp8", RAGGED),
        "AddressSanitizer: use-after-poison",
    ),
    "write past the end": Bug(
        "staging.cuh",
        "if («rect.holds(at)») *rect.find",
        "rect.column(at) < rect.width",
        ("unpack", "mxfp8", RAGGED),
        "AddressSanitizer",
    ),
    "too little shared memory": Bug(
        "kernels.cu",
        "<< log_warps) + «kAmaxBytes»;",
        "0",
        ("pack", "fp8_tile", TILE),
        "AddressSanitizer: use-after-poison",
    ),
    "misaligned load": Bug(
        "staging.cuh",
        "return «(reinterpret_cast<uintptr_t>(start) | width | steps)» %",
        "uintptr_t{0}",
        ("pack", "mxfp8", RAGGED),
        "misaligned copy",
    ),
    "misaligned store": Bug(
        "staging.cuh",
        "} else if («rect.is_made_of<uint32_t>()») {\n    store_words",
        "true",
        ("unpack", "mxfp8", RAGGED),
        "runtime error: .* misaligned address",
    ),
    "shuffle with the wrong lane": Bug(
        "warp.cuh",
        "__shfl_xor_sync(kAllLanes, value, «bits & -bits»)",
        "2 * (bits & -bits)",
        ("pack", "mxfp8", WIDE),
        "bytes of message differ",
    ),
    "shuffle that some lanes miss": Bug(
        "warp.cuh",
        "for (; «bits != 0»;",
        "lane() < 31 && bits != 0",
        ("pack", "mxfp8", WIDE),
        "lanes wait at different places",
    ),
    "missing block barrier": Bug(
        "pack.cuh",
        "= own;\n  «__syncthreads()»;",
        "void()",
        ("pack", "fp8_tile", TILE),
        "race with a (read|write)",
    ),
    "missing warp barrier": Bug(
        "staging.cuh",
        "Stage stage) {\n  «__syncwarp()»;",
        "void()",
        ("unpack", "mxfp8", WIDE),
        "race with a (read|write)",
    ),
    "copy that is not awaited": Bug(
        "staging.cuh",
        "__pipeline_wait_prior(«kPending»)",
        "kPending + 1",
        ("unpack", "mxfp8", WIDE),
        "race with a copy",
    ),
    "aligned store past the end": Bug(
        "aligned_unpack.cuh",
        "if («round * kRoundSlots < reach_»)",
        "true",
        ("unpack", "mxfp8", ALIGNED),
        "AddressSanitizer",
    ),
    "aligned output without its barrier": Bug(
        "aligned_unpack.cuh",
        "void flush() {\n    «__syncwarp()»;",
        "void()",
        ("unpack", "mxfp8", ALIGNED),
        "race with a (read|write)",
    ),
    "grid one block short": Bug(
        "kernels.cu",
        "(patches + «patches_per_block - 1»)",
        "0u",
        ("pack", "mxfp8", (5, 2048)),
        "bytes of message differ",
    ),
}


def plant(csrc):
    """Copy the source to `csrc`. The shim's `planted_bug`, from 1, then switches one bug on."""
    shutil.copytree(ROOT / "csrc", csrc)
    for number, bug in enumerate(BUGS.values(), 1):
        path = csrc / "cuda" / bug.file
        before, right, after = bug.line.replace("»", "«").split("«")
        text = path.read_text()
        assert text.count(before + right + after) == 1, f"{bug.file} no longer has {bug.line}"
        either = f"(shim_state.planted_bug == {number} ? ({bug.wrong}) : ({right}))"
        path.write_text(text.replace(before + right + after, before + either + after))
