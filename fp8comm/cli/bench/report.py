"""What the benchmarks share in showing results: progress, a table, JSON and a plot.

A result is a flat dict, in which None stands for a figure that was not measured.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import tqdm

from fp8comm import _C, _text
from fp8comm._version import __version__

Item = TypeVar("Item")
Result = Mapping[str, Any]

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Column(NamedTuple):
    title: str
    key: str
    show: Callable[[Any], str] = str


def add_arguments(parser: argparse.ArgumentParser, *, plots: bool = True) -> None:
    """Add --json and --plot. Both are checked now, not after minutes of measuring."""
    parser.add_argument("--json", type=_output_path, metavar="FILE", help="write the results")
    if plots:
        suffixes = ", ".join(PLOT_SUFFIXES)
        parser.add_argument("--plot", type=_plot_path, metavar="FILE", help=f"draw ({suffixes})")


def progress(items: Sequence[Item], label: str, *, show: bool = True) -> Iterable[Item]:
    """Iterate with a progress bar on stderr."""
    return tqdm.tqdm(items, desc=label, leave=False, disable=not show)


def table(columns: Sequence[Column], results: Iterable[Result]) -> str:
    """Leaves out the columns that no result has a figure for."""
    results = list(results)
    columns = [c for c in columns if any(result.get(c.key) is not None for result in results)]
    rows = (
        ["-" if result.get(c.key) is None else c.show(result[c.key]) for c in columns]
        for result in results
    )
    return _text.table([column.title for column in columns], rows)


def grouped(results: Iterable[Result], key: str) -> dict[Any, list[Result]]:
    groups: dict[Any, list[Result]] = {}
    for result in results:
        groups.setdefault(result[key], []).append(result)
    return groups


def publish(
    args: argparse.Namespace,
    settings: Mapping[str, Any],
    columns: Sequence[Column],
    results: Sequence[Result],
    notes: Iterable[str],
) -> None:
    """Print the settings, the table and the notes, and write --json."""
    print(describe(settings), "", table(columns, results), "", *notes, sep="\n", flush=True)
    if args.json:
        write_json(args.json, settings, results)


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def ratio(times: float) -> str:
    return f"{times:.2f}x" if times < 10 else f"{times:.1f}x"


def environment(device: torch.device) -> dict[str, Any]:
    """The hardware and software that figures were measured on."""
    facts = {"fp8comm": __version__, "torch": str(torch.__version__)}
    if device.type == "cuda":
        return {"device": torch.cuda.get_device_name(device), **facts}
    return {
        "device": _processor(),
        "instructions": _C.cpu.instruction_set(),
        "threads": torch.get_num_threads(),
        **facts,
    }


def describe(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}: {value}" for name, value in settings.items())


def write_json(path: Path, settings: Mapping[str, Any], results: Iterable[Result]) -> None:
    rows = [{key: _json_value(value) for key, value in result.items()} for result in results]
    path.write_text(json.dumps({"settings": settings, "results": rows}, indent=2) + "\n")


@contextlib.contextmanager
def plot(path: Path, title: str, panels: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield matplotlib axes side by side, by title; then add a legend and save. Needs no screen."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.5 + 4.5 * len(panels), 4.5), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False, sharey=True)[0]
    yield dict(zip(panels, row, strict=True))
    legend: dict[str, Any] = {}
    for panel, axes in zip(panels, row, strict=True):
        axes.set_title(panel, parse_math=False)
        axes.grid(alpha=0.3)
        axes.set_axisbelow(True)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.suptitle(title, parse_math=False, wrap=True, fontsize="medium")
    figure.legend(legend.values(), legend.keys(), loc="outside right center")
    figure.savefig(path, dpi=120)


def _output_path(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder; name a file")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"no permission to write {text!r}")
    return path


def _plot_path(text: str) -> Path:
    path = _output_path(text)
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in {', '.join(PLOT_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("a plot needs matplotlib: pip install matplotlib")
    return path


def _json_value(value: Any) -> Any:
    """JSON has no NaN or Inf."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _processor() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.machine()
