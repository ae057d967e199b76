"""Each bug is one change to the library's source. Its program passes until it is planted."""

import inspect
import types
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.cuda import stream

import fp8comm
from fp8comm import _streams
from fp8comm.exchange import hops, node_sums, rounds
from fp8comm.kernels import Segment, Table, cuda
from fp8comm.overlap import Product, jobs
from fp8comm.overlap.tuning import Tuning
from fp8comm.parallel.fsdp.differences import DifferenceGather
from fp8comm.parallel.fsdp.gather import AllGather
from fp8comm.parallel.fsdp.reduce import ReduceScatter
from fp8comm.runtime import Handle, Job, communicator, handle
from fp8comm.runtime.peer_memory import PeerMemory
from fp8comm.runtime.queues import StreamQueue
from fp8comm.storage import state
from fp8comm.storage.state import _DeviceState
from fp8comm.transport import CollectiveTransport, PeerTransport, collective, peer, stamps
from tests.cuda import checker
from tests.distributed import groups
from tests.distributed.checked.helpers import finds, forked, values
from tests.distributed.parallel.fsdp import models

CPU = torch.device("cpu")


def background_sum(group):
    """Its input is freed, and other memory is taken, while it runs."""
    rounding = fp8comm.StochasticRounding()
    started = fp8comm.reduce_scatter(
        values(), "mxfp8", rounding=rounding, group=group, async_op=True
    )
    values()
    started.wait().sum()


def result_read_on_another_stream(group):
    started = fp8comm.all_gather(values(), "mxfp8", group=group, async_op=True)
    with stream(forked()):
        started.wait().dequantize()
    del started
    values()


def on_two_streams(make):
    """`make` gives a call that owns some memory. It runs on two streams, and is then freed."""

    def program(group):
        call = make(group)
        for each in (torch.cuda.current_stream(), torch.cuda.Stream()):
            with stream(each):
                call()
        del call
        values()

    return program


@on_two_streams
def one_plan(group):
    plan = fp8comm.AllReducePlan(values(), "mxfp8", group=group)
    return lambda: plan(values())


@on_two_streams
def one_residual(group):
    feedback = fp8comm.ErrorFeedback()
    return lambda: fp8comm.reduce_scatter(values(), "mxfp8", error_feedback=feedback, group=group)


@on_two_streams
def one_rounding(group):
    rounding = fp8comm.StochasticRounding()
    return lambda: fp8comm.quantize(values(), "mxfp8", rounding=rounding)


@on_two_streams
def one_userbuffers(group):
    options = {"buffers": fp8comm.Userbuffers(64), "group": group}
    return lambda: fp8comm.all_gather_matmul(values(), values((64, 8)), "mxfp8", **options)


@on_two_streams
def one_table(group):
    segments = (Segment(rows=1, cols=32, rows_per_run=1),) * 2
    table = Table(fp8comm.get_format("exact"), torch.float32, torch.float32, segments)
    return lambda: cuda.run(None, table, table, None, CPU)


def pipeline(group):
    fp8comm.matmul_reduce_scatter(values(), values((64, 64)), "mxfp8", group=group).sum()


def ring(group):
    fp8comm.all_gather_matmul(values(), values((64, 8)), "mxfp8", group=group)


def all_to_all_with_an_idle_rank(group):
    rows = 0 if group.rank() == 2 else 4
    fp8comm.all_to_all(values((2 * rows, 64)), "mxfp8", splits=[rows, rows, 0], group=group)


def training(wrap):
    def program(group):
        wrapping = {"group": group}
        model, _ = models.hooked(wrap, models.seeded(models.Language), CPU, wrapping)
        models.loss_of(model, CPU).backward()
        torch.optim.SGD(model.parameters()).step()

    return program


def differences_on_two_streams(group):
    """A gather's kernels write to the copy of the weights, and another stream reads it."""
    wrapping, model = {"group": group}, models.seeded(models.Language)
    model, hooks = models.hooked("fsdp", model, CPU, wrapping, weight_differences=True)
    models.loss_of(model, CPU).backward()
    with stream(torch.cuda.Stream()):
        hooks.state_dict()


def wait_within_a_capture(group):
    started = fp8comm.all_gather(values(), "mxfp8", group=group, async_op=True)
    with checker.capture():
        started.wait()


def in_peer_memory(program):
    def run(group):
        # A stamp that is read too early would end the program before the race is reported.
        with mock.patch.object(stamps, "require", lambda *args: None):
            program(groups.set_up(group, CPU, "1"))

    return run


def two_sums(group):
    for _ in range(2):
        fp8comm.reduce_scatter(values(), "mxfp8", group=group)


def replay_after_growth(group):
    plan = fp8comm.ReduceScatterPlan(x := values(), "mxfp8", group=group)
    with checker.capture() as graph:
        plan(x)
    fp8comm.reduce_scatter(values((4096, 64)), "mxfp8", group=group)
    graph.replay()


def two_gathers(group):
    for _ in range(2):
        fp8comm.all_gather(values(), "mxfp8", group=group)


@on_two_streams
def one_window(group):
    return lambda: fp8comm.reduce_scatter(values(), "mxfp8", group=group)


def at_two_priorities(group):
    queue, x = communicator(group).queue(CPU), values()
    for priority in (-1, -2):
        with queue.prioritized(priority):
            started = queue.start(x.neg_, [x])
    started.wait()


def matmul_at_a_priority(group):
    x = values((64, 64))
    Product([(x, x)]).compute(None, Tuning(gemm_priority=-1)).sum()


def in_rounds(per_node):
    def program(group):
        with mock.patch.object(rounds, "MAX_SCRATCH_BYTES", 0x1000):
            fp8comm.reduce_scatter(values((96, 64)), "mxfp8", ranks_per_node=per_node, group=group)

    return program


def in_rounds_with_no_stamps(per_node):
    def program(group):
        # Bytes that are overwritten may hold a stamp, whose check would end the program first.
        with mock.patch.object(stamps, "require", lambda *args: None):
            in_rounds(per_node)(group)

    return program


class Bug(NamedTuple):
    kind: str
    program: Callable
    function: Callable
    old: str
    new: str = "pass"
    ranks: int = 2


FORK, ACQUIRE = _streams.SideStream.forked, _streams.StreamGuard.acquire
FINISH, UPLOAD = CollectiveTransport._finish, cuda._Image.address_on
BUGS = {
    "a job does not wait for its input": Bug(
        "race", background_sum, FORK, "self._stream.wait_stream(caller)"
    ),
    "a job's input has no record_stream": Bug(
        "early free", background_sum, FORK, "tensor.record_stream(self._stream)"
    ),
    "a job's random key has no record_stream": Bug(
        "early free", background_sum, Job.submit, "(self._options, ", "("
    ),
    "wait() does not wait": Bug(
        "race", background_sum, Handle.wait, "self._pending is not None", "False"
    ),
    "a result has no record_stream": Bug(
        "early free", result_read_on_another_stream, Handle.wait, "(self._results)", "()"
    ),
    "a plan's buffer is not waited for": Bug(
        "race", one_plan, ACQUIRE, "stream.wait_stream(self._stream)"
    ),
    "a plan's buffer has no record_stream": Bug(
        "early free", one_plan, ACQUIRE, "tensor.record_stream(stream)"
    ),
    "a residual is not waited for": Bug(
        "race", one_residual, fp8comm.ErrorFeedback._advance, "self._turns.acquire", "slice"
    ),
    "the rounding's counter is not waited for": Bug(
        "race", one_rounding, state._DeviceState.on, "self._turns.acquire", "slice"
    ),
    "Userbuffers are not waited for": Bug(
        "race",
        one_userbuffers,
        fp8comm.Userbuffers._reserved,
        "self._turns[device].acquire",
        "slice",
    ),
    "a table's upload is not waited for": Bug(
        "race", one_table, UPLOAD, "stream.wait_event(self._uploaded)"
    ),
    "a table has no record_stream": Bug(
        "early free", one_table, UPLOAD, "self._memory.record_stream(stream)"
    ),
    "a pipeline drops its jobs": Bug("early free", pipeline, jobs.Jobs.submit, "((job,", "((None,"),
    "a pipeline returns before its jobs end": Bug(
        "race", pipeline, jobs.Jobs.running, "handle.wait()"
    ),
    "a ring decodes before a shard has arrived": Bug("race", ring, Job.pauses, "handle.wait()"),
    "a batch is not waited for": Bug("race", ring, FINISH, "work.wait()"),
    "a ring is not batched": Bug(
        "hang",
        ring,
        collective._batch,
        "dist.batch_isend_irecv(batch)",
        "[getattr(group, op.op.__name__[1:])([op.tensor], op.peer, 0) for op in batch]",
    ),
    "a rank with nothing to move skips an all-to-all": Bug(
        "hang",
        all_to_all_with_an_idle_rank,
        CollectiveTransport.send,
        "is Pattern.ALL_TO_ALL",
        "is Pattern.ALL_TO_ALL and sends",
        ranks=3,
    ),
    "a round is added up before it has arrived": Bug(
        "race",
        in_rounds_with_no_stamps(2),
        CollectiveTransport.wait,
        "self._finish(started, posted[2])",
        ranks=4,
    ),
    "two rounds in flight have the same bytes": Bug(
        "race", in_rounds_with_no_stamps(None), hops.Space.reserve, "(index % IN_FLIGHT)", "0"
    ),
    "two rounds in peer memory share a channel": Bug(
        "hang",
        in_peer_memory(in_rounds(None)),
        peer._script,
        "(transfer.round or 0) % 2",
        "0",
    ),
    "the ranks of a diagonal start the two hops in the other order": Bug(
        "hang",
        in_rounds_with_no_stamps(2),
        node_sums.build,
        "hops.pipeline(first_hop, second_hop)",
        "hops.pipeline(*[first_hop, second_hop][:: 1 if network.rank in (0, 3) else -1])",
        ranks=4,
    ),
    "DDP's future is completed on the wrong stream": Bug(
        "race", training("ddp"), handle._Work.get_future, "if pending else", "if False else"
    ),
    "FSDP's gather runs in the background unasked": Bug(
        "race",
        training("fsdp"),
        AllGather._submit,
        "in_background, [self.hooks.counters])",
        "True, [self.hooks.counters]) and None",
    ),
    "the copy of the weights is not waited for": Bug(
        "race",
        differences_on_two_streams,
        DifferenceGather._acquire,
        "self._guard.acquire",
        "slice",
    ),
    "FSDP's reduction runs in the background": Bug(
        "race", training("fsdp"), ReduceScatter._reduce, "out, async_op,", "out, True,"
    ),
    "FSDP's gradients are dropped once their packing is enqueued": Bug(
        "early free", training("fsdp"), ReduceScatter.__call__, "return None", "buffer.tensors = []"
    ),
    "a sum does not wait for its peers' bytes": Bug(
        "race",
        in_peer_memory(two_sums),
        PeerTransport.acquire_peers,
        "self.window.signals.take(peer, script.channel + chunk)",
    ),
    "a sum does not wait for its readers": Bug(
        "hang",
        in_peer_memory(two_sums),
        PeerTransport.release_peers,
        "self.window.signals.take(peer, DONE)",
    ),
    "a signal is never taken": Bug(
        "stale signal",
        in_peer_memory(lambda group: fp8comm.reduce_scatter(values(), "mxfp8", group=group)),
        PeerTransport.release_peers,
        "self.window.signals.take(peer, DONE)",
    ),
    "a gather pulls before it waits": Bug(
        "race",
        in_peer_memory(two_gathers),
        PeerTransport.wait,
        "window.signals.take(peer, script.channel + chunk)",
        "window.peers[peer].sum(), window.signals.take(peer, script.channel + chunk)",
    ),
    "a gather says that it is done before it pulls": Bug(
        "race",
        in_peer_memory(two_gathers),
        PeerTransport.wait,
        "window.signals.put(peer, DONE)",
        "window.signals.put(peer, DONE), window.peers[peer].sum()",
    ),
    "a window that a graph has captured is dropped": Bug(
        "capture",
        in_peer_memory(replay_after_growth),
        PeerMemory._map,
        "self._captured += [old]",
        "self._captured += []",
    ),
    "a state stays on the host": Bug(
        "wrong device",
        lambda group: fp8comm.quantize(values(), "fp8", scale=fp8comm.DelayedScaling()),
        _DeviceState.on,
        "move(self._tensor, device)",
        "self._tensor",
    ),
    "a frame stays on the host": Bug(
        "wrong device", two_gathers, _streams.upload, "has_streams(device)", "False"
    ),
    "two streams share a window": Bug(
        "race", in_peer_memory(one_window), _streams.StreamOrder.acquire, "self._last.join()"
    ),
    "jobs of two priorities run at once": Bug(
        "race", at_two_priorities, StreamQueue.start, "self._last.join()"
    ),
    "a matmul at a priority is not waited for": Bug(
        "race", matmul_at_a_priority, _streams.at_priority, "side.mark().join()"
    ),
    "a capture waits for earlier work": Bug(
        "capture",
        wait_within_a_capture,
        _streams.Mark.join,
        "if self._captured",
        "if True or self._captured",
    ),
}


def plant(monkeypatch, function, old, new):
    """Recompile `function` with `old` replaced. Its whole file is compiled, to keep its closure."""
    function = inspect.unwrap(function)
    original, source = function.__code__, inspect.getsource(function)
    assert old in source, f"{function.__qualname__} has changed: plant this bug anew"
    text = Path(original.co_filename).read_text().replace(source, source.replace(old, new))
    (changed,) = (
        code
        for code in nested_code(compile(text, original.co_filename, "exec"))
        if (code.co_name, code.co_firstlineno) == (original.co_name, original.co_firstlineno)
    )
    monkeypatch.setattr(function, "__code__", changed)


def nested_code(code):
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield each
            yield from nested_code(each)


@pytest.mark.parametrize("is_planted", [False, True])
@pytest.mark.parametrize(
    "bug", [pytest.param(b, id=name, marks=pytest.mark.ranks(b.ranks)) for name, b in BUGS.items()]
)
def test_the_checker_finds_a_bug_only_once_it_is_planted(bug, is_planted, fresh_group, monkeypatch):
    if is_planted:
        plant(monkeypatch, bug.function, bug.old, bug.new)
    with finds(bug.kind, unless=not is_planted, among_others=True):
        bug.program(fresh_group)
