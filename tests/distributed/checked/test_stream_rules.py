"""The checker itself, on programs of a few lines: streams, memory, capture and host syncs."""

import dataclasses

import pytest
import torch
from torch.cuda import Stream, current_stream, stream

from fp8comm import kernels
from tests.cuda import checker
from tests.cuda.launches import dense_table
from tests.distributed.checked.helpers import finds, forked

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("waits", [False, True])
def test_a_read_must_wait_for_another_streams_write(waits):
    with finds("race", unless=waits):
        x = torch.zeros(4)
        with stream(side := forked()):
            x.add_(1)
        if waits:
            current_stream().wait_stream(side)
        assert x.sum() == 4


@pytest.mark.parametrize("waits", [False, True])
def test_fresh_memory_may_still_be_in_use_on_its_own_stream(waits):
    with finds("race", unless=waits):
        torch.zeros(4)
        x = torch.empty(4)
        with stream(forked() if waits else Stream()):
            x.fill_(1)


@pytest.mark.parametrize(("columns", "is_apart"), [(slice(4, 8), True), (slice(3, 8), False)])
def test_only_the_same_bytes_race(columns, is_apart):
    with finds("race", unless=is_apart):
        x = torch.zeros(3, 8)
        with stream(forked()):
            x[:, :4].add_(1)
        x[:, columns].add_(1)


@pytest.mark.parametrize("touched", ["home", "message", "neither"])
def test_a_kernel_touches_only_its_part_of_each_listed_buffer(touched):
    flat = dense_table("mxfp8", [(1, 32)], torch.float32, peers=2)
    table = dataclasses.replace(flat, homes=(kernels.Home(1, 0, 128),), peer_stride=128)
    with finds("race", unless=touched == "neither"):
        tensors = [torch.zeros(64), torch.zeros(64)]
        messages = [torch.zeros(128, dtype=torch.uint8) for _ in table.peers]
        with stream(forked()):
            kernels.pack(table, tensors, messages)
        tensors[touched == "home"].add_(1)
        messages[touched == "message"][table.peers[1].packed_offset].add_(1)


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait"])
def test_memory_must_not_be_freed_while_another_stream_uses_it(remedy):
    with finds("early free", unless=remedy):
        x = torch.zeros(4)
        with stream(side := forked()):
            x.sum()
        if remedy == "record_stream":
            x.record_stream(side)
        del x
        if remedy == "wait":
            current_stream().wait_stream(side)
        torch.empty(4)


def test_a_storage_resized_to_nothing_is_freed():
    with finds("early free"):
        x = torch.zeros(4)
        with stream(forked()):
            x.sum()
        x.untyped_storage().resize_(0)
        torch.empty(4)


def test_a_capture_cannot_wait_for_earlier_work():
    before = current_stream().record_event()
    with finds("capture"), checker.capture():
        before.wait()


def test_a_captured_event_is_of_no_use_afterwards():
    with checker.capture():
        within = current_stream().record_event()
    with finds("capture"):
        within.wait()


@pytest.mark.parametrize("joins", [False, True])
def test_a_capture_must_join_the_streams_that_it_forks(joins):
    with finds("capture", unless=joins), checker.capture():
        with stream(side := forked()):
            torch.zeros(4)
        if joins:
            current_stream().wait_stream(side)


READS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu().tolist(),
    "copy": lambda x: x.to("cpu", copy=True)[0].item(),
    "upload": lambda x: torch.tensor([1], device=x.device),
    "synchronize": lambda x: current_stream().synchronize(),
}


@pytest.mark.parametrize("read", READS)
def test_host_syncs_are_counted_and_refused_in_a_capture(read):
    with checker.host_syncs() as syncs:
        READS[read](torch.ones(2))
        for side in (Stream(), forked()):
            with stream(side):
                READS[read](torch.ones(2))
    assert [each.drains_caller for each in syncs] == [True, False, True]
    with finds("capture"), checker.capture():
        READS[read](torch.ones(2))


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("is_on_its_stream", [False, True])
def test_what_the_host_has_waited_for_precedes_every_stream(read, is_on_its_stream):
    with finds("race", unless=is_on_its_stream):
        x = torch.zeros(4)
        with stream(side := forked()):
            x.add_(1)
        with stream(side if is_on_its_stream else forked()):
            READS[read](torch.ones(2))
        x.add_(1)


@pytest.mark.parametrize("blocks", [False, True])
def test_memory_may_be_freed_once_a_blocking_copy_has_read_it(blocks):
    with finds("early free", unless=blocks):
        x = torch.zeros(4)
        with stream(forked()):
            x.to("cpu", non_blocking=not blocks)
        del x
        torch.empty(4)


def in_the_library(source, **tensors):
    return eval(source, {"__name__": "fp8comm.example", "torch": torch, **tensors})


@pytest.mark.parametrize(
    ("source", "is_right"),
    [
        ("x + torch.ones(4)", False),
        ("x + torch.ones(4, device=x.device)", True),
        ("x + torch.ones(4).to(x.device)", True),
        ("x * torch.ones(())", True),
        ("torch.cat([x, x.cpu() * 2])", False),
        ("x.cpu() + torch.zeros(4, device=x.cpu().device)", True),
        ("x.copy_(torch.arange(4))", True),
        ("x[torch.arange(2)]", True),
        ("x.numpy()", False),
        ("x.cpu().numpy()", True),
        ("torch.distributed.all_reduce(torch.ones(4))", False),
    ],
)
def test_the_library_must_keep_the_hosts_tensors_from_the_gpus(source, is_right):
    with finds("wrong device", unless=is_right):
        in_the_library(source, x=torch.ones(4))
