"""`register_tp` and its handle."""

import cProfile
import os
import pstats
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

import fp8comm
from tests.distributed.parallel.tp import models
from tests.distributed.parallel.tp.models import assert_close, expected, step

pytestmark = pytest.mark.ranks(2)
SAMPLE = Path(__file__).parents[4] / "launch" / "overlap.yaml"


def test_a_configuration_file_drives_a_pass(world, device):
    model = models.build(device)
    hooks = fp8comm.register_tp(model, world, models.sequence_plan(), overlap=SAMPLE)
    assert_close(step(model, world, 13, Shard(1)), expected(13), bound=0.1)
    formats = {(row.name, row.side): str(row.format) for row in hooks.rows()}
    assert formats["mlp.fc2", "activations"] == "exact"
    assert formats["attention.proj", "activations"] == "mxfp8"


def test_a_plan_of_only_embeddings_and_norms_is_applied_as_torch_does(world, device):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(16, 8), nn.LayerNorm(8)).to(device)

    plan = {
        "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": parallel.SequenceParallel(use_local_output=True),
    }
    model, stock = build(), parallel.parallelize_module(build(), world, plan)
    tokens = torch.arange(8, device=device).view(2, 4)
    for _ in range(2):  # A second registration must not shard it again.
        with pytest.warns(UserWarning, match="sharded, but nothing is quantized"):
            hooks = fp8comm.register_tp(model, world, plan, layers={"*.wq": "qkv"})
        assert torch.equal(model(tokens), stock(tokens))
        assert len(model[1]._forward_hooks) == len(stock[1]._forward_hooks)
        assert model[0].weight.placements == (Shard(0),) and "stock" in str(hooks)
        hooks.remove()


def test_the_table_names_formats_and_bytes(world, device):
    model = models.build(device)
    hooks = fp8comm.register_tp(model, world, models.sequence_plan(), grads="nvfp4")
    step(model, world, 16, Shard(1))
    rows = {(row.name, row.side): row for row in hooks.rows()}
    plain = 16 * models.WIDTH * 4
    assert rows["attention", "activations"][2:5] == (fp8comm.get_format("mxfp8"), plain, 672)
    assert rows["mlp.fc2", "grads"][2:5] == (fp8comm.get_format("nvfp4"), plain, 384)
    assert rows["attention.q", "activations"].bytes_sent == 0
    assert hooks.counters.bytes_sent == sum(row.bytes_sent for row in rows.values())
    lines = {line.split()[0]: line.split() for line in str(hooks).splitlines()}
    assert lines["norm1"][1] == "stock" and lines["mlp.fc1"][1] == "mxfp8"


@pytest.mark.parametrize("overlap", ["off", "rings", "pipelines"])
def test_measuring_gives_each_modules_errors(overlap, world, device):
    model, formats = models.build(device), {"activations": "mxfp8", "grads": "nvfp4"}
    plan, overlap = models.sequence_plan(), models.OVERLAPS[overlap]
    hooks = fp8comm.register_tp(model, world, plan, overlap=overlap, **formats)
    unmeasured = step(model, world, 16, Shard(1))
    with hooks.measuring():
        torch.testing.assert_close(step(model, world, 16, Shard(1)), unmeasured, rtol=0, atol=0)
    errors = hooks.errors()
    for name in ("attention", "attention.proj", "mlp.fc1", "mlp.fc2"):
        # On Gaussian values these formats lose 2.7% and 9.5%.
        assert errors[name, "activations"] == pytest.approx(0.027, rel=0.25)
        assert errors[name, "grads"] == pytest.approx(0.095, rel=0.25)


def test_a_stock_side_is_counted_apart(world, device):
    counted = {}
    for grads in ("exact", None):
        model = models.build(device)
        hooks = fp8comm.register_tp(model, world, models.sequence_plan(), grads=grads)
        step(model, world, 16, Shard(1))
        counted[grads] = hooks.counters
    exact, stock = counted.values()
    whole = exact.plain_bytes
    assert exact.stock_bytes == 0 < stock.stock_bytes == whole - stock.plain_bytes
    assert sum(row.plain_bytes for row in hooks.rows()) == whole
    before = stock.stock_bytes
    with hooks.suspended():
        step(model, world, 16, Shard(1))
    assert stock.stock_bytes - before == whole


def test_suspended_or_removed_hooks_send_exactly_and_can_return(world, device):
    model, plan = models.build(device), models.sequence_plan()
    hooks = fp8comm.register_tp(model, world, plan, overlap={}, max_tokens=26)
    parameters = list(map(id, model.parameters()))
    quantized = step(model, world, 13, Shard(1))
    assert max(models.errors(quantized, expected(13)).values()) > 1e-3
    with hooks.suspended():
        assert_close(step(model, world, 13, Shard(1)), expected(13))
    with pytest.raises(ValueError, match=r"remove\(\) its hooks first"):
        fp8comm.register_tp(model, world, plan)

    hooks.remove()
    with fp8comm.count() as sent:
        assert_close(step(model, world, 38, Shard(1)), expected(38))
    assert sent.calls == 0 and hooks.buffers.closed
    with pytest.raises(ValueError, match="sharded by another plan"):
        fp8comm.register_tp(model, world, models.plain_plan())

    fp8comm.register_tp(model, world, plan, overlap={})
    torch.testing.assert_close(step(model, world, 13, Shard(1)), quantized, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == parameters


@pytest.mark.parametrize("layout", [Shard(1), None], ids=str)
def test_after_remove_only_torchs_code_runs(layout, world, device):
    plan = models.sequence_plan if layout else models.plain_plan
    model, stock = models.build(device), models.build(device)
    parallel.parallelize_module(stock, world, plan())
    hooks = fp8comm.register_tp(model, world, plan())
    step(model, world, 12, layout)
    hooks.remove()
    with cProfile.Profile() as profile:
        actual = step(model, world, 12, layout)
    files = {Path(file) for file, _, _ in pstats.Stats(profile).stats}
    assert Path(parallel.style.__file__) in files
    assert not [each for each in files if each.is_relative_to(Path(fp8comm.__file__).parent)]
    torch.testing.assert_close(actual, step(stock, world, 12, layout), rtol=0, atol=0)


def test_logits_stay_exact_unless_the_plan_has_our_style(world, device):
    ours = fp8comm.ColwiseParallel(output_layouts=Replicate(), activations="mxfp4")
    for style, is_exact in [("colwise_gather_output", True), (ours, False)]:
        torch.manual_seed(0)
        head, x = nn.Linear(8, 65).to(device), torch.randn(3, 8).to(device)
        truth = head(x)
        fp8comm.register_tp(head, world, {"": style})
        assert torch.allclose(head(x), truth, atol=1e-6) == is_exact


def test_modules_map_to_layers_by_name_or_by_pattern(world, device):
    def pair(first, second):
        return nn.ModuleDict({first: nn.Linear(4, 4), second: nn.Linear(4, 4)})

    blocks = {"attn": pair("c_attn", "c_proj"), "ffn": pair("wi", "wo"), "mixer": pair("a", "b")}
    model = nn.ModuleDict(blocks).to(device)
    plan = {
        f"{block}.{name}": style
        for block in blocks
        for name, style in zip(blocks[block], ("colwise", "rowwise"), strict=True)
    }
    hooks = fp8comm.register_tp(model, world, plan, layers={"mix*.b": "proj"})
    assert list(hooks.layers.values()) == ["qkv", "proj", "fc1", "fc2", "fc1", "proj"]


@pytest.mark.filterwarnings("ignore:Parallelize plan key")
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"grads": "fp8"}, r"same attention\.q \(ColwiseParallel\) on all ranks"),
        ({"overlap": {"qkv_fprp": {}}}, "did you mean 'qkv_fprop'"),
        ({"overlap": os.devnull + "/missing.yaml"}, r"missing\.yaml"),
        ({"rounding": fp8comm.StochasticRounding()}, "same rounding on all ranks"),
        ({"rounding": "stochastic"}, "rounding is None or a StochasticRounding"),
        ({"rounding": fp8comm.StochasticRounding(), "grads": None}, "but grads is None"),
        ({"ranks_per_node": 1}, "same ranks_per_node on all ranks"),
        ({"ranks_per_node": 0}, "ranks_per_node must be a positive integer"),
        ({"max_tokens": 0}, "max_tokens must be a positive integer"),
        ({"layers": {"atention.*": "qkv"}}, "matches no module of the plan"),
        ({"layers": {"mlp.fc1": "proj"}}, "is 'qkv' or 'fc1', not 'proj'"),
        ({"plan": {"mlp.fc1": "columnwise"}}, "did you mean 'colwise'"),
        ({"plan": {"mlp.fc1": parallel.ColwiseParallel}}, "holds ParallelStyle objects"),
        ({"plan": {"layers.*.fc1": "colwise"}}, "the plan matches no module"),
        ({"plan": {"mlp.fc1": "colwise", "mlp.*": "rowwise"}}, "two styles"),
    ],
)
def test_one_ranks_mistake_raises_on_all_and_changes_nothing(change, cause, world, device, rank):
    model, good = models.build(device), {"plan": models.plain_plan()}
    with pytest.raises(fp8comm.MismatchError, match=cause):
        fp8comm.register_tp(model, world, **(good | change if rank == 1 else good))
    assert not any(isinstance(each, DTensor) for each in model.parameters())


def test_a_model_that_torch_has_parallelized_is_refused(world, device):
    model = parallel.parallelize_module(models.build(device), world, models.plain_plan())
    with pytest.raises(ValueError, match="in place of torch's, not after them"):
        fp8comm.register_tp(model, world, models.plain_plan())
