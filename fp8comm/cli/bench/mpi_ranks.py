"""The program of `mpi.Baseline`'s ranks. It imports neither torch nor fp8comm.

Each rank sleeps on a pipe of its own until a line names a collective, a size and a repeat count.
"""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from mpi4py import MPI


@functools.lru_cache(maxsize=1)
def prepared(collective: str, nbytes: int) -> Callable[[], None]:
    # Not every MPI has bfloat16, and none adds it faster than integers of the same width.
    world, x = MPI.COMM_WORLD, np.ones(nbytes // 2, np.int16)
    call, count = {
        "all_gather": (world.Allgather, len(x) * world.size),
        "reduce_scatter": (world.Reduce_scatter_block, len(x) // world.size),
        "all_reduce": (world.Allreduce, len(x)),
    }[collective]
    run = functools.partial(call, x, out := np.zeros(count, np.int16))
    run()
    assert (out == (1 if collective == "all_gather" else world.size)).all()
    return run


def main(folder: Path) -> None:
    world = MPI.COMM_WORLD
    with (folder / str(world.rank)).open() as requests:
        world.Barrier()
        if world.rank == 0:
            print(MPI.get_vendor()[0], flush=True)
        for line in requests:
            collective, nbytes, repeats = line.split()
            run = prepared(collective, int(nbytes))
            world.Barrier()
            start = time.perf_counter()
            for _ in range(int(repeats)):
                run()
            slowest = world.reduce(time.perf_counter() - start, MPI.MAX)
            if world.rank == 0:
                print(slowest, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
