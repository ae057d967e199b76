"""Opens the states that `register` saved while its default format was `int8_hadamard`.

That format pads each row to a whole block, so narrow matrices travelled exactly and had no state.
In `int8_cubic` they have one. But `dcp.load` fails on any key that its checkpoint lacks, so their
entries are stowed under "version", in a tuple, which a distributed checkpoint saves as one value.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fp8comm.formats import Format, get_format
from fp8comm.parallel.shares import by_rows

Path = tuple[str, ...]
"""The keys that lead to one parameter's entry in a rank's state."""

_OLD, _NEW = "int8_hadamard", "int8_cubic"


def had_no_state(fmt: Format, shape: Sequence[int], dtype: torch.dtype, parts: int) -> bool:
    """Whether a tensor sent in this many `parts` is quantized now, but used to be exact."""
    if fmt != get_format(_NEW):
        return False
    old, new = (by_rows(default, shape, dtype, parts) for default in (get_format(_OLD), fmt))
    return old.format.is_exact and not new.format.is_exact


def is_same_residual(saved: str, current: str) -> bool:
    """Whether a residual described as `saved` fits: both formats have blocks of 1×64."""
    return current in (saved, saved.replace(f" in {_OLD}", f" in {_NEW}"))


def stow(state: dict[str, Any], paths: Iterable[Path]) -> None:
    """Move the entries at `paths`, where they exist, under the key "version"."""
    stowed = {}
    for path in paths:
        holder = state
        for key in path[:-1]:
            holder = holder.get(key, {})
        if path[-1] in holder:
            stowed[path] = holder.pop(path[-1])
    if stowed:
        state["version"] = state["version"], stowed


def unstowed(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of `state` in which what `stow` has moved is back in its place."""
    match state.get("version"):
        case (version, dict(stowed)):
            state = state | {"version": version}
            for path, entry in stowed.items():
                state = _with_entry(state, path, entry)
    return state


def _with_entry(state: dict[str, Any], path: Path, entry: object) -> dict[str, Any]:
    key, rest = path[0], path[1:]
    return {**state, key: _with_entry(state.get(key, {}), rest, entry) if rest else entry}
