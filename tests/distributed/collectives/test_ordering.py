"""NCCL matches calls by their order alone, so its schedule is checked for that on gloo."""

import gc
import itertools
import random
import time

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.runtime.communicator import _communicators
from tests.distributed import groups
from tests.distributed.oracle import assert_same


def _members(group):
    """The ranks of a subgroup of the world, or all of them."""
    made = (comm._subgroups._made for comm in list(_communicators.values()))
    found = [ranks for of_comm in made for (_, ranks), sub in of_comm.items() if sub is group]
    return found[0] if found else tuple(range(dist.get_world_size()))


@pytest.fixture
def issued(monkeypatch):
    """Each torch.distributed call: its name, its group, and its bytes from and to each member."""
    log = []

    def spy(name, sizes):
        original = getattr(dist, name)

        def call(*args, **kwargs):
            log.append((name, kwargs.get("group"), *sizes(*args)))
            return original(*args, **kwargs)

        monkeypatch.setattr(dist, name, call)

    def to_all(nbytes):
        return [[nbytes] * dist.get_world_size()] * 2

    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    spy(gather, lambda out, x: to_all(x.nbytes))
    spy("broadcast", lambda x: to_all(x.nbytes))
    spy("all_to_all_single", lambda out, x, receives, sends: (receives, sends))
    spy("batch_isend_irecv", lambda ops: [(o.op.__name__, o.peer, o.tensor.nbytes) for o in ops])
    return log


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("ranks_per_node", [None, 2])
def test_all_ranks_issue_one_sequence_and_wait_issues_nothing(ranks_per_node, issued, rank, size):
    group = dist.new_group(backend="gloo")
    groups.set_up(group, torch.device("cpu"), "0", prefers_collectives=True)
    options = {"group": group, "async_op": True}
    nodes = {"ranks_per_node": ranks_per_node, **options}
    handles = [
        fp8comm.all_gather(torch.ones(rank, 64), "nvfp4", shared_scale=True, **nodes),
        fp8comm.all_gather([torch.ones(rank, 2)] * 30, "mxfp8", **nodes),
        fp8comm.reduce_scatter(torch.ones(2, 64), "mxfp8", **nodes),
        fp8comm.reduce_scatter(torch.ones(0, 64), "mxfp8", **nodes),
        fp8comm.all_reduce(torch.ones(1), "fp8", **nodes),
        fp8comm.all_to_all(torch.ones(rank, 64), "mxfp4", **options),
        fp8comm.broadcast(torch.ones(64), 1, "fp8", **options),
    ]
    before_waiting = list(issued)
    for handle in handles[rank:] + handles[:rank]:
        handle.wait()
    assert issued == before_waiting

    logs = [None] * size
    dist.all_gather_object(logs, [(name, _members(on), *sizes) for name, on, *sizes in issued])
    assert len(before_waiting) > 2 * len(handles)
    collectives = [[call for call in log if call[0] != "batch_isend_irecv"] for log in logs]
    while any(collectives):  # Some call must be next for all its members, until none is left.
        heads = {rank: log[0][:2] for rank, log in enumerate(collectives) if log}
        ready = [call for call in heads.values() if all(heads.get(r) == call for r in call[1])]
        assert ready, f"the ranks wait for each other in {heads}"
        step = [collectives[member].pop(0) for member in ready[0][1]]
        _, _, receives, sends = zip(*step, strict=True)
        assert list(map(tuple, receives)) == list(zip(*sends, strict=True))

    def sizes(rank, kind, peer):
        ops = (op for name, _, *batch in logs[rank] if name == "batch_isend_irecv" for op in batch)
        return [nbytes for *way, nbytes in ops if way == [kind, peer]]

    for sender, receiver in itertools.permutations(range(size), 2):
        assert sizes(sender, "isend", receiver) == sizes(receiver, "irecv", sender)


def mixed_call(step, choices, rank, size):
    """Starts one call. Returns a function that waits for it and checks the result."""
    kind, rows = choices.randrange(5), size * choices.randrange(1, 300, 37)
    agree = choices.random() < 0.3
    # Multiples of a power of two up to 16, which MXFP8 holds exactly, as it does their sums.
    pattern = (torch.arange(rows * 32).view(rows, 32) * 7 % 5 - 2) * 2.0 ** (step % 9)
    inputs = [pattern.roll(r + step, 1) for r in range(size)]
    x, options = inputs[rank].clone(), {"async_op": True, "agree": agree}
    if kind == 0:
        handle, expected = fp8comm.all_gather(x, "mxfp8", **options), torch.cat(inputs)
    elif kind == 1:
        handle = fp8comm.reduce_scatter(x, "mxfp8", **options)
        expected = sum(inputs).chunk(size)[rank]
    elif kind == 2:
        handle, expected = fp8comm.all_reduce(x, "mxfp8", **options), sum(inputs)
    elif kind == 3:
        handle = fp8comm.all_to_all(x, "mxfp8", **options)
        expected = torch.cat([each.chunk(size)[rank] for each in inputs])
    else:
        fp8comm.send(x, (rank + 1) % size, "mxfp8", async_op=True)
        handle, expected = fp8comm.recv((rank - 1) % size, async_op=True), inputs[rank - 1]

    def check():
        result = handle.wait()
        assert torch.equal(result if torch.is_tensor(result) else result.dequantize(), expected)

    return check


def live_bytes():
    gc.collect()
    storages = (each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor)
    tensors = {each.data_ptr(): each.nbytes() for each in storages if each.device.type == "cpu"}
    return sum(tensors.values())


@pytest.mark.ranks(3)
@pytest.mark.unchecked
@pytest.mark.parametrize("half", [600, pytest.param(2500, marks=pytest.mark.slow)])
def test_mixed_calls_with_a_slow_rank_and_the_users_own_messages(half, rank, size):
    """The shapes are few, so that the cache of layouts has them all by halfway."""
    shared, private, in_flight, held = random.Random(0), random.Random(rank), [], []
    for step in range(2 * half):
        if rank == 1 and step % 50 == 0:
            time.sleep(0.01)
        in_flight.append(mixed_call(step, shared, rank, size))
        if step % 7 == 0:
            note = torch.zeros(3)
            receiving = dist.irecv(note, (rank + 1) % size)
            dist.send(torch.full((3,), step + 0.5), (rank - 1) % size)
            receiving.wait()
            assert_same(note, torch.full((3,), step + 0.5))
        while len(in_flight) > (0 if step % half == half - 1 else 6):
            in_flight.pop(private.randrange(len(in_flight)))()
        if step % half == half - 1:
            held.append((live_bytes(), len(gc.get_objects())))
    (bytes_halfway, objects_halfway), (bytes_at_end, objects_at_end) = held
    assert bytes_at_end - bytes_halfway < 2**18
    assert objects_at_end - objects_halfway < half  # Fewer than one for each call.
