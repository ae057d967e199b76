"""What only a real GPU can show: streams, graphs and other devices."""

import ctypes
import dataclasses

import pytest
import torch

import fp8comm
from fp8comm import kernels
from fp8comm.formats import FORMAT_NAMES
from fp8comm.kernels import Home, Packed
from tests.cuda.launches import case_of, dense_table, quantize
from tests.unit.kernels.cases import check

pytestmark = pytest.mark.parametrize("gpu", [torch.device("cuda", 0)], ids=["cuda"])


def values(seed, shape=(130, 300)):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 3**seed).bfloat16()


def round_trip(x, fmt, **options):
    return fp8comm.quantize(x, fmt, **options).dequantize()


def captured(step):
    """A graph of `step`, which runs once before, and the result that replays overwrite."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, step()


def keep_busy(gpu):
    """Enqueue tens of milliseconds of work."""
    square = torch.zeros(8192, 8192, device=gpu)
    for _ in range(4):
        square = square @ square


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_a_replay_quantizes_the_new_input(gpu, name):
    x = values(0).to(gpu)
    graph, result = captured(lambda: round_trip(x, name))
    for seed in (1, 2):
        x.copy_(values(seed))
        graph.replay()
        assert torch.equal(result.cpu(), round_trip(values(seed), name))


@pytest.mark.parametrize(
    ("option", "state"),
    [("rounding", fp8comm.StochasticRounding), ("scale", fp8comm.DelayedScaling)],
)
def test_replays_advance_a_state_as_calls_do(gpu, option, state):
    on_gpu, on_cpu = {option: state()}, {option: state()}
    x = values(0).to(gpu)
    graph, result = captured(lambda: round_trip(x, "fp8", **on_gpu))
    round_trip(values(0), "fp8", **on_cpu)
    x.copy_(values(2))
    replays = []
    for _ in range(2):
        graph.replay()
        replays.append(result.cpu())
        assert torch.equal(replays[-1], round_trip(values(2), "fp8", **on_cpu))
    assert not torch.equal(*replays)


def test_a_graph_outlives_the_table_that_it_reads(gpu):
    tables = [dense_table("mxfp8", [(3, 64), (5, 32)])]
    x, expected = values(0), torch.zeros(tables[0].extents.message, dtype=torch.uint8)
    quantize(tables[0], x, expected)
    x, message = x.to(gpu), torch.zeros_like(expected, device=gpu)
    graph, _ = captured(lambda: quantize(tables[0], x, message))
    tables.clear()
    _reusing_freed_memory = [torch.zeros(512, dtype=torch.uint8, device=gpu) for _ in range(4096)]
    message.zero_()
    graph.replay()
    assert torch.equal(message.cpu(), expected)


def test_a_launch_queues_on_the_current_stream_and_does_not_wait(gpu):
    case = case_of("unpack", dense_table("mxfp8", [(3, 64), (5, 32)]))
    message, expected = case.buffers["message"], torch.zeros(1024, dtype=torch.uint8)
    kernels.unpack(case.table, Packed(message, message, message), expected)
    source, out = message.to(gpu), torch.zeros_like(expected, device=gpu)
    late = torch.zeros_like(source)
    kernels.prepare(case.table, gpu)
    torch.cuda.synchronize()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        keep_busy(gpu)
        late.copy_(source)
        kernels.unpack(case.table, Packed(late, late, late), out)
    assert not stream.query()
    stream.synchronize()
    assert torch.equal(out.cpu(), expected)


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def test_a_green_context_stays_current(gpu):
    x = values(0).to(gpu)
    primary = current_context()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=gpu.index)
    green.set_context()
    try:
        entered = current_context()
        result = round_trip(x, "nvfp4")
        assert current_context() == entered != primary
    finally:
        green.pop_context()
    assert torch.equal(result.cpu(), round_trip(values(0), "nvfp4"))


def test_a_table_first_used_under_reduce_overhead_stays_out_of_the_graphs_pool(gpu):
    table = dense_table("mxfp8", [(3, 64), (5, 32)])

    @torch.library.custom_op("fp8comm_test::message_of", mutates_args=())
    def message_of(x: torch.Tensor) -> torch.Tensor:
        message = x.new_zeros(table.extents.message, dtype=torch.uint8)
        quantize(table, x, message)
        return message

    message_of.register_fake(lambda x: x.new_empty(table.extents.message, dtype=torch.uint8))
    compiled = torch.compile(lambda x: message_of(x), mode="reduce-overhead", fullgraph=True)
    for seed in range(4):  # A warm-up, a capture, then replays.
        assert torch.equal(compiled(values(seed).to(gpu)).cpu(), message_of(values(seed)))


@pytest.mark.parametrize("count", [2, 3000])
def test_a_graph_keeps_the_addresses_of_a_list_of_tensors(gpu, count):
    flat = dense_table("mxfp8", [(1, 32)] * count)
    table = dataclasses.replace(flat, homes=tuple(map(Home, range(count))), prepared={})
    tensors = [torch.zeros(32, dtype=torch.bfloat16, device=gpu) for _ in range(count)]
    message = torch.zeros(table.extents.message, dtype=torch.uint8, device=gpu)
    quantize(table, tensors, message)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        quantize(table, tensors, message)
    x = torch.randn(count, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    torch._foreach_copy_(tensors, list(x.to(gpu)))
    graph.replay()
    expected = torch.zeros_like(message, device="cpu")
    quantize(flat, x, expected)
    assert torch.equal(message.cpu(), expected)


if torch.cuda.device_count() > 1:

    def test_a_tensor_on_another_gpu_leaves_the_current_one_as_it_is(gpu):
        case = case_of("pack", dense_table("fp8_tile", [(130, 64), (5, 32)]))
        for index in (1, 0, 1):
            check(case, torch.device("cuda", index))
            assert torch.cuda.current_device() == gpu.index
