"""Which stream waits for which, on a stand-in for `torch.cuda` that knows CUDA's capture rule."""

import contextlib
import types

import pytest
import torch

from fp8comm._streams import StreamGuard
from fp8comm.runtime import Communicator
from fp8comm.runtime.health import Health
from fp8comm.runtime.queues import StreamQueue

GPU = torch.device("cuda", 0)


class Stream:
    def __init__(self, device=None, priority=0):
        self.capturing = False
        self.waited_for = []

    def record_event(self):
        return types.SimpleNamespace(stream=self, captured=self.capturing)

    def wait_event(self, event):
        if self.capturing and not event.captured:
            raise RuntimeError("dependency created on uncaptured work in another stream")
        if event.captured and not event.stream.capturing:
            raise RuntimeError("operation not permitted on an event last recorded in a capture")
        if event.captured and not self.capturing:
            self.capturing = True
            event.stream.members.append(self)
            self.members = event.stream.members
        self.waited_for.append(event.stream)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


@pytest.fixture(autouse=True)
def _cuda(monkeypatch):
    current = [Stream()]

    @contextlib.contextmanager
    def stream(chosen):
        current.append(chosen)
        try:
            yield chosen
        finally:
            current.pop()

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", stream)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: current[-1])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1].capturing)


@contextlib.contextmanager
def capture():
    origin = Stream()
    origin.capturing, origin.members = True, [origin]
    with torch.cuda.stream(origin):
        yield origin
    for member in origin.members:
        member.capturing = False


def test_a_turn_waits_for_the_last_one_only_on_another_stream():
    turns, first = StreamGuard(), torch.cuda.current_stream()
    turns.acquire(GPU, [])
    turns.acquire(GPU, [])
    with torch.cuda.stream(Stream()) as second:
        turns.acquire(GPU, [])
    assert (first.waited_for, second.waited_for) == ([], [first])


def test_turns_are_ordered_within_a_capture_and_not_across_its_edge():
    turns, side = StreamGuard(), Stream()
    turns.acquire(GPU, [])
    with capture() as origin:
        turns.acquire(GPU, [])
        side.wait_stream(origin)
        with torch.cuda.stream(side):
            turns.acquire(GPU, [])
        turns.acquire(GPU, [])
    assert origin.waited_for == [side]


def test_a_blocking_job_follows_one_in_flight():
    lane, caller = (
        StreamQueue(types.SimpleNamespace(device=GPU), Health()),
        torch.cuda.current_stream(),
    )
    handle = lane.start(torch.cuda.current_stream)
    lane.run(lambda: None)
    lane.run(lambda: None)
    (own,) = caller.waited_for
    assert handle.wait() is own
    assert own.waited_for == [caller]


def test_a_handle_joins_within_its_own_capture_alone():
    lane = StreamQueue(types.SimpleNamespace(device=GPU), Health())
    before = lane.start(lambda: None)
    with capture() as first:
        before.wait()
        within = lane.start(torch.cuda.current_stream)
        own = within.wait()
    within.wait()
    with capture() as second:
        within.wait()
        lane.run(lambda: None)
    assert first.waited_for == [own]
    assert second.waited_for == torch.cuda.current_stream().waited_for == []


@pytest.mark.parametrize(("bound", "index"), [(None, 0), (torch.device("cuda", 3), 3)])
def test_received_data_goes_to_the_gpu_that_the_group_is_bound_to(bound, index):
    comm = types.SimpleNamespace(_gpu=bound)
    assert Communicator.device_of_type(comm, "cuda") == torch.device("cuda", index)


def test_gloo_cannot_send_a_cuda_tensor_point_to_point():
    comm = types.SimpleNamespace(backends={"cpu": "gloo", "cuda": "gloo"})
    assert not Communicator.has_pairs(comm, GPU)
