"""Inputs that the device writes long after the host has made the call.

A missing wait between streams then reads zeros, and a missing `record_stream` reads NaN. On the
CPU nothing is delayed, and only the tests' own logic is checked.
"""

import pytest
import torch

import fp8comm
from tests.distributed import oracle

pytestmark = pytest.mark.ranks(2)

SHAPE = (64, 256)
DELAY_CYCLES = 100_000_000  # About 50 ms.


def late_copy(x):
    late = torch.zeros_like(x)
    if x.is_cuda:
        torch.cuda._sleep(DELAY_CYCLES)
    return late.copy_(x)


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("late_ranks", [(0,), (0, 1)], ids=str)
@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter"])
def test_a_late_input_is_awaited_and_outlives_its_name(
    collective, late_ranks, planned, device, rank, size
):
    streams = torch.get_device_module(device)
    producer, consumer = streams.Stream(), streams.Stream()
    plans = {"all_gather": fp8comm.AllGatherPlan, "reduce_scatter": fp8comm.ReduceScatterPlan}
    plan = plans[collective](oracle.values(rank, SHAPE).to(device), "nvfp4")

    # Later rounds find tables uploaded and memory cached, so nothing makes the host wait.
    for seed in range(3):
        inputs = oracle.everyone(size, SHAPE, seed=seed)
        source = inputs[rank].to(device)
        streams.synchronize()
        with streams.stream(producer):
            x = late_copy(source) if rank in late_ranks else source.clone()
            if planned:
                handle = plan(x, async_op=True)
            else:
                handle = getattr(fp8comm, collective)(x, "nvfp4", agree=False, async_op=True)
            del x
            _in_freed_memory = [torch.full_like(source, torch.nan) for _ in range(4)]
        with streams.stream(consumer):
            if collective == "all_gather":
                oracle.assert_same(handle.wait().dequantize(), oracle.gathered(inputs, "nvfp4"))
            else:
                oracle.assert_same(handle.wait(), oracle.scattered(inputs, "nvfp4", rank))
