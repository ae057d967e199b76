"""Text for people: aligned tables, sizes, lists of ranks, and warnings."""

import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence

_PACKAGE = os.path.dirname(__file__) + os.sep


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Align columns; one whose cells all start like numbers is aligned right."""
    body = [[_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    numeric = [all(row[i][:1] in "0123456789+-" for row in body) for i in range(len(header))]
    lines = (
        "  ".join(
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(row, widths, numeric, strict=True)
        )
        for row in (header, ["-" * width for width in widths], *body)
    )
    return "\n".join(line.rstrip() for line in lines)


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.2f} {unit}"


def ranks(numbers: Sequence[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5", from ascending numbers."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {listed}" if len(numbers) == 1 else f"ranks {listed}"


def warn(message: str) -> None:
    """Warn at the line that called the library."""
    frames = traceback.walk_stack(sys._getframe())
    ours = itertools.takewhile(lambda at: at[0].f_code.co_filename.startswith(_PACKAGE), frames)
    warnings.warn(message, stacklevel=1 + len(list(ours)))


def _printable(text: str) -> str:
    # A newline or an escape sequence in a parameter's name must not redraw the table.
    return text if text.isprintable() else repr(text)[1:-1]
