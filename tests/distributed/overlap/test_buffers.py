"""`Userbuffers`."""

import gc
import os
import threading
import time
import warnings
import weakref

import pytest
import torch

import fp8comm
from fp8comm.runtime import communicator
from tests.distributed import groups, oracle

METHODS = [("ring_exchange", "ring_exchange"), ("bulk", "pipeline"), ("bulk", "bulk")]


def both(tokens, buffers, methods, device, group=None):
    """A gather of `tokens` × 96 and a sum of as many, checked against the plain collectives."""
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    x, eye = oracle.values(rank, (*tokens, 96)).to(device), torch.eye(96).bfloat16().to(device)
    shard = oracle.pieces(x, size, 1)[rank]
    plain = {"dim": 1, "group": group}
    oracle.assert_same(
        fp8comm.all_gather_matmul(shard, eye, "mxfp8", method=methods[0], buffers=buffers, **plain),
        fp8comm.all_gather(shard, "mxfp8", **plain).dequantize(),
    )
    oracle.assert_same(
        fp8comm.matmul_reduce_scatter(x, eye, "mxfp8", method=methods[1], buffers=buffers, **plain),
        fp8comm.reduce_scatter(x, "mxfp8", **plain),
    )


@pytest.mark.filterwarnings("error:one rank holds")
@pytest.mark.parametrize("methods", METHODS, ids="-".join)
def test_any_smaller_count_is_served_from_the_same_memory(methods, group, device, size):
    def held():
        lanes = (each for lane, each in groups.mapped(device, group).items() if lane == 0)
        return [*buffers._regions.values(), *lanes]

    with fp8comm.Userbuffers(120) as buffers:
        both((1, 1), buffers, methods, device, group)
        memory = held()
        assert memory
        for tokens in [(1, 120), (1, 119), (7, 17), (1, 0), (120 // (size + 1), size + 1)]:
            both(tokens, buffers, methods, device, group)
            assert list(map(id, held())) == list(map(id, memory))


@pytest.mark.ranks(3)
def test_a_lopsided_call_that_does_not_fit_warns_and_is_right(group, device, rank):
    # Only NCCL's gather, which pads every shard to the largest, outgrows the buffers here.
    xs = [oracle.values(peer, (118 if peer == 1 else 1, 96)) for peer in range(3)]
    x, eye = xs[rank].to(device), torch.eye(96).bfloat16().to(device)
    with fp8comm.Userbuffers(120) as buffers, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = fp8comm.all_gather_matmul(x, eye, "mxfp8", method="bulk", buffers=buffers, group=group)
    oracle.assert_same(y, oracle.gathered(xs, "mxfp8"))
    warned = any("temporary memory" in str(each.message) for each in caught)
    pads = communicator(group).queue(device).transport.has_collectives
    assert warned == (pads and 0 not in groups.mapped(device, group))


@pytest.mark.ranks(2)
def test_misuse_is_refused(device):
    x, weight = torch.ones(5, 8, device=device), torch.ones(8, 8, device=device)

    def gather(**options):
        return fp8comm.all_gather_matmul(x, weight, "mxfp8", **options)

    with pytest.raises(ValueError, match=r"10 tokens on all ranks together.*max_tokens=9"):
        gather(buffers=fp8comm.Userbuffers(9))
    with fp8comm.Userbuffers(10) as buffers, pytest.raises(ValueError, match="another call"):
        gather(buffers=buffers, beside=lambda: gather(buffers=buffers))
    buffers.close()
    with pytest.raises(ValueError, match="are closed"):
        gather(buffers=buffers)
    assert gather().shape == (10, 8)


@pytest.mark.ranks(2)
def test_creating_and_closing_50_times_leaks_nothing(device):
    def cycle():
        buffers = fp8comm.Userbuffers(100_000)
        both((1, 9), buffers, METHODS[0], device)
        assert buffers.nbytes > 10_000_000
        memory = [weakref.ref(region.untyped_storage()) for region in buffers._regions.values()]
        buffers.close()
        assert buffers.nbytes == 0 and not any(each() is not None for each in memory)

    def live_tensors():
        time.sleep(0.05)  # gloo's threads drop their tensors only after a wait has returned.
        gc.collect()
        return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())

    def held():
        tensors = min(live_tensors() for _ in range(3))
        on_gpu = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        return tensors, on_gpu, threading.active_count(), len(os.listdir("/dev/fd"))

    cycle()
    before = held()
    gc.disable()  # `close` must not depend on the collector.
    try:
        for _ in range(50):
            cycle()
    finally:
        gc.enable()
    assert held() == before
