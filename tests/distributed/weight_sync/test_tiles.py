"""`fp8_tile` where shards end inside a tile."""

import pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fp8comm
from tests.distributed.weight_sync.test_sharded import everyones
from tests.unit.weight_sync.helpers import assert_same, fp8_checkpoint, normal, raw


def follow(shape, mesh, placements, suffix, device):
    x, state = normal(*shape, device=device), {}
    receiver = fp8comm.WeightReceiver(device=device)
    for step in range(4):
        # A few large values, so that a tile's amax lies now on this rank and now on that one.
        x = x * (1 + 300 * (normal(*shape, seed=step + 1, device=device) > 3.7)) if step else x
        state["experts"] = distribute_tensor(x.clone(), mesh, placements, src_data_rank=None)
        if not step:
            sender = fp8comm.WeightSender(state, fmt="fp8_tile", scale_suffix=suffix)
        for message in everyones(sender.update()):
            receiver.apply(message)
        found = receiver.state_dict()
        if suffix:
            assert_same(found, fp8_checkpoint({"experts": x}, ["experts"]))
        else:
            wanted = fp8comm.serialize(fp8comm.quantize(x, "fp8_tile"))
            assert raw(fp8comm.serialize(found["experts"])).equal(raw(wanted))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("suffix", [None, "_scale_inv"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((384, 200), 0), ((200, 330), 1), ((90, 130), 0), ((5, 70, 140), 0)]
)
def test_cut_tiles_equal_those_of_the_whole(shape, dim, suffix, device, size):
    follow(shape, init_device_mesh(device.type, (size,)), [Shard(dim)], suffix, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dim", [1, 2])
def test_each_of_a_checkpoints_experts_may_be_cut(dim, device, size):
    follow(
        (3, 150, 140), init_device_mesh(device.type, (size,)), [Shard(dim)], "_scale_inv", device
    )


@pytest.mark.ranks(4)
@pytest.mark.parametrize("placements", [[Shard(0), Shard(1)], [Replicate(), Shard(0)]], ids=repr)
def test_four_ranks_share_a_tile(placements, device):
    follow((300, 330), init_device_mesh(device.type, (2, 2)), placements, "_scale_inv", device)
