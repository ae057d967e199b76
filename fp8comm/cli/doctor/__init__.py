"""Describe the installation and test it; under torchrun, the collectives too.

The exit status is 1 if anything is at fault.
"""

import argparse
import textwrap
from collections.abc import Sequence

import torch

from fp8comm import _text
from fp8comm.cli import options
from fp8comm.cli.doctor import installation, selftest
from fp8comm.cli.doctor.finding import FAULT, Finding, attempt
from fp8comm.cli.world import choose_device, is_launched, join, say
from fp8comm.runtime import MismatchError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    seconds = options.between(0.001, 86400)
    parser.add_argument("--timeout", type=seconds, default=120, help="seconds to wait for a rank")


def run(args: argparse.Namespace) -> int:
    if not is_launched():
        gpus = range(torch.cuda.device_count() * (choose_device(args.device).type == "cuda"))
        findings = _local([torch.device("cuda", index) for index in gpus])
        findings.append(Finding("collectives", "not tested: run torchrun ... -m fp8comm doctor"))
        print(_report([findings]))
        return _has_fault([findings])

    findings = []
    try:
        with join(args.device, args.timeout) as world:
            findings += _local([world.device] if world.device.type == "cuda" else [])
            findings.append(installation.topology(world))
            findings.append(attempt("collectives", selftest.collectives, world))
            findings.append(installation.peer_memory(world))
            everyones = [list(map(Finding._make, theirs)) for theirs in world.gather(findings)]
            say(_report(everyones))
    except (RuntimeError, MismatchError) as error:
        # The ranks cannot reach each other, so each speaks for itself.
        everyones = [[*(findings or _local([])), Finding("process group", str(error), FAULT)]]
        print(_report(everyones))
    return _has_fault(everyones)


def _local(gpus: Sequence[torch.device]) -> list[Finding]:
    return [*installation.describe(gpus), *selftest.backends(gpus)]


def _has_fault(by_rank: Sequence[Sequence[Finding]]) -> int:
    return int(any(finding.level == FAULT for findings in by_rank for finding in findings))


def _report(by_rank: Sequence[Sequence[Finding]]) -> str:
    """One line for each finding; one that not all ranks share names those that have it."""
    subjects: dict[str, dict[Finding, list[int]]] = {}
    for rank, findings in enumerate(by_rank):
        for finding in findings:
            subjects.setdefault(finding.subject, {}).setdefault(finding, []).append(rank)
    width = max(map(len, subjects)) + 2
    lines = []
    for subject, holders in subjects.items():
        for (_, text, level), ranks in holders.items():
            where = f"{_text.ranks(ranks)}: " if len(ranks) < len(by_rank) else ""
            body = textwrap.indent(f"{level and level + ': '}{where}{text}", " " * width)
            lines.append(subject + body[len(subject) :])
    faults = [name for name, found in subjects.items() if _has_fault([list(found)])]
    return "\n".join([*lines, "", f"Faults: {', '.join(faults)}." if faults else "No faults."])
