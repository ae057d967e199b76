"""The fused decode-and-sum, against decoding each term and adding with torch."""

import math

import pytest
import torch

from fp8comm.formats import DTYPES, FORMAT_NAMES, get_format
from tests.unit.kernels.backends import assert_same_bits, on_every_backend
from tests.unit.kernels.cases import every_value
from tests.unit.kernels.messages import Layout, normal


def reduced(layout, terms, own, dtype, factor=1.0, divisor=1.0):
    def compute():
        return [layout.reduce(terms, own, torch.empty_like(own, dtype=dtype), factor, divisor)]

    return on_every_backend(own.device, compute)[0]


@pytest.mark.parametrize("shape", [(32, 256), (5, 77)])
@pytest.mark.parametrize(("ranks", "own_rank"), [(1, 0), (2, 1), (4, 0), (5, 4), (12, 7)])
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_terms_are_added_in_rank_order_and_rounded_once(name, ranks, own_rank, shape, device):
    pieces = [(normal(*shape, seed=r) * 7.0 ** (r % 5)).bfloat16().to(device) for r in range(ranks)]
    layout = Layout(name, shape, torch.bfloat16)
    terms = [None if rank == own_rank else layout.pack(x) for rank, x in enumerate(pieces)]
    own = pieces[own_rank]
    first, *others = (own.float() if term is None else layout.unpack(term) for term in terms)
    expected = sum(others, start=first).cpu() * 0.3 / torch.full(shape, float(ranks))
    for dtype in (torch.float32, torch.bfloat16):
        assert_same_bits(reduced(layout, terms, own, dtype, 0.3, ranks), expected.to(dtype))


@pytest.mark.parametrize("divisor", [2.0, 3.0, 2.0**-126, 2.0**-127, 2.0**127])
def test_the_average_is_a_true_division_down_to_subnormals(divisor, device):
    x = normal(64, 64) * 2.0 ** torch.linspace(-149, 100, 64).double().float()
    total = reduced(Layout("exact", x.shape, x.dtype), [None], x.to(device), x.dtype, 1, divisor)
    assert_same_bits(total, (x.double() / divisor).float())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_sum_that_overflows_is_inf_and_zeros_keep_their_sign(dtype, device):
    top = torch.finfo(dtype).max
    x = torch.tensor([[top] * 32, [-top] * 32, [-0.0] * 32, [0.0] * 32], dtype=dtype, device=device)
    layout = Layout("mxfp8", x.shape, dtype)
    assert_same_bits(reduced(layout, [layout.pack(x), None], x, dtype), (x + x).cpu())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["mxfp8", "exact"])
def test_the_receivers_own_nan_and_inf_follow_the_policy(name, dtype, device):
    # NaNs whose payload a careless rounding to 16 bits would turn into zero or Inf.
    bits = torch.tensor([-1, 0x7FFFFFFF, 0x7F800001, 0x7F800000], dtype=torch.int32)
    own = bits.view(torch.float32).repeat(1, 16).to(device)
    for policy, expected in ("propagate", [math.nan] * 3 + [math.inf]), ("zero", [1.0] * 4):
        layout = Layout(get_format(name, nonfinite=policy), own.shape, own.dtype)
        total = reduced(layout, [None, layout.pack(torch.ones_like(own))], own, dtype)
        assert_same_bits(total, torch.tensor([expected * 16], dtype=dtype))


def test_every_float16_nan_stays_one_in_a_bfloat16_sum(device):
    own = every_value(torch.float16).view(256, 256).to(device)
    total = reduced(Layout("exact", own.shape, own.dtype), [None], own, torch.bfloat16)
    assert_same_bits(total, own.cpu().float().bfloat16())


@pytest.mark.parametrize("shape", [(64, 256), (70, 77)])
def test_the_sum_may_overwrite_the_receivers_own_piece(shape, device):
    layout = Layout("mxfp8", shape, torch.float32)
    own, others = normal(*shape).to(device), [layout.pack(normal(*shape, seed=1).to(device))] * 5

    def compute():
        piece = own.clone()
        return [layout.reduce([*others, None], piece, piece)]

    (total,) = on_every_backend(device, compute)
    assert_same_bits(total, reduced(layout, [*others, None], own, own.dtype))
