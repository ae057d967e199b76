"""Whole layers under `register_tp`, against a single process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, parallel
from torch.utils.checkpoint import checkpoint

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.tp import models
from tests.distributed.parallel.tp.models import OVERLAPS, assert_close, expected, step

pytestmark = pytest.mark.ranks(2, 3, 4)


def registered(mesh, fmt="exact", plan=None, **options):
    model = models.build(mesh.device_type)
    plan = plan or models.sequence_plan()
    options = {"activations": fmt, "grads": fmt, "src_data_rank": None} | options
    return model, fp8comm.register_tp(model, mesh, plan, **options)


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_exact_equals_one_process_as_token_counts_change(overlap, mesh):
    model, hooks = registered(mesh, overlap=OVERLAPS[overlap], max_tokens=74)
    sizes = []
    for tokens, batch in [(13, 2), (37, 2), (1, 2), (23, 1)]:
        assert_close(step(model, mesh, tokens, Shard(1), batch), expected(tokens, batch))
        sizes.append(hooks.buffers.nbytes)
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_exact_equals_one_process_without_sequence_parallelism(overlap, mesh):
    model, _ = registered(mesh, plan=models.plain_plan(), overlap=OVERLAPS[overlap])
    assert_close(step(model, mesh, 13, None), expected(13))


@pytest.mark.parametrize("sides", [(None, None), ("exact", None), (None, "exact")])
def test_a_side_without_a_format_is_left_to_torch(sides, world):
    for plan, layout in [(models.sequence_plan(), Shard(1)), (models.plain_plan(), None)]:
        model, hooks = registered(world, plan=plan, activations=sides[0], grads=sides[1])
        assert_close(step(model, world, 13, layout), expected(13))
        sending = {(row.side, bool(row.format)) for row in hooks.rows() if row.bytes_sent}
        formats = {("activations", bool(sides[0])), ("grads", bool(sides[1]))}
        assert {each for each in sending if each[0] != "wgrad"} == formats
        assert bool(hooks.counters.bytes_sent) == any(sides) and hooks.counters.stock_bytes


@pytest.mark.parametrize("overlap", ["off", "defaults", "rings"])
def test_uneven_local_tensors_exchange_their_lengths(overlap, mesh, rank, size):
    # torch's SequenceParallel gives each rank's DTensor another global shape here.
    model, _ = registered(mesh, plan=models.sequence_plan(local=True), overlap=OVERLAPS[overlap])
    x, grad = (
        oracle.pieces(each, size, 1)[rank].to(models.device_of(mesh)) for each in models.data(7)
    )
    y = model(x.requires_grad_())
    y.backward(grad)
    truth = expected(7).copy()
    for name in ("output", "input.grad"):
        truth[name] = oracle.pieces(truth[name], size, 1)[rank]
    assert_close(models.results(model, x, y), truth)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "fmt", ["mxfp8", "fp8_row", "fp8_block", "int8_block", "int8_cubic", "mxfp4"]
)
@pytest.mark.parametrize("layout", [Shard(1), None], ids=str)
def test_overlap_on_and_off_give_the_same_bits(fmt, layout, world):
    # One entry of 1 in each weight's row and column: matmuls are exact however they are split.
    def run(overlap):
        model = models.MLP()
        model.forward = lambda x: model.fc2(model.fc1(x))
        for linear in (model.fc1, model.fc2):
            torch.nn.init.eye_(linear.weight)
            torch.nn.init.constant_(linear.bias, 0.25)
        plan = {
            "fc1": parallel.ColwiseParallel(input_layouts=layout),
            "fc2": parallel.RowwiseParallel(output_layouts=layout, use_local_output=not layout),
        }
        model.to(models.device_of(world))
        fp8comm.register_tp(model, world, plan, activations=fmt, grads=fmt, overlap=overlap)
        return step(model, world, 37, layout)

    off, *others = map(run, OVERLAPS.values())
    assert oracle.relative_error(off["output"], models.data(37)[0] + 0.5) > 1e-3
    for on in others:
        torch.testing.assert_close(on, off, rtol=0, atol=0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("units", [[], ["attention", "mlp"], ["attention.q", "attention.proj"]])
def test_exact_equals_one_process_in_a_mesh_with_fsdp(units, device):
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    truth = expected(13, batch=4)
    for overlap in ("rings", "pipelines", "bulk"):
        model, _ = registered(
            mesh["tp"], overlap=OVERLAPS[overlap], plan=models.sequence_plan(True)
        )
        for name in (*units, ""):
            fully_shard(model.get_submodule(name), mesh=mesh["dp"])
        fp8comm.register_fsdp(model, weights="exact", grads="exact")

        def mine(tensor):
            return tensor.chunk(2)[mesh["dp"].get_local_rank()].chunk(2, 1)[
                mesh["tp"].get_local_rank()
            ]

        x, grad = (mine(each).to(device) for each in models.data(13, batch=4))
        y = model(x.requires_grad_())
        y.backward(grad)
        averaged = {name: each / 2 for name, each in truth.items()}
        averaged |= {name: mine(truth[name]) for name in ("output", "input.grad")}
        assert_close(models.results(model, x, y), averaged)


@pytest.mark.ranks(4)
def test_mixed_precision_with_fsdp_multiplies_in_bfloat16(device):
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    model, hooks = registered(mesh["tp"], "mxfp8", models.sequence_plan(True), overlap={})
    fully_shard(model, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    fp8comm.register_fsdp(model)
    x, grad = (t.chunk(2, 1)[mesh["tp"].get_local_rank()].to(device) for t in models.data(14))
    y = model(x.requires_grad_())
    y.backward(grad.bfloat16())
    assert hooks.counters.plain_bytes == hooks.counters.calls * x.numel() * 2
    actual = models.results(model, x, y)
    assert all(
        oracle.relative_error(actual[name], expected(14)[name]) < 0.12
        for name, _ in model.named_parameters()
    )


@pytest.mark.ranks(2)
def test_autocast_sends_and_multiplies_in_its_dtype(world):
    model, hooks = registered(world, overlap={})
    with torch.autocast(world.device_type, torch.bfloat16):
        actual = step(model, world, 14, Shard(1))
    assert hooks.counters.bytes_sent == hooks.counters.calls * 14 * models.WIDTH * 2
    assert all(each.dtype == torch.float32 for each in actual.values())
    assert_close(actual, expected(14), bound=0.02)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_gives_the_same_gradients(reentrant, world):
    model, _ = registered(world, "mxfp8", overlap={}, max_tokens=26)
    before = step(model, world, 13, Shard(1))
    forward = model.forward
    model.forward = lambda x: checkpoint(forward, x, use_reentrant=reentrant)
    torch.testing.assert_close(step(model, world, 13, Shard(1)), before, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_a_copied_model_gives_the_same_result(world):
    model, _ = registered(world, "mxfp8", overlap={}, max_tokens=26)
    before = step(model, world, 13, Shard(1))
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.attention.q.weight)
    torch.testing.assert_close(step(twin, world, 13, Shard(1)), before, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_passes_in_flight_do_not_share_the_buffers(world):
    model, _ = registered(world, "mxfp8", models.sequence_plan(True), overlap={}, max_tokens=26)
    batches = [
        [t.chunk(2, 1)[dist.get_rank()].to(models.device_of(world)) for t in models.data(n, seed=n)]
        for n in (13, 8)
    ]

    def gradient(outputs):
        model.zero_grad()
        for y, (_, grad) in zip(outputs, batches, strict=True):
            y.backward(grad)
        return model.attention.q.weight.grad.to_local()

    one_by_one = gradient(model(x) for x, _ in batches)
    oracle.assert_same(gradient([model(x) for x, _ in batches]), one_by_one)
