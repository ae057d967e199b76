"""A seeded mix of calls that all ranks make, each at a random pace of its own."""

import functools
import random
import time

import torch

import fp8comm
from fp8comm.transport import HostWindow, SymmetricWindow
from fp8comm.transport.peer import DONE, FIRST_CHUNK
from tests.distributed import oracle

FORMATS = ("mxfp8", "nvfp4", "exact", "int4_hadamard")
MAX_IN_FLIGHT = 6


def slow_down(monkeypatch, rank, dropped=lambda channel: False):
    """Pause at random around signals. Those on `dropped` channels are neither sent nor awaited."""
    pace = random.Random(rank)

    class Uneven:
        def __init__(self, signals):
            self.put, self.take = (
                functools.partial(self.flip, f) for f in (signals.put, signals.take)
            )
            self.sign, self._stranger = signals.sign, signals.stranger

        def stranger(self, peers, stamp):
            # A stamp that is read too early would raise, and leave no wrong value to count.
            return None if dropped(DONE) or dropped(FIRST_CHUNK) else self._stranger(peers, stamp)

        def flip(self, original, peer, channel):
            pause(pace)
            if not dropped(channel):
                original(peer, channel)
            pause(pace)

    def connect(window, *arguments, original):
        original(window, *arguments)
        window.signals = Uneven(window.signals)

    for kind in (HostWindow, SymmetricWindow):
        monkeypatch.setattr(
            kind, "connect", functools.partialmethod(connect, original=kind.connect)
        )


def pause(pace):
    if pace.random() < 0.02:
        time.sleep(pace.expovariate(2000))


def count_wrong(group, device, calls, kinds=None, cases_of_each=6):
    """Results are read late, and handles are waited for in any order."""
    program, wrong, pending = random.Random(0), 0, []
    cases = [
        kind(Case(group, device, program, seed))
        for seed, kind in enumerate((kinds or KINDS) * cases_of_each)
    ]
    for done in range(1, calls + 1):
        start, expected = program.choice(cases)
        pending.append((start(program.random() < 0.4), expected))
        while len(pending) > (program.randrange(MAX_IN_FLIGHT) if done < calls else 0):
            result, expected = pending.pop(program.randrange(len(pending)))
            result = result.wait() if isinstance(result, fp8comm.Handle) else result
            result = result if isinstance(result, torch.Tensor) else result.dequantize()
            wrong += not torch.equal(result.cpu(), expected)
    return wrong


class Case:
    def __init__(self, group, device, program, seed):
        self.rank, self.size, self.group = group.rank(), group.size(), group
        self.fmt, self.width = program.choice(FORMATS), program.choice([64, 96, 200])
        rows = [program.choice([0, 1, 3, 40, 150]) for _ in range(self.size)]
        self.uneven = [oracle.values(r, (n, self.width), seed=seed) for r, n in enumerate(rows)]
        self.even = oracle.everyone(self.size, (program.choice([1, 7, 90]), self.width), seed=seed)
        self.shard, self.x = (each[self.rank].to(device) for each in (self.uneven, self.even))
        self.eye = torch.eye(self.width, dtype=torch.bfloat16, device=device)
        self.root = program.randrange(self.size)

    def start(self, call, x, **options):
        options |= {"group": self.group}
        return lambda async_op: call(x.clone(), self.fmt, async_op=async_op, **options)


def gather(c):
    return c.start(fp8comm.all_gather, c.shard), oracle.gathered(c.uneven, c.fmt)


def gather_with_one_scale(c):
    def start(async_op):
        return fp8comm.all_gather(c.x, "fp8", shared_scale=True, group=c.group, async_op=async_op)

    return start, oracle.decoded(torch.cat(c.even), "fp8", torch.bfloat16)


def scatter(c):
    return c.start(fp8comm.reduce_scatter, c.x), oracle.scattered(c.even, c.fmt, c.rank)


def reduce(c):
    return c.start(fp8comm.all_reduce, c.x), oracle.reduced(c.even, c.fmt)


def two_levels(c):
    nodes = [list(range(c.size))[first : first + 2] for first in range(0, c.size, 2)]
    expected = oracle.scattered(c.even, c.fmt, c.rank, nodes=nodes if c.size > 2 else None)
    return c.start(fp8comm.reduce_scatter, c.x, ranks_per_node=2), expected


def all_to_all(c):
    mine = [oracle.pieces(each, c.size)[c.rank] for each in c.uneven]
    return c.start(fp8comm.all_to_all, c.shard), oracle.gathered(mine, c.fmt)


def broadcast(c):
    def start(async_op):
        x = c.x if c.rank == c.root else None
        return fp8comm.broadcast(x, c.root, c.fmt, group=c.group, async_op=async_op)

    return start, oracle.gathered([c.even[c.root]], c.fmt)


def planned(c):
    plan, expected = fp8comm.ReduceScatterPlan(c.x, c.fmt, group=c.group), scatter(c)[1]
    out = functools.partial(c.x.new_empty, expected.shape)
    return lambda async_op: plan(c.x, out=out(), async_op=async_op), expected


def planned_gather(c):
    plan, expected = fp8comm.AllGatherPlan(c.shard, c.fmt, group=c.group), gather(c)[1]
    return lambda _: plan(c.shard).dequantize(), expected


def overlapped_gather(c):
    def start(is_bulk):
        method = "bulk" if is_bulk else "ring_exchange"
        return fp8comm.all_gather_matmul(c.shard, c.eye, c.fmt, method=method, group=c.group)

    return start, gather(c)[1]


def overlapped_scatter(c):
    def start(is_bulk):
        method = "bulk" if is_bulk else "ring_exchange"
        return fp8comm.matmul_reduce_scatter(c.x, c.eye, c.fmt, method=method, group=c.group)

    return start, scatter(c)[1]


KINDS = [
    gather,
    gather_with_one_scale,
    scatter,
    reduce,
    two_levels,
    all_to_all,
    broadcast,
    planned,
    planned_gather,
    overlapped_gather,
    overlapped_scatter,
]
