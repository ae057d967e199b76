"""MPI as a baseline on one host. Its ranks are a job of their own, which takes turns with ours."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from fp8comm import _text
from fp8comm.cli.world import World


class Baseline:
    """Asks the MPI job to time a collective. Only rank 0 talks to it; other ranks report 0 s."""

    def __init__(self, requests: Sequence[IO[str]] = (), replies: IO[str] | None = None) -> None:
        self._requests, self._replies = requests, replies
        self.name = replies.readline().strip() if replies else ""

    def seconds(self, collective: str, nbytes: int, repeats: int) -> float:
        for pipe in self._requests:
            print(collective, nbytes, repeats, file=pipe, flush=True)
        return float(self._replies.readline()) if self._replies else 0.0


@contextlib.contextmanager
def started(world: World) -> Iterator[Baseline | None]:
    """Start an MPI job of the world's size. Gives None without MPI, on GPUs and across nodes."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    mpiexec = importlib.util.find_spec("mpi4py") and shutil.which("mpiexec", path=folders)
    is_in_mpi_job = "mpi4py.MPI" in sys.modules  # One cannot be started within another.
    can_start = mpiexec and not is_in_mpi_job and world.device.type == "cpu"
    if not world.gather(can_start)[0] or len(world.topology.nodes) > 1:
        yield None
        return
    with contextlib.ExitStack() as stack:
        baseline = _launch(stack, str(mpiexec), world.size) if world.rank == 0 else Baseline()
        baseline.name = world.gather(baseline.name)[0]
        if not baseline.name:
            _text.warn(f"MPI is left out, since {mpiexec} could not start its ranks")
        yield baseline if baseline.name else None


def _launch(stack: contextlib.ExitStack, mpiexec: str, size: int) -> Baseline:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    pipes = [folder / str(rank) for rank in range(size)]
    for pipe in pipes:
        os.mkfifo(pipe)
    program = Path(__file__).with_name("mpi_ranks.py")
    command = [mpiexec, "-n", str(size), sys.executable, str(program), str(folder)]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    # Opened for reading too, so that this does not wait for a rank. Closing them ends the job.
    requests = [stack.enter_context(open(os.open(pipe, os.O_RDWR), "w")) for pipe in pipes]  # noqa: SIM115
    return Baseline(requests, process.stdout)
