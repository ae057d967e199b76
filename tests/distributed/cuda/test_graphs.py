"""Plans on NCCL inside CUDA graphs."""

import pytest
import torch

import fp8comm
from tests.distributed import oracle


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("kind", [fp8comm.AllGatherPlan, fp8comm.ReduceScatterPlan])
@pytest.mark.parametrize("gpu", ["cuda"])
def test_replays_equal_calls_on_the_cpu(gpu, kind, async_op, rank):
    def stepper(x):
        options = {"rounding": fp8comm.StochasticRounding(3)}
        if kind is fp8comm.ReduceScatterPlan:
            options["error_feedback"] = fp8comm.ErrorFeedback()
        plan = kind(x, "nvfp4", **options)

        def step():
            result = plan(x, async_op=True).wait() if async_op else plan(x)
            return result if isinstance(result, torch.Tensor) else result.dequantize()

        step()
        return step

    x = oracle.values(rank, (34, 96))
    on_gpu = x.to(gpu)
    cpu_step, gpu_step = stepper(x), stepper(on_gpu)
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            result = gpu_step()
        for seed in (1, 2, 3):
            on_gpu.copy_(x.copy_(oracle.values(rank, x.shape, seed=seed)))
            graph.replay()
            oracle.assert_same(result, cpu_step())
    finally:
        graph.reset()  # NCCL cannot be shut down while a graph holds its communicator.
