"""`int8_cubic` in the CUDA source: its rough roots, and the paths it takes."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import fp8comm
from fp8comm import kernels
from fp8comm.formats import DTYPES, get_format
from fp8comm.kernels import Packed
from tests.cuda.cubes import ERRORS, KERNELS, NAME, near_every_boundary
from tests.cuda.launches import CPU, case_of, dense_table
from tests.unit.kernels.cases import GUARD, check

RANKS, NODE = 8, 4


@pytest.mark.parametrize("is_stochastic", [False, True], ids=["nearest", "stochastic"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_no_allowed_error_of_the_root_changes_a_code(gpu, kernel, is_stochastic):
    case = near_every_boundary(kernel, is_stochastic)
    for gpu.log2_error, gpu.exp2_error in [(0, 0), *ERRORS]:
        check(case, CPU)
    assert (gpu.copies > 0) == (kernel == "general")


@pytest.mark.parametrize("function", ["log2", "exp2"])
def test_a_root_that_is_off_by_whole_codes_is_noticed(gpu, function):
    setattr(gpu, f"{function}_error", -(2**17))
    with pytest.raises(AssertionError, match="bytes of message differ"):
        check(near_every_boundary("aligned"), CPU)


@pytest.mark.parametrize("kernel", ["pack", "unpack", "reduce"])
def test_scales_may_lie_at_an_odd_offset(kernel):
    table = dense_table(NAME, [(3, 192)])
    (segment,) = table.segments
    odd = segment._replace(scale_offset=segment.scale_offset + 1)
    check(case_of(kernel, dataclasses.replace(table, segments=(odd,))), CPU)


def test_scales_may_lie_in_a_buffer_at_an_odd_address():
    table, x = dense_table(NAME, [(3, 192)]), torch.linspace(-3, 9, 576).bfloat16()
    results = []
    for backend in ("native", "reference"):
        data, scales = torch.zeros(2, 1024, dtype=torch.uint8)
        packed, out = Packed(data, scales[1:], None), torch.empty_like(x)
        with kernels.use_backend(backend):
            kernels.pack(table, x, packed)
            kernels.unpack(table, packed, out)
        results.append(torch.cat((data, scales, out.view(torch.uint8))))
    assert torch.equal(*results)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kernel", ["unpack", "reduce"])
@pytest.mark.parametrize("cols", [16, 15], ids=["aligned", "general"])
def test_foreign_scales_of_every_exponent_decode_as_by_the_reference(kernel, dtype, cols):
    scales = (torch.arange(512)[:, None] * 128 + torch.tensor([0, 1, 85, 127])).flatten().short()
    table = dense_table(NAME, [(len(scales), cols)], dtype)
    case, (segment,) = case_of(kernel, table), table.segments
    message = case.buffers["message"][GUARD:]
    codes = message[: len(scales) * cols].view(-1, cols)
    codes[:, :6] = torch.tensor([-128, 127, -127, 0, 1, -1]).to(torch.int8).view(torch.uint8)
    message[segment.scale_offset :][: scales.nbytes] = scales.view(torch.uint8)
    case.decoded = torch.arange(codes.numel()) * dtype.itemsize
    check(case, CPU)


@pytest.fixture
def launches(gpu, monkeypatch):
    """In a fake job: the kernels that are launched in the format.

    A launch that takes the general path fails the test.
    """
    seen, general = set(), []

    def watch(name, launch):
        def run(table, *arguments):
            gpu.copies = 0
            launch(table, *arguments)
            if table.format == get_format(NAME):
                seen.add(name)
                general.extend([(name, table)] * (gpu.copies > 0))

        return run

    for name in ("pack", "unpack", "reduce"):
        monkeypatch.setattr(kernels.native, name, watch(name, getattr(kernels.native, name)))
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=RANKS)
    yield seen
    dist.destroy_process_group()
    assert general == []


def layers(dtype):
    """Each shard of a weight or a bias is a multiple of 16 bytes, as the aligned path needs."""
    sizes = ((64, 512), (512, 512))
    return torch.nn.Sequential(*(torch.nn.Linear(*size, dtype=dtype) for size in sizes))


@pytest.mark.parametrize(
    ("mesh", "ranks_per_node", "dtypes"),
    [
        ((8,), 8, (torch.bfloat16, torch.float32)),
        ((8,), 8, (torch.float16, None)),
        ((8,), NODE, (torch.bfloat16, torch.float32)),
        ((8,), NODE, (torch.bfloat16, None)),
        ((2, 4), NODE, (None, None)),
        ((4, 2), NODE, (torch.bfloat16, None)),
    ],
    ids=str,
)
def test_fsdp_and_hsdp_take_the_aligned_path(launches, mesh, ranks_per_node, dtypes):
    model, names = layers(torch.float32), ("replicate", "shard")[-len(mesh) :]
    mesh = init_device_mesh("cpu", mesh, mesh_dim_names=names)
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(*dtypes))
    fp8comm.register(model, weights=NAME, grads=NAME, ranks_per_node=ranks_per_node)
    model(torch.ones(2, 64)).sum().backward()
    assert launches == {"pack", "unpack", "reduce"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ranks_per_node", [RANKS, NODE])
def test_ddp_takes_the_aligned_path(launches, ranks_per_node, dtype):
    model = torch.nn.parallel.DistributedDataParallel(layers(dtype), init_sync=False)
    fp8comm.register(model, grads=NAME, ranks_per_node=ranks_per_node)
    model(torch.ones(2, 64, dtype=dtype)).sum().backward()
    assert launches == {"pack", "unpack", "reduce"}
