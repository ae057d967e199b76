"""Options that the commands share. Each is checked while parsing, not after minutes of work."""

import argparse
import importlib.util
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

from fp8comm import _text
from fp8comm.formats import DTYPES, get_format

DTYPE_NAMES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MIN_BYTES, MAX_BYTES = 256, 64 << 30


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="None is cuda, if there is a GPU")


def add_shared(
    parser: argparse.ArgumentParser, seconds: float = 0, plots: bool = False, device: bool = True
) -> None:
    """A benchmark's --json, and its --seconds (with that default), --plot and --device if given."""
    add = parser.add_argument
    if device:
        add_device(parser)
    if seconds:
        add("--seconds", type=between(0.0, 3600), default=seconds, help="for each case")
    add("--json", type=_output_path, metavar="FILE", help="to write the results to")
    if plots:
        add("--plot", type=_plot_path, metavar="FILE", help=" ".join(PLOT_SUFFIXES))


def between(low: float, high: float) -> Callable[[str], float]:
    """An option's type: a number of the same type as `low`, within these limits."""

    def number(text: str) -> float:
        if not low <= (value := type(low)(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is outside {low:g} to {high}")
        return value

    return number


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, but got {text!r}")
    return int(text)


def size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?(?:([kmg])i?)?b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64KiB or 1.5G")
    nbytes = round(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))
    if not MIN_BYTES <= nbytes <= MAX_BYTES:
        limits = f"{_text.size(MIN_BYTES)} to {_text.size(MAX_BYTES)}"
        raise argparse.ArgumentTypeError(f"{text!r} is outside {limits}")
    return nbytes


def rate(text: str) -> float:
    """A link's bytes per second, from a rate as launch/nodes.sh takes it."""
    if text == "none":
        return math.inf
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,3})?)([mg])bit", text.lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 100mbit, 400gbit or none")
    return float(match[1]) * {"m": 1e6, "g": 1e9}[match[2]] / 8


def format_name(text: str) -> str:
    try:
        return get_format(text).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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
