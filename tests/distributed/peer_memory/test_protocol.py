"""Values, under random delays, on both schedules."""

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.runtime import leases, peer_memory
from fp8comm.transport import CollectiveTransport, GlooTransport, peer
from tests.distributed import groups, oracle
from tests.distributed.peer_memory import mixed_calls


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    monkeypatch.setattr(GlooTransport, "chunk_bytes", 2048)
    monkeypatch.setattr(leases, "_OWN_WINDOW_BYTES", 8192)


@pytest.mark.ranks(4)
@pytest.mark.unchecked
@pytest.mark.parametrize("calls", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_mixed_calls_give_no_wrong_value(calls, new_group, device, rank, monkeypatch):
    mixed_calls.slow_down(monkeypatch, rank)
    assert mixed_calls.count_wrong(new_group(), device, calls) == 0


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("prefers_collectives", [False, True])
def test_every_kind_of_call_is_right(prefers_collectives, new_group, device, rank, monkeypatch):
    mixed_calls.slow_down(monkeypatch, rank)
    group = new_group("1", prefers_collectives)
    assert mixed_calls.count_wrong(group, device, 100, cases_of_each=2) == 0
    assert set(groups.mapped(device, group)) >= {peer_memory.JOBS, 0}


@pytest.mark.ranks(4)
@pytest.mark.unchecked
@pytest.mark.parametrize("missing", ["the wait for bytes", "the wait for readers"])
def test_the_mixed_calls_find_a_missing_wait(missing, new_group, device, rank, monkeypatch):
    def is_dropped(channel):
        return is_planted and (channel == peer.DONE) == (missing == "the wait for readers")

    def unagreed(c):  # Ranks that read stale descriptors would fail in many ways, and apart.
        return c.start(fp8comm.reduce_scatter, c.x, agree=False), mixed_calls.scatter(c)[1]

    mixed_calls.slow_down(monkeypatch, rank, is_dropped)
    group = new_group()
    for is_planted in (False, True):
        wrong = torch.tensor(mixed_calls.count_wrong(group, device, 300, [unagreed]))
        dist.all_reduce(wrong)
        assert bool(wrong) == is_planted


@pytest.mark.ranks(2, 3)
def test_once_mapped_nothing_goes_through_the_backend(new_group, device, monkeypatch):
    group = new_group()
    kinds = [kind for kind in mixed_calls.KINDS if kind is not mixed_calls.two_levels]
    monkeypatch.setattr(leases, "_OWN_WINDOW_BYTES", 1 << 30)
    mixed_calls.count_wrong(group, device, 40, kinds, cases_of_each=1)
    for kind in (GlooTransport, CollectiveTransport):
        monkeypatch.setattr(kind, "send", None)
    assert mixed_calls.count_wrong(group, device, 40, kinds, cases_of_each=1) == 0


@pytest.mark.ranks(4)
def test_a_two_level_sum_sends_only_between_nodes(new_group, device, rank, monkeypatch):
    monkeypatch.setenv("FP8COMM_NODE", "ab"[rank % 2])
    group, inputs, peers = new_group(), oracle.everyone(4, (64, 96)), set()
    scatter = fp8comm.ReduceScatterPlan(inputs[rank].to(device), "mxfp8", group=group)

    def post(self, transfer, buffer, purpose, original):
        peers.update(span.peer for chunk in transfer.sends for span in chunk)
        return original(self, transfer, buffer, purpose)

    for kind in (GlooTransport, CollectiveTransport):
        monkeypatch.setattr(kind, "post", lambda *args, f=kind.post: post(*args, f))
    expected = oracle.scattered(inputs, "mxfp8", rank, nodes=[[0, 2], [1, 3]])
    oracle.assert_same(scatter(inputs[rank].to(device)), expected)
    assert peers == {rank ^ 1}


@pytest.mark.ranks(2)
def test_a_sum_is_packed_into_and_read_from_mapped_memory(new_group, device, rank, monkeypatch):
    group, inputs = new_group(), oracle.everyone(2, (64, 96))
    scatter = fp8comm.ReduceScatterPlan(x := inputs[rank].to(device), "mxfp8", group=group)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", None)
        patch.setattr(scatter._collective.lease.transport, "_pull", None)
        y = scatter(x)
    oracle.assert_same(y, oracle.scattered(inputs, "mxfp8", rank))


@pytest.mark.ranks(2, 3)
def test_any_number_of_gathers_may_be_in_flight(new_group, device, rank, size):
    group, inputs = new_group(), [oracle.everyone(size, (8, 64), seed=n) for n in range(40)]
    options = {"group": group, "async_op": True, "agree": False}
    handles = [fp8comm.all_gather(each[rank].to(device), "mxfp8", **options) for each in inputs]
    for handle, each in reversed(list(zip(handles, inputs, strict=True))):
        oracle.assert_same(handle.wait().dequantize(), oracle.gathered(each, "mxfp8"))


@pytest.mark.ranks(2)
def test_calls_beside_a_ring_have_memory_of_their_own(new_group, device, rank):
    group, inputs, inner = new_group(), oracle.everyone(2, (40, 64)), []
    x, eye = inputs[rank].to(device), torch.eye(64, dtype=torch.bfloat16, device=device)

    def beside():
        inner.append(fp8comm.all_gather_matmul(-x, eye, "mxfp8", group=group))
        inner.append(fp8comm.reduce_scatter(x, "mxfp8", group=group))

    y = fp8comm.all_gather_matmul(x, eye, "mxfp8", beside=beside, group=group)
    oracle.assert_same(y, oracle.gathered(inputs, "mxfp8"))
    oracle.assert_same(inner[0], -y)
    oracle.assert_same(inner[1], oracle.scattered(inputs, "mxfp8", rank))
