import time

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.kernels import native
from tests.distributed.parallel.fsdp import models


@pytest.mark.ranks(2)
def test_torchs_detailed_checks_see_no_mismatch_beside_a_prefetch(rank, monkeypatch):
    level = dist.get_debug_level()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = dist.new_group(backend="gloo")
    finally:
        dist.set_debug_level(level)
    device = torch.device("cpu")
    model = models.shard(models.seeded(models.Language), device, group)
    hooks, sums = fp8comm.register_fsdp(model), []
    model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1]])

    def own_all_reduce(module, inputs):
        time.sleep(0.05)
        dist.all_reduce(total := torch.tensor([rank + 1]), group=group)
        sums.append(total.item())

    def late_pack(*args, pack=native.pack):
        time.sleep(0.1 * rank)  # So that one rank's prefetch is further along than the other's.
        pack(*args)

    monkeypatch.setattr(native, "pack", late_pack)
    model.blocks[0].fc1.register_forward_pre_hook(own_all_reduce)
    for _ in range(2):
        models.backward(model, device)
    assert sums == [3, 3]
    assert hooks.counters.bytes_sent < 0.5 * hooks.counters.plain_bytes
