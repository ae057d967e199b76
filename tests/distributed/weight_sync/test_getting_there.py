"""A meeting and a folder between processes, and a mirror that feeds a device."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fp8comm
from fp8comm.weight_sync import Mirror, list_tensors
from tests.unit.weight_sync.helpers import assert_same, normal, nudge, zeros_like
from tests.unit.weight_sync.test_meeting import free_address

pytestmark = pytest.mark.ranks(2)


@pytest.mark.unchecked
@pytest.mark.parametrize("backend", ["gloo", "the device's"])
def test_a_meeting_carries_steps_into_a_mirror_and_onto_the_device(device, rank, backend):
    dist.broadcast_object_list(addresses := [free_address()])
    state, shard = {"w": normal(100, 90, device=device)}, normal(100, 40, device=device)
    sender = fp8comm.WeightSender(state, max_bytes=8192)

    def load(weights):
        shard.copy_(dict(weights)["w"].narrow(1, 50, 40))

    mirror = Mirror(list_tensors(sender), load)
    side, through = ("sender", "receiver")[rank], None if backend == "gloo" else device
    with fp8comm.meet(addresses[0], side, device=through, timeout=200) as meeting:
        for step in range(2):
            nudge(state["w"], 0.01, step)
            if rank == 0:
                sender.push(meeting.receivers, group=meeting.group)
            else:
                mirror.receiver.pull(meeting.senders, group=meeting.group)
                load(mirror.checkpoint())
                assert torch.equal(shard, state["w"][:, 50:])


def test_a_sharded_trainer_and_engine_share_a_folder(device, rank, shared_path, tmp_path):
    mesh, whole = init_device_mesh(device.type, (2,)), normal(100, 90, device=device)
    ours = {"w": distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)}
    theirs = {"w": distribute_tensor(whole * 0, mesh, [Shard(1)], src_data_rank=None)}
    sender, receiver = fp8comm.WeightSender(ours, max_bytes=4096), fp8comm.WeightReceiver(theirs)
    folder = fp8comm.WeightFolder(shared_path / "steps")
    for step in range(4):
        nudge(ours["w"].to_local(), 0.01, 2 * step + rank)
        if step == 2:  # As if the path were on each machine's own disk.
            with pytest.raises(fp8comm.MismatchError, match="on shared storage"):
                fp8comm.WeightFolder(tmp_path / f"local {rank}").push(sender)
            assert not folder.pull(receiver)
            continue
        folder.push(sender)
        late = fp8comm.WeightReceiver(plain := zeros_like({"w": whole}))
        assert folder.pull(receiver) and folder.pull(late)
        assert (receiver.counters.dense_share < 0.5) == (step == 1)
        assert_same({"w": theirs["w"].full_tensor()}, plain)
        assert_same({"w": ours["w"].full_tensor()}, plain)
