"""Runs stages within a time budget, whether they fail or hang, and records what happened."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SUMMARY, ARCHIVE = "summary.txt", "logs.tar.gz"
PASSED, FAILED, HUNG, OUT_OF_TIME, NOT_RUN = "passed", "FAILED", "HUNG", "OUT OF TIME", "NOT RUN"

TRACEBACK_SECONDS = 20
"""After this long without output, every rank's traceback goes to the log."""
HANG_SECONDS = 45
"""After this long the job is ended. The wait lets a first torch.compile finish."""
POLL_SECONDS = 0.1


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


def run_stages(stages: Sequence[Stage], seconds: float, logs: Path, results: Path) -> bool:
    """Returns whether all passed. `results` is brought up to date after every stage."""
    end = time.monotonic() + seconds
    rows = [(stage.name, NOT_RUN, 0, "") for stage in stages]
    try:
        for index, stage in enumerate(stages):
            _save(rows, logs, results)
            print(f"== {stage.name}", flush=True)
            start, log = time.monotonic(), logs / f"{stage.name}.log"
            later = sum(each.weight for each in stages[index:])
            deadline = start + (end - start) * (
                0.5 if stage.is_prerequisite else stage.weight / later
            )
            if stage.is_pytest:
                result, note = _run_tests(stage, log, deadline)
            else:
                result, note = _run_job(stage, log, deadline), "".join(_last_lines(log, 1))
            rows[index] = stage.name, result, round(time.monotonic() - start), note[:120]
            if result != PASSED:
                print(*_last_lines(log, 25), sep="\n")
                if stage.is_prerequisite:
                    break
    finally:
        summary = _save(rows, logs, results)
        print(f"\n{SUMMARY} and {ARCHIVE} are in {results}\n\n{summary}", end="")
    return all(row[1] == PASSED for row in rows)


def _run_tests(stage: Stage, log: Path, deadline: float) -> tuple[str, str]:
    """A failure can break the ranks' order or the CUDA context, so the rest gets a new job."""
    progress = log.with_suffix(".tests")
    progress.mkdir()
    stage = stage._replace(arguments=(*stage.arguments, f"--progress={progress}"))
    passed: list[str] = []
    failed: list[str] = []
    total = 0
    while True:
        (progress / "passed").write_text("\n".join(passed))
        (progress / "failed").write_text("\n".join(failed))
        records = [progress / f"rank{rank}" for rank in range(stage.ranks)]
        for record in records:
            record.write_text("")
        result = _run_job(stage, log, deadline)
        by_rank = [record.read_text().splitlines() for record in records]
        events = [line.split(" ", 1) for line in min(by_rank, key=len)]
        total = total or next((int(count) for kind, count in events if kind == "selected"), 0)
        passed += [test for kind, test in events if kind == "passed"]
        if result not in (FAILED, HUNG) or not events or events[-1][0] != "started":
            break
        failed.append(events[-1][1])
        if len(passed) + len(failed) == total:
            break
    (progress / "passed").write_text("\n".join(passed))
    (progress / "failed").write_text("\n".join(failed))
    note = f"{len(passed)} of {total} passed"
    if failed:
        return FAILED, f"{note}, {len(failed)} failed, first {failed[0].rpartition('/')[2]}"
    if result in (FAILED, HUNG):
        note += "; " + "".join(_last_lines(log, 1))
    return result, note


def _run_job(stage: Stage, log: Path, deadline: float) -> str:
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
            return _watch(processes, tracebacks, log, deadline, stage.is_prerequisite)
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
) -> str:
    size, last_output, is_traced = log.stat().st_size, time.monotonic(), False
    while True:
        time.sleep(POLL_SECONDS)
        statuses, now = [process.poll() for process in processes], time.monotonic()
        if any(statuses):
            if None in statuses:
                time.sleep(10 * POLL_SECONDS)  # The other ranks may have errors of their own.
            return FAILED
        if None not in statuses:
            return PASSED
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


def _save(rows: Sequence[tuple[str, str, int, str]], logs: Path, results: Path) -> str:
    header = "stage", "result", "seconds", "note"
    summary = "".join("{:20}{:12}{:>7}  {}".format(*row).rstrip() + "\n" for row in [header, *rows])
    for folder in (logs, results):
        (folder / SUMMARY).write_text(summary)
    shutil.make_archive(str(results / "logs"), "gztar", logs.parent, logs.name)
    return summary
