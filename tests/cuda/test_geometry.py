"""Shapes at which the CUDA launcher changes its plan. They run on the shim, too."""

import itertools

import pytest
import torch

from tests.cuda import cubes
from tests.cuda.launches import case_of, dense_table, with_residual
from tests.unit.kernels.cases import check

KERNELS = ("pack", "unpack", "reduce")
PATCH = 2048


# It loops, since the GPU check's first stage takes only one case of a test.
def test_int8_cubic_rounds_exactly_on_every_path(device):
    for kernel, is_stochastic in itertools.product(cubes.KERNELS, (False, True)):
        check(cubes.near_every_boundary(kernel, is_stochastic), device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("patches", [1, 2, 4, 8, 16, 32])
@pytest.mark.parametrize("extra", [0, 1])
def test_rows_of_a_warp_a_thread_block_and_more(device, patches, extra, dtype):
    check(case_of("pack", dense_table("fp8_row", [(2, patches * PATCH + extra)], dtype)), device)


@pytest.mark.parametrize("kernel", KERNELS)
def test_rows_of_every_kind_share_a_launch(device, kernel):
    shapes = [(3, 5), (1, 17 * PATCH), (3, PATCH + 16), (5, 100), (1, 9 * PATCH), (1, 3 * PATCH)]
    check(case_of(kernel, dense_table("fp8_row", shapes, peers=2)), device)


@pytest.mark.parametrize("name", ["fp8_tile", "nvfp4_tile"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_tiles_that_need_the_most_shared_memory(device, name, has_residual):
    case = case_of("pack", dense_table(name, [(1, 1), (129, 130), (17, 256)], torch.float32))
    check(with_residual(case) if has_residual else case, device)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("peers", [16, 17])
def test_peers_as_arguments_and_in_memory(device, kernel, peers):
    own = 5 if kernel == "reduce" else None
    check(case_of(kernel, dense_table("nvfp4", [(3, 48)], peers=peers, own=own)), device)


@pytest.mark.parametrize("own", [None, 0, 1, 2, 3, 4])
def test_own_piece_at_each_place_in_the_pipeline(device, own):
    check(case_of("reduce", dense_table("mxfp8", [(1, PATCH + 65)], peers=5, own=own)), device)


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_of_many_segments_is_found(device, kernel):
    shapes = [(1 + i % 3, 32 + 97 * (i % 11)) for i in range(37)]
    check(case_of(kernel, dense_table("mxfp4", shapes)), device)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [("pack", "fp8"), ("pack", "nvfp4"), ("unpack", "mxfp4"), ("reduce", "fp8_block")],
)
def test_a_long_ragged_row_is_split_into_a_body_and_a_tail(device, kernel, name):
    own = 0 if kernel == "reduce" else None
    table = dense_table(name, [(1, 2**20 + 141)], peers=1 if own is None else 2, own=own)
    check(case_of(kernel, table), device)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize(
    ("peers", "own"), [(10, None), (10, 0), (10, 4), (10, 8), (10, 9), (34, 33), (129, 1)]
)
def test_own_piece_at_each_place_in_the_batches(device, name, peers, own):
    check(case_of("reduce", dense_table(name, [(1, 64)], peers=peers, own=own)), device)
