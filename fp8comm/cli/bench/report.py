"""How the benchmarks show results: progress, a table, JSON and a plot. Only rank 0 shows any.

A result is a flat dict, in which None stands for a figure that was not measured.
"""

import argparse
import contextlib
import json
import math
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import tqdm

from fp8comm import _C, __version__, _text
from fp8comm.cli.world import is_first_rank

Item = TypeVar("Item")
Result = Mapping[str, Any]
Columns = Sequence[tuple[str, str, Callable[[Any], str]]]
"""For each column: its title, the results' key, and how to show a value."""


class WrongResult(Exception):
    """What was timed gave a wrong output. Among ranks, all raise it."""


def progress(items: Iterable[Item], label: str) -> Iterable[Item]:
    return tqdm.tqdm(list(items), desc=label, leave=False, disable=not is_first_rank())


def grouped(results: Iterable[Result], key: str) -> dict[Any, list[Result]]:
    groups: dict[Any, list[Result]] = {}
    for result in results:
        groups.setdefault(result[key], []).append(result)
    return groups


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def ratio(times: float) -> str:
    return f"{times:.2f}x" if times < 10 else f"{times:.1f}x"


def publish(
    args: argparse.Namespace,
    device: torch.device | None,
    settings: Mapping[str, Any],
    columns: Columns,
    results: Sequence[Result],
    notes: Iterable[str] = (),
    draw: Callable[[Any, Sequence[Result]], None] | None = None,
    panel_key: str = "",
) -> None:
    """Print the settings, the table and the notes, and write --json and --plot.

    `device` is None for figures that were computed, and not measured.
    The plot has a panel for each value of `panel_key`, which `draw(axes, results)` fills.
    """
    if not is_first_rank():
        return
    settings = {**settings, **(_environment(device) if device else {})}
    title = ", ".join(f"{name}: {value}" for name, value in settings.items())
    print(title, "", _table(columns, results), "", *notes, sep="\n", flush=True)
    if args.json:
        rows = [{key: _json_value(value) for key, value in result.items()} for result in results]
        args.json.write_text(json.dumps({"settings": settings, "results": rows}, indent=2) + "\n")
    if draw and args.plot and results:
        _plot(args.plot, vars(args).get("title") or title, grouped(results, panel_key), draw)


def _table(columns: Columns, results: Sequence[Result]) -> str:
    """Leaves out the columns that no result has a figure for."""
    cells = {
        title: ["-" if result.get(key) is None else show(result[key]) for result in results]
        for title, key, show in columns
        if any(result.get(key) is not None for result in results)
    }
    return _text.table(list(cells), zip(*cells.values(), strict=True))


def _plot(path: Path, title: str, panels: Mapping[str, Any], draw: Callable[..., None]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.5 + 4.5 * len(panels), 4.5), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False, sharey=True)[0]
    legend: dict[str, Any] = {}
    for (panel, results), axes in zip(panels.items(), row, strict=True):
        draw(axes, results)
        axes.set(title=panel, axisbelow=True)
        axes.grid(alpha=0.3)
        axes.label_outer()
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.suptitle(title, parse_math=False, wrap=True, fontsize="medium")
    figure.legend(legend.values(), legend.keys(), loc="outside right center")
    figure.savefig(path, dpi=120)


def _environment(device: torch.device) -> dict[str, Any]:
    """The hardware and software that figures were measured on."""
    versions = {"fp8comm": __version__, "torch": str(torch.__version__)}
    if device.type == "cuda":
        return {"device": torch.cuda.get_device_name(device), **versions}
    name = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    threads = torch.get_num_threads()
    return {"device": name, "instructions": _C.cpu.instruction_set(), "threads": threads} | versions


def _json_value(value: Any) -> Any:
    """JSON has no NaN or Inf."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
