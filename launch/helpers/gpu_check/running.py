"""Runs stages within a time budget, whether they fail or hang, and records what happened."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from progress import Progress
from results import FAILED, HUNG, OUT_OF_TIME, PASSED, UNFINISHED, Results, Row

TRACEBACK_SECONDS = 20
"""After this long without output, every rank's traceback goes to the log."""
HANG_SECONDS = 45
"""After this long the job is ended. The wait lets a first torch.compile finish."""
POLL_SECONDS = 0.1
RECORD_SECONDS = 1
"""How often the summary takes in the tests that have ended."""


class Stage(NamedTuple):
    name: str
    weight: int
    """Its share of the time that is left when it starts, against the later stages' weights."""
    arguments: tuple[str, ...]
    """As for `python`: a script, `-m` and a module, or `-c` and code."""
    ranks: int = 1
    wrapper: tuple[str, ...] = ()
    """The command that starts Python, if any."""
    is_pytest: bool = False
    is_prerequisite: bool = False
    """It may be silent and take half the time that is left. If it fails, nothing else can run."""
    reports_at_exit: bool = False
    """Its wrapper's verdict is the exit status, so the tests of an unfinished job prove nothing."""


def run_stages(stages: Sequence[Stage], end: float, results: Results) -> bool:
    """Run those that have not passed yet, until `end` on the monotonic clock. Did all pass?"""
    waiting = [
        stage
        for stage in stages
        if stage.is_prerequisite or results.row(stage.name).result != PASSED
    ]
    for index, stage in enumerate(waiting):
        print(f"== {stage.name}", flush=True)
        later = sum(other.weight for other in waiting[index:])
        share = 0.5 if stage.is_prerequisite else stage.weight / later
        try:
            result = _run_stage(stage, (end - time.monotonic()) * share, results)
        finally:
            results.archive()
        if result != PASSED:
            print(*_last_lines(results.logs / f"{stage.name}.log", 25), sep="\n")
            if stage.is_prerequisite:
                break
    return all(results.row(stage.name).result == PASSED for stage in stages)


def _run_stage(stage: Stage, seconds: float, results: Results) -> str:
    start, log = time.monotonic(), results.logs / f"{stage.name}.log"
    goes_on = stage.is_pytest and not stage.reports_at_exit
    goes_on = goes_on and not log.with_suffix(".start_over").exists()
    earlier_seconds = results.row(stage.name).seconds if goes_on else 0

    def record(result: str, note: str) -> None:
        spent = earlier_seconds + round(time.monotonic() - start)
        results.record(stage.name, Row(result, spent, note))

    record(UNFINISHED, "")
    if not goes_on:
        results.delete_files(stage.name)
    if stage.is_pytest:
        result, note = _run_tests(stage, log, start + seconds, record)
    else:
        result, note = _run_job(stage, log, start + seconds), "".join(_last_lines(log, 1))
    record(result, note)
    return result


def _run_tests(
    stage: Stage, log: Path, deadline: float, record: Callable[[str, str], None]
) -> tuple[str, str]:
    """A failure can break the ranks' order or the CUDA context, so the rest gets a new job."""
    folder = log.with_suffix(".tests")
    progress = Progress(folder, stage.ranks)
    stage = stage._replace(arguments=(*stage.arguments, f"--progress={folder}"))

    def take_in_tests() -> None:
        progress.update()
        record(UNFINISHED, str(progress))

    while True:
        progress.start_job()
        try:
            result = _run_job(stage, log, deadline, take_in_tests)
        finally:
            take_in_tests()
        if result not in (FAILED, HUNG):
            return FAILED if progress.tests("failed") else result, str(progress)
        if not progress.running:
            # No test is to blame, so leaving out those that passed could hide the cause.
            log.with_suffix(".start_over").touch()
            note = f"{progress}; {''.join(_last_lines(log, 1))}"
            return FAILED if progress.tests("failed") else result, note
        progress.fail(progress.running)
        if progress.is_complete():
            return FAILED, str(progress)


def _run_job(
    stage: Stage, log: Path, deadline: float, meanwhile: Callable[[], None] = lambda: None
) -> str:
    """Start the ranks as torchrun would, which saves its import of torch."""
    traced = [sys.executable, str(Path(__file__).with_name("traced.py"))]
    tracebacks = [log.with_suffix(f".traceback{rank}") for rank in range(stage.ranks)]
    processes: list[subprocess.Popen] = []
    with log.open("ab") as output:
        try:
            for variables, traceback in zip(_ranks(stage.ranks), tracebacks, strict=True):
                python = [*traced, str(traceback), *stage.arguments] if stage.arguments else []
                process = subprocess.Popen(
                    [*stage.wrapper, *python],
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                processes.append(process)
            return _watch(processes, tracebacks, log, deadline, stage.is_prerequisite, meanwhile)
        finally:
            _signal(processes, signal.SIGKILL)
            for process, traceback in zip(processes, tracebacks, strict=False):
                process.wait()
                traceback.unlink(missing_ok=True)


def _ranks(count: int) -> list[dict[str, str]]:
    """Each rank's environment variables."""
    if count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def _watch(
    processes: Sequence[subprocess.Popen],
    tracebacks: Sequence[Path],
    log: Path,
    deadline: float,
    may_be_silent: bool,
    meanwhile: Callable[[], None],
) -> str:
    size, last_output, is_traced = log.stat().st_size, time.monotonic(), False
    last_record = last_output
    while True:
        time.sleep(POLL_SECONDS)
        statuses, now = [process.poll() for process in processes], time.monotonic()
        if any(statuses):
            if None in statuses:
                time.sleep(10 * POLL_SECONDS)  # The other ranks may have errors of their own.
            return FAILED
        if None not in statuses:
            return PASSED
        if now - last_record > RECORD_SECONDS:
            meanwhile()
            last_record = now
        if now > deadline:
            _log_tracebacks("Out of time", processes, tracebacks, log)
            return OUT_OF_TIME
        if may_be_silent or log.stat().st_size != size:
            size, last_output, is_traced = log.stat().st_size, now, False
        elif now - last_output > HANG_SECONDS:
            return HUNG
        elif now - last_output > TRACEBACK_SECONDS and not is_traced:
            _log_tracebacks(f"No output for {TRACEBACK_SECONDS} s", processes, tracebacks, log)
            size, is_traced = log.stat().st_size, True


def _log_tracebacks(
    cause: str, processes: Sequence[subprocess.Popen], tracebacks: Sequence[Path], log: Path
) -> None:
    _signal(processes, signal.SIGURG)
    time.sleep(3 * POLL_SECONDS)
    with log.open("a") as output:
        for rank, traceback in enumerate(tracebacks):
            if traceback.exists():
                output.write(f"\n{cause}. Rank {rank} is at:\n{traceback.read_text()}")
                traceback.write_text("")
        output.write(f"{cause}.\n")


def _signal(processes: Sequence[subprocess.Popen], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def _last_lines(log: Path, count: int) -> list[str]:
    return [line for line in log.read_text(errors="replace").splitlines() if line.strip()][-count:]
