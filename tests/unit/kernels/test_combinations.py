"""Elements, rules and block shapes beyond the format table's."""

import itertools

import pytest
import torch

from fp8comm import _C
from fp8comm.kernels import Segment, Table
from tests.unit.kernels.cases import Unlisted, check_combinations, documented_combinations

DOCUMENTED = list(documented_combinations())
EXTENTS = (0, 1, 2, 3, 4, 8, 16, 32, 48, 64, 128, 256)


def python_table(fmt):
    return Table(fmt, torch.float32, torch.float32, (Segment(1, 32, 1),))


def native_table(fmt):
    element = getattr(_C.Element, fmt.element, _C.Element(15))
    options = False, False, False, _C.DType.float32, _C.DType.float32
    codec = _C.Codec(element, getattr(_C.Rule, fmt.rule), fmt.block_rows, fmt.block_cols, *options)
    return _C.Table(codec, [Segment(1, 32, 1)], [(0, 0)])


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_the_documented_combinations_match_the_reference(device, step):
    assert len(DOCUMENTED) == 7 * 26 + 2 * (6 + 2) + 5
    check_combinations(DOCUMENTED[::step], device)


@pytest.mark.parametrize("make_table", [python_table, native_table])
def test_no_other_combination_gets_a_table(make_table):
    elements = "e4m3", "e5m2", "e2m1", "int2", "int4", "int6", "int8", "cubic", "e3m4"
    rules = "float", "bf16", "mx", "nv", "hadamard", "none"
    accepted = set()
    for fields in itertools.product(elements, EXTENTS, EXTENTS, rules):
        fmt = Unlisted("unlisted", *fields)
        try:
            make_table(fmt)
            accepted.add(fmt)
        except ValueError as error:
            assert "no kernel takes element" in str(error)
    assert accepted == set(DOCUMENTED)
