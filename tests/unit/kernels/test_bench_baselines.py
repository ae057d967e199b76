"""The parts of `bench kernels` that need torchao, matplotlib or a compiler at run time."""

import json

import pytest

from fp8comm.formats import FORMAT_NAMES
from tests.unit.storage.helpers import ROTATED


def formats_with(baseline, path):
    results = json.loads(path.read_text())["results"]
    return {result["format"] for result in results if f"{baseline}_times_native" in result}


def test_torchao_is_compared_wherever_it_has_the_format_and_plotted(bench, tmp_path):
    results, plot = tmp_path / "out.json", tmp_path / "out.svg"
    assert bench("torchao", "--json", results, "--plot", plot) == 0
    only_ours = {"int8_cubic", "nvfp4_tile", "exact", *ROTATED}
    assert formats_with("torchao", results) == set(FORMAT_NAMES) - only_ours
    assert all(label in plot.read_text() for label in ("torchao", "nvfp4_tile", "reduce"))


@pytest.mark.slow
def test_the_reference_compiles_for_every_format(bench, tmp_path):
    assert bench("compiled", "--json", tmp_path / "out.json") == 0
    assert formats_with("compiled", tmp_path / "out.json") == set(FORMAT_NAMES) - {"exact"}
