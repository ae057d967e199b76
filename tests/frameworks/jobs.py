"""What the jobs of Megatron and DeepSpeed share, and how their tests read them."""

import json
import re
from unittest import mock

import torch
import torch.distributed as dist

from fp8comm.parallel.choosing.race import Race
from tests.frameworks.ranks import loopback_bytes

STEPS, SAVED_AT, VOCABULARY = 20, 15, 64


def tokens(step, rank, shape=(2, 17)):
    """Rows in which each token is followed by one of four others, so that the loss can fall."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    first = torch.randint(VOCABULARY, (shape[0], 1), generator=generator)
    return (first + torch.randint(1, 5, shape, generator=generator).cumsum(1)) % VOCABULARY


def mean(loss):
    dist.all_reduce(total := loss.detach().float().clone())
    return total.item() / dist.get_world_size()


def interface_bytes(call):
    """The least that all ranks send in one of three calls, since retransmissions only add."""
    counts = []
    for _ in range(3):
        dist.barrier()
        before = loopback_bytes()
        dist.barrier()
        call()
        dist.barrier()
        counts.append(loopback_bytes() - before)
    return min(counts)


def winning(side):
    """Lets "auto" run and compare its collectives, and then find that only `side` is faster."""
    measure = Race.seconds

    def seconds(race, budget):
        measure(race, 0.0)
        return (2.0, 1.0) if race._link.side == side else (1.0, 2.0)

    return mock.patch.object(Race, "seconds", seconds)


def error_of(call):
    try:
        call()
    except (RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def report(name, **results):
    if dist.get_rank() == 0:
        print(f"\nRESULT {json.dumps([name, results])}", flush=True)


def results(environment, job, ranks, folder, **variables):
    """Run a job on sockets, which the interface sees, and return what it reported."""
    variables |= {"FP8COMM_PEER_MEMORY": "0", "TRITON_CACHE_DIR": str(folder)}
    output = environment.run("-m", f"tests.frameworks.{job}", folder, ranks=ranks, env=variables)
    print(*(lines := re.findall("^RESULT (.*)", output, re.M)), sep="\n")
    return dict(map(json.loads, lines))


def assert_follows_stock(result):
    stock, losses = torch.tensor(result["stock"]), torch.tensor(result["losses"])
    assert len(losses) == STEPS and stock[-3:].mean() < 0.95 * stock[:3].mean(), stock
    assert 0 < (losses / stock - 1).abs().max() < 0.005, losses / stock
