"""Senders and receivers whose models are sharded. Every rank is both, and gets all messages."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import fp8comm
from tests.unit.weight_sync.helpers import assert_same, copied, normal, nudge, zeros_like


def net(device, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(33, 200), nn.Linear(200, 33), nn.Linear(33, 1), nn.Linear(1, 1))
    model.append(nn.Linear(1, 1))
    model[4].weight = model[3].weight
    model.register_buffer("count", torch.tensor(0))
    return model.to(device)


def sharded(model, how, device):
    size = dist.get_world_size()
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    shape = {"fsdp": (size, 1), "tp": (1, size)}.get(how, (size // 2, 2))
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
    if "tp" in how:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return model if how == "tp" else fully_shard(model, mesh=mesh if how == "hsdp" else mesh["dp"])


def whole(state):
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in state.items()}


def everyones(messages, seed=0):
    """All ranks' messages, each rank's in order, but interleaved at random."""
    queues = [None] * dist.get_world_size()
    dist.all_gather_object(queues, [each.cpu().numpy().tobytes() for each in messages])
    turns = [rank for rank, queue in enumerate(queues) for _ in queue]
    random.Random(seed).shuffle(turns)
    return [queues[rank].pop(0) for rank in turns]


def follow(how, theirs, device):
    model, engine = sharded(net(device), how, device), net(device, seed=1).bfloat16()
    module, engine = getattr(model, "module", model), sharded(engine, theirs, device)
    sender, optimizer = (
        fp8comm.WeightSender(model, max_bytes=4096),
        torch.optim.SGD(model.parameters(), 1e-5),
    )
    receivers = fp8comm.WeightReceiver(engine), fp8comm.WeightReceiver(device=device)
    for step in range(1, 4):
        model(normal(4, 33, dtype=torch.float32, device=device)).sum().backward()
        optimizer.step()
        module.count += 1
        for message in (messages := everyones(sender.update(), step)):
            assert receivers[0].step != step
            for receiver in receivers:
                receiver.apply(message)
        wanted = {n: x.bfloat16() if x.dim() else x for n, x in whole(module.state_dict()).items()}
        assert_same(whole(engine.state_dict()), wanted)
        copy = dict(receivers[1].changed())
        assert_same(copy, {name: wanted[name] for name in (copy if step > 1 else wanted)})
        assert sum(map(len, messages)) < (1.3 if step == 1 else 0.5) * 2 * 13_400
    total = torch.tensor(sender.nbytes)
    dist.all_reduce(total)
    assert total < 1.02 * sum(x.nbytes for x in wanted.values())


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize(("how", "theirs"), [("fsdp", "fsdp"), ("ddp", "fsdp")])
def test_data_parallel_trainers(how, theirs, device):
    follow(how, theirs, device)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    ("how", "theirs"), [("fsdp", "tp"), ("hsdp", "fsdp+tp"), ("fsdp+tp", "hsdp"), ("tp", "fsdp")]
)
def test_each_sharding_reaches_another(how, theirs, device):
    follow(how, theirs, device)


def test_ddp_is_found_inside_torch_compile(device):
    sender = fp8comm.WeightSender(torch.compile(sharded(net(device), "ddp", device)))
    receiver = fp8comm.WeightReceiver()
    for message in everyones(sender.update()):
        receiver.apply(message)
    assert_same(dict(receiver.changed()), net(device).bfloat16().state_dict())


@pytest.fixture(scope="module")
def mesh(device):
    return init_device_mesh(device.type, (dist.get_world_size(),))


def spread(x, mesh, placement):
    return distribute_tensor(x.clone(), mesh, [placement], src_data_rank=None)


@pytest.mark.parametrize(
    "sent", [Shard(0), Shard(2), Replicate(), _StridedShard(1, split_factor=2)], ids=repr
)
def test_any_placement_reaches_any_other(sent, mesh, device):
    x, placements = (
        normal(2, 12, 50, device=device),
        [Shard(0), Shard(2), _StridedShard(1, split_factor=2)],
    )
    state, theirs = (
        {"x": spread(x, mesh, sent)},
        [{"x": spread(x * 0, mesh, each)} for each in placements],
    )
    sender, receivers = fp8comm.WeightSender(state), list(map(fp8comm.WeightReceiver, theirs))
    for share in (0, 0.05, 0.9):
        nudge(x, share, most=300)
        state["x"] = spread(x, mesh, sent)
        for message in everyones(sender.update()):
            for receiver in receivers:
                receiver.apply(message)
        for each, placement in zip(theirs, placements, strict=True):
            assert_same({"x": each["x"].to_local()}, {"x": spread(x, mesh, placement).to_local()})
        assert all([name for name, _ in each.changed()] == ["x"] for each in receivers)


@pytest.mark.parametrize(
    "fmt", ["fp8", "fp8_tile", "mxfp8", "nvfp4", "nvfp4_tile", "int6_hadamard", "int8_cubic"]
)
@pytest.mark.parametrize("dim", [0, 1])
def test_shards_give_the_storage_of_the_whole(fmt, dim, mesh, device, size):
    x = normal(128 * size, 128 * size, device=device)
    state, theirs = {"x": spread(x, mesh, Shard(dim))}, {"x": spread(x * 0, mesh, Shard(1 - dim))}
    sender = fp8comm.WeightSender(state, fmt=fmt)
    receivers = fp8comm.WeightReceiver(device=device), fp8comm.WeightReceiver(theirs)
    for largest in (1, 40):
        x[-1, -1] = largest
        state["x"] = spread(x, mesh, Shard(dim))
        for message in everyones(sender.update()):
            for receiver in receivers:
                receiver.apply(message)
        wanted, found = fp8comm.quantize(x, fmt), dict(receivers[0].changed())["x"]
        assert torch.equal(fp8comm.serialize(found), fp8comm.serialize(wanted))
        assert_same(whole(theirs), {"x": wanted.dequantize()})


@pytest.mark.ranks(2, 3)
def test_a_group_joins_pipeline_stages(device, rank, size):
    states = [{f"stage{i}": normal(99, seed=i), "shared": normal(5000)} for i in range(size)]
    own = {name: x.to(device) for name, x in states[rank].items()}
    receiver, sender = fp8comm.WeightReceiver(), fp8comm.WeightSender(own, group=dist.group.WORLD)
    for message in (messages := everyones(sender.update())):
        receiver.apply(message)
    assert sum(map(len, messages)) < 12_000
    assert_same(dict(receiver.changed()), {name: x for each in states for name, x in each.items()})


@pytest.mark.ranks(2, 3)
def test_a_senders_mistake_is_an_error_on_all_ranks(mesh, device, rank):
    state = {"x": spread(normal(60, 60, device=device), mesh, Shard(1))}
    partial = {"x": DTensor.from_local(normal(3, device=device), mesh, [Partial()])}
    for model, options, cause in (
        (state, {"fmt": "mxfp8"}, r"ends inside a block of mxfp8 \(32\)"),
        (state, {"fmt": "fp8_row"}, "ends inside a block of fp8_row"),
        (state, {"max_bytes": 4096 * (rank != 1)}, "on rank 1: ValueError: max_bytes"),
        (state, {"dtype": torch.half if rank else None}, "same shapes, dtypes and formats"),
        (state | {"w" * 5000: normal(1)}, {"max_bytes": 4096}, "too much for a message"),
        (state, {"scale_suffix": f"_{rank}"}, "one rank of WeightSender has .*'_0', another"),
        (partial, {}, "no rank holds its values"),
    ):
        with pytest.raises(fp8comm.MismatchError, match=cause):
            fp8comm.WeightSender(model, **options)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("placement", [Shard(1), Replicate()], ids=repr)
def test_what_one_rank_refuses_changes_no_rank(placement, mesh, device, rank):
    state = {"x": normal(20, 60, device=device)}
    theirs = {"x": spread(zeros_like(state)["x"], mesh, placement)}
    sender, receiver = (
        fp8comm.WeightSender(state, group=dist.group.WORLD),
        fp8comm.WeightReceiver(theirs),
    )
    first = everyones(sender.update())
    with pytest.raises(fp8comm.MismatchError, match="the same message together"):
        receiver.apply(first[rank])
    for message in first:
        receiver.apply(message)
    state["x"][3] *= 2
    message, local = max(everyones(sender.update()), key=len), {"x": theirs["x"].to_local()}
    before = copied(local)
    with pytest.raises(ValueError, match=r"on rank 1: .* truncated"):
        receiver.apply(message[:-4] if rank == 1 else message)
    for each in (local, before) if rank == 1 else ():
        each["x"][3, 0] += 1
    with pytest.raises(ValueError, match="altered"):
        receiver.apply(message)
    assert_same(local, before)


@pytest.mark.ranks(2, 3)
def test_stages_that_number_their_layers_alike_are_refused_once_they_differ(device, rank):
    stage, receiver = net(device), fp8comm.WeightReceiver()
    stage.append(nn.BatchNorm1d(3, device=device))
    stage[-1].running_mean += rank  # Replicas do differ in these.
    sender = fp8comm.WeightSender(stage, group=dist.group.WORLD)
    for message in everyones(sender.update()):
        receiver.apply(message)
    assert receiver.is_complete
    stage[1].weight.data[30, 7] += rank == 1
    with pytest.raises(fp8comm.MismatchError, match=r"0 and 1 both have 1\.weight, but with diff"):
        sender.update()
    assert sender.step == 1


@pytest.mark.ranks(2, 4)
def test_sharded_stages_that_number_their_layers_alike_are_refused(device, rank, size):
    stages = init_device_mesh(device.type, (2, size // 2), mesh_dim_names=("pp", "dp"))
    stage = fully_shard(net(device, seed=2 * rank // size), mesh=stages["dp"])
    with pytest.raises(fp8comm.MismatchError, match="both have"):
        fp8comm.WeightSender(stage, group=dist.group.WORLD).update()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_a_wrappers_buffers_may_differ_but_not_parameters_that_it_ignores(how, device, rank):
    model = sharded(module := net(device), how, device)
    module.count += rank
    for group in (None, dist.group.WORLD):
        assert list(fp8comm.WeightSender(model, group=group).update())
    module.expert = nn.Parameter(normal(4, 4, seed=rank, device=device))
    model.parameters_to_ignore = {"expert"}
    with pytest.raises(fp8comm.MismatchError, match="both have expert"):
        fp8comm.WeightSender(model).update()


@pytest.mark.ranks(2, 3)
def test_shards_that_overlap_or_leave_a_gap_are_refused(mesh, device, rank, size):
    x = normal(6, 6, device=device)
    alone = [dist.new_group([member]) for member in range(size)][rank]
    for state, group, cause in (
        ({"x": spread(x, mesh, Shard(0)) if rank else x}, dist.group.WORLD, "shard it alike"),
        ({"x": spread(x, mesh, Shard(0))}, alone, "put them all in group="),
    ):
        with pytest.raises(ValueError, match=f"x has 36 elements, .*; {cause}"):
            fp8comm.WeightSender(state, group=group)


@pytest.mark.ranks(2, 3)
def test_a_stage_with_only_float32_keeps_it_in_a_bfloat16_model(device, rank):
    head = normal(8, 8, dtype=torch.float32, device=device)
    own = {f"layers.{rank}": normal(20, 20, device=device)} if rank else {"head": head}
    receiver = fp8comm.WeightReceiver(theirs := {"head": head * 0}, strict=False)
    for message in everyones(fp8comm.WeightSender(own, group=dist.group.WORLD).update()):
        receiver.apply(message)
    assert_same(theirs, {"head": head})


@pytest.mark.ranks(2, 3)
def test_all_ranks_raise_if_one_has_no_memory_for_its_copy(mesh, device, rank, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("no room")

    state = {"x": spread(normal(60, 60, device=device), mesh, Shard(0))}
    if rank == 1:
        monkeypatch.setattr("fp8comm.weight_sync.sender.make_encoders", run_out)
    with pytest.raises(fp8comm.MismatchError, match="rank 1: OutOfMemoryError: no room"):
        fp8comm.WeightSender(state)


@pytest.mark.ranks(2, 3)
def test_all_ranks_refuse_a_step_if_one_has_lost_its_shard(mesh, device, rank):
    state = {"x": normal(20, 60, device=device)}
    theirs = {"x": spread(state["x"], mesh, Shard(1))}
    sender = fp8comm.WeightSender(state, group=dist.group.WORLD)
    receiver = fp8comm.WeightReceiver(theirs)
    for message in everyones(sender.update()):
        receiver.apply(message)
    theirs["x"].to_local().mul_(rank != 1)
    with pytest.raises(fp8comm.MismatchError, match=r"rank 1: .* x does not hold the values"):
        receiver.apply(max(everyones(sender.update()), key=len))
    assert not receiver.is_complete


@pytest.mark.ranks(2, 3)
def test_shards_that_overlap_on_one_rank_or_are_cast_follow_the_sender(mesh, device, rank):
    x, bias = normal(12, 10, device=device), normal(7, dtype=torch.float32, device=device)
    state, theirs = {"x": x, "bias": bias}, {"bias": spread(bias.bfloat16() * 0, mesh, Shard(0))}
    theirs["x"], state["row"] = spread(x * 0, mesh, Shard(0)), x[0]
    theirs["row"] = x[0] * 0 if rank else theirs["x"].to_local()[0]
    sender = fp8comm.WeightSender(state, group=dist.group.WORLD)
    receiver = fp8comm.WeightReceiver(theirs)
    for seed in range(3):
        nudge(x, 0.2, seed), nudge(bias, 0.3, seed, most=2**18)
        for message in everyones(sender.update()):
            receiver.apply(message)
        assert_same(whole(theirs), state | {"bias": bias.bfloat16()})
