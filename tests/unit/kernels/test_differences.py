"""The kernels of weight differences: packing and unpacking beside a base, and snapshots."""

import dataclasses
import math
import random

import pytest
import torch

from fp8comm import kernels
from fp8comm.formats import DTYPES, FORMAT_NAMES
from fp8comm.kernels import Home, PackOptions
from tests.cuda.launches import case_of, dense_table, quantize
from tests.unit.kernels.backends import assert_same_bits, native_builds, on_every_backend
from tests.unit.kernels.bases import with_bases
from tests.unit.kernels.cases import check, every_value, random_case, variants
from tests.unit.kernels.messages import as_packed, normal

SHAPE = (5, 200)
CASTS = [(dtype, dtype) for dtype in DTYPES]
CASTS += [(torch.float32, torch.bfloat16), (torch.float32, torch.float16)]
CASTS += [(torch.float16, torch.bfloat16)]


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("kernel", ["pack", "unpack"])
def test_native_writes_the_bytes_of_the_reference(kernel, name, device):
    for seed in range(4):
        rng = random.Random(f"bases {kernel} {name} {seed}")
        layout = "aligned" if seed == 0 else "any"
        case = random_case(rng, kernel, rng.choice(variants(name)), 5000, layout=layout)
        check(with_bases(case, rng), device)


@pytest.mark.parametrize(("name", "shape"), [("fp8_tile", (129, 130)), ("fp8_row", (1, 32768))])
def test_blocks_of_several_patches(name, shape, device):
    case = with_bases(case_of("pack", dense_table(name, [shape], torch.float32)), random.Random(0))
    case.buffers["base"] = case.buffers["tensor"].roll(4)
    case.buffers["flags"].fill_(1)
    check(case, device)


def two_tensors(name, dtype):
    """A table of two segments in one tensor, and the same for two tensors, last one first."""
    flat = dense_table(name, [SHAPE] * 2, dtype)
    fields = {"homes": (Home(1), Home(0)), "base_shift": 2, "flags_index": 4, "prepared": {}}
    return flat, dataclasses.replace(flat, **fields)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["exact", "int4_hadamard", "nvfp4", "int8_cubic"])
def test_it_gives_the_bits_of_subtracting_and_adding_in_torch(name, dtype, device):
    flat, table = two_tensors(name, dtype)
    x = normal(2, *SHAPE, dtype=dtype)
    base = (x + 0.3 * normal(2, *SHAPE, seed=1)).to(dtype)
    flags = torch.tensor([1, 0], dtype=torch.uint8)

    def compute():
        message = torch.zeros(table.extents.message, dtype=torch.uint8, device=device)
        tensors, bases = x.flip(0).to(device), base.flip(0).to(device)
        quantize(table, [*tensors, *bases, flags.to(device)], message)
        kernels.unpack(table, as_packed(message), [*tensors.zero_(), *bases, flags.to(device)])
        return message, tensors.flip(0), bases.flip(0)

    message, out, advanced = on_every_backend(device, compute)
    sent = x if name == "exact" else torch.stack((torch.zeros_like(x[0]), x[1] - base[1]))
    expected, decoded = torch.zeros_like(message), torch.empty_like(x)
    with kernels.use_backend("reference"):
        quantize(flat, sent, expected)
        kernels.unpack(flat, as_packed(expected), decoded)
    assert torch.equal(message, expected)
    assert_same_bits(out, decoded if name == "exact" else base + decoded)
    assert_same_bits(advanced, out)


@pytest.mark.parametrize(
    ("sizes", "error"),
    [
        ((4000, 4000, 4000, 3999, 2), "tensor 3 buffer needs 4000 bytes, but has 3999"),
        ((4000, 4000, 4000, 4000, 1), "tensor 4 buffer needs 2 bytes, but has 1"),
        ((4000, 4000), "tensor 3 buffer must be a contiguous tensor"),
    ],
)
def test_bases_and_flags_that_fall_short_are_refused(sizes, error):
    _, table = two_tensors("mxfp8", torch.float32)
    message, *tensors = (torch.zeros(size, dtype=torch.uint8) for size in (4000, *sizes))
    with pytest.raises(ValueError, match=error):
        quantize(table, tensors, message)


def test_a_residual_beside_bases_is_refused():
    (_, table), buffer = two_tensors("mxfp8", torch.float32), torch.zeros(2000)
    options = PackOptions(residual=buffer, gain=buffer, overflowed=buffer.int())
    with pytest.raises(ValueError, match="takes no residual"):
        quantize(table, [buffer] * 5, buffer, options)


def shifted(x, offset, device):
    """A copy of `x` that starts `offset` elements after an aligned address."""
    return torch.cat((x.new_zeros(offset), x.flatten())).to(device)[offset:].view(x.shape)


@pytest.mark.parametrize(("source", "dtype"), CASTS, ids=str)
def test_rows_have_their_exact_norms_if_no_sum_rounds(source, dtype, device):
    generator = torch.Generator().manual_seed(0)
    for shape, offset in (((7, 1), 0), ((5, 77), 0), ((3, 256), 0), ((2, 64), 1), ((2, 8232), 0)):
        now, before = torch.randint(-16, 17, (2, *shape), generator=generator).float()
        # Only a cast takes this away again.
        x = (now * (1 + 2**-13) if source != dtype else now).to(source)
        arguments = shifted(x, offset, device), shifted(before.to(dtype), offset, device)
        (norms,) = on_every_backend(device, lambda pair=arguments: [kernels.compare_rows(*pair)])
        squares = torch.stack((now - before, now), 1).double().square().sum(2)
        assert_same_bits(norms, squares.float().to(device).sqrt().cpu())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cols", [1, 32])
def test_rows_are_rounded_as_by_torch_and_keep_nan_and_inf(cols, dtype, device):
    grid = every_value(dtype)[::127].float()
    ties = (grid.view(torch.int32) + (0x8000 if dtype == torch.bfloat16 else 0x1000)).view(
        grid.dtype
    )
    widest_nan = torch.tensor([-1], dtype=torch.int32).view(grid.dtype)
    values = torch.cat((ties, widest_nan, torch.tensor([math.inf, 65520.0, 1e-9])))
    x = torch.nn.functional.pad(values[:, None], (cols - 1, 0)).to(device)
    snapshot = torch.zeros_like(x, dtype=dtype)
    (norms,) = on_every_backend(device, lambda: [kernels.compare_rows(x, snapshot)])
    expected = values.to(device, dtype).float().square().sqrt().cpu()
    assert_same_bits(norms, torch.stack((expected, expected), 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("count", "offset"), [(1, 0), (4104, 0), (4104, 1), (4099, 0)])
def test_a_snapshot_notices_one_bit_anywhere_and_nothing_else(count, offset, dtype, device):
    x = normal(count, dtype=dtype)
    x[count // 2] = math.nan
    x[0] = 0.0
    for place in (None, 0, count // 3, count - 1):
        before = x.clone()
        if place is not None:
            before[place] *= -1

        def compute(before=before):
            snapshot, flags = shifted(before, offset, device), torch.zeros(3, dtype=torch.uint8)
            flags = flags.to(device)
            kernels.update_snapshot(x.to(device), snapshot, flags[1])
            return snapshot, flags

        snapshot, flags = on_every_backend(device, compute)
        assert_same_bits(snapshot, x)
        assert flags.tolist() == [0, place is not None, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("length", "offset"), [(1, 0), (4099, 0), (8192, 0), (8192, 1)])
def test_float32_is_rounded_into_a_snapshot_as_torch_does(dtype, length, offset, device):
    x = normal(length, dtype=torch.float32) * torch.logspace(-12, 8, length)
    x[::5] = 1 + torch.finfo(dtype).eps * (torch.arange(len(x[::5])) % 8 + 0.5)  # Ties.
    for place in (None, 0, length // 2, length - 1):
        before = x.to(dtype)
        if place is not None:
            before[place] = -before[place]

        def compute(before=before):
            snapshot, flag = shifted(before, offset, device), x.new_zeros(1, dtype=torch.uint8)
            flag = flag.to(device)
            kernels.update_snapshot(shifted(x, offset, device), snapshot, flag)
            return snapshot, flag

        snapshot, flag = on_every_backend(device, compute)
        assert_same_bits(snapshot, x.to(dtype))
        assert flag.item() == (place is not None)


def test_a_nan_with_any_payload_stays_one_in_a_snapshot(device):
    x = torch.tensor([0x7FFFFFFF, 0x7F800001, -1] * 50, dtype=torch.int32).view(torch.float32)
    for build in native_builds(device).values():
        snapshot = torch.zeros(150, dtype=torch.bfloat16, device=device)
        with build:
            kernels.update_snapshot(
                x.to(device), snapshot, snapshot.new_zeros(1, dtype=torch.uint8)
            )
        assert snapshot.isnan().all()


def test_threads_share_a_snapshot(device):
    x, threads = normal(3, 100_000, dtype=torch.bfloat16).to(device), torch.get_num_threads()
    for build in native_builds(device).values():
        snapshot, changed = x.clone(), x.new_zeros((), dtype=torch.uint8)
        snapshot[2, -1] = x[2, -1] + 8
        with build:
            alone = kernels.compare_rows(x, snapshot)
            torch.set_num_threads(2)
            try:
                shared = kernels.compare_rows(x, snapshot)
                kernels.update_snapshot(x, snapshot, changed)
            finally:
                torch.set_num_threads(threads)
        assert shared.equal(alone) and shared[:, 0].round().tolist() == [0, 0, 8]
        assert changed.item() == 1 and snapshot.equal(x)


def test_snapshots_that_do_not_fit_are_refused():
    x, flag = torch.zeros(4, 8), torch.zeros(1, dtype=torch.uint8)
    for call, error in (
        (lambda: kernels.compare_rows(x, x[:3]), r"shape \(4, 8\); but got torch.float32 in \(3"),
        (lambda: kernels.compare_rows(x, x.double()), "but got torch.float64"),
        (lambda: kernels.compare_rows(x.t(), x.t()), "must be a contiguous tensor"),
        (lambda: kernels.update_snapshot(x.half(), x, flag), "but got torch.float16"),
        (lambda: kernels.update_snapshot(x, x, flag.int()), "and torch.int32"),
        (lambda: kernels.update_snapshot(x, x, flag[:0]), "flag buffer needs 1 bytes"),
    ):
        with pytest.raises(ValueError, match=error):
            call()
