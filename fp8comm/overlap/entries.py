"""One entry of a userbuffers configuration: its keys, their spellings and their defaults."""

import dataclasses
import difflib
import re
import reprlib
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fp8comm.formats import Format, get_format
from fp8comm.overlap.tuning import UNTUNED, Tuning

RING, PIPELINE, BULK, EXTERNAL = "ring_exchange", "pipeline", "bulk", "external"
GATHER, SCATTER = "all-gather", "reduce-scatter"
DEFAULT_SPLITS = 4
MAX_SPLITS = 64

# For each entry: the methods it can take, the default first, and the collective that each makes it.
_GATHER_AND_MULTIPLY = {RING: GATHER, BULK: GATHER}
_MULTIPLY_AND_SCATTER = {PIPELINE: SCATTER, RING: SCATTER, BULK: SCATTER}
_COLUMN = {
    "fprop": _GATHER_AND_MULTIPLY,
    "dgrad": {BULK: GATHER, RING: SCATTER, PIPELINE: SCATTER},
    "wgrad": {BULK: SCATTER},
}
_ROW = {
    "fprop": _MULTIPLY_AND_SCATTER,
    "dgrad": _GATHER_AND_MULTIPLY,
    "wgrad": {EXTERNAL: GATHER, BULK: GATHER},
}
COLUMN_LAYERS, ROW_LAYERS = ("qkv", "fc1"), ("proj", "fc2")
METHODS = {
    f"{layer}_{stage}": methods
    for layer in ("qkv", "proj", "fc1", "fc2")
    for stage, methods in (_COLUMN if layer in COLUMN_LAYERS else _ROW).items()
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """What a configuration says about one matmul, such as `qkv_fprop`, with defaults filled in."""

    name: str
    method: str
    collective: str
    num_splits: int | None = None
    """For `pipeline` only."""
    format: Format | None = None
    fp8_buf: bool | None = None
    """None unless it was given and decides the format."""
    ignored: tuple[tuple[str, int], ...] = ()
    """The keys that were given and have no effect here, with their values."""
    tuning: Tuning = UNTUNED

    def format_for(self, style: Format | None) -> Format:
        """`format` wins, then `fp8_buf`, then the style's format."""
        if self.format is not None:
            return self.format
        style = style or get_format("exact")
        if self.fp8_buf is None or (self.fp8_buf and style.is_fp8):
            return style
        return get_format("mxfp8" if self.fp8_buf else "exact", nonfinite=style.nonfinite)

    @property
    def sets_format(self) -> bool:
        return self.format is not None or self.fp8_buf is not None


def parse(name: str, options: object) -> Entry:
    """Build an entry from its keys. The caller adds the entry's name to a `ValueError`."""
    if not isinstance(options, Mapping | None):
        raise ValueError(f"expected keys such as 'method: bulk', but got {shown(options)}")
    given = {}
    for key, value in (options or {}).items():
        if key in METHODS:
            raise ValueError(f"{key} is a layer, not a key of {name}; check its indentation")
        check_spelling("key", key, KEYS)
        if value is not None:
            given[key] = KEYS[key](key, value)

    method = given.pop("method", next(iter(METHODS[name])))
    if method not in METHODS[name]:
        raise ValueError(f"{_why_not(name, method)}; use {' or '.join(METHODS[name])}")
    collective = METHODS[name][method]
    if given.pop("is_reduce_scatter", collective == SCATTER) != (collective == SCATTER):
        raise ValueError(
            f"is_reduce_scatter contradicts method {method}, which makes this the {collective}; "
            "remove the key"
        )
    num_splits = given.pop("num_splits", DEFAULT_SPLITS) if method == PIPELINE else None
    if num_splits is not None:
        check_num_splits(num_splits)
    fmt = given.pop("format", None)
    fp8_buf = None if fmt else given.pop("fp8_buf", None)
    tuning = Tuning.taken_from(given, method == RING, collective == GATHER)
    ignored = tuple(sorted(given.items()))
    return Entry(name, method, collective, num_splits, fmt, fp8_buf, ignored, tuning)


def check_num_splits(num_splits: object) -> None:
    if type(num_splits) is not int or not 1 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits must be 1 to {MAX_SPLITS}, but is {shown(num_splits)}")


def check_spelling(what: str, word: object, valid: Collection[str]) -> None:
    if not isinstance(word, str) or word not in valid:
        hint = f" (did you mean {close!r}?)" if (close := nearest(word, valid)) else ""
        raise ValueError(f"unknown {what} {shown(word)}{hint}; the {what}s are {', '.join(valid)}")


def nearest(word: object, valid: Collection[str]) -> str | None:
    """The valid word that `word` starts or resembles, if any."""
    text = unicodedata.normalize("NFKC", word[:64]).lower() if isinstance(word, str) else ""
    starts = [choice for choice in valid if text and choice.startswith(text)]
    close = difflib.get_close_matches(text, starts or valid, n=1, cutoff=0 if starts else 0.6)
    return close[0] if close else None


def shown(value: object) -> str:
    """A user's value in a message: short, and with control characters escaped."""
    short = reprlib.Repr()
    short.maxlevel, short.maxstring = 2, 60
    return short.repr(value)


def _why_not(name: str, method: str) -> str:
    if method == EXTERNAL:
        return "method external is for proj_wgrad and fc2_wgrad"
    if method == PIPELINE and SCATTER not in METHODS[name].values():
        return "method pipeline splits a reduce-scatter, but this is an all-gather"
    return f"method {method} cannot split a weight gradient's matmul, only a dgrad's or an fprop's"


def _method(key: str, value: object) -> object:
    check_spelling(key, value, (RING, PIPELINE, BULK, EXTERNAL))
    return value


def _integer(key: str, value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,18}(\.0*)?\s*", value):
        return int(value.partition(".")[0])
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise ValueError(f"{key} must be a whole number, but is {shown(value)}")


def _flag(key: str, value: object) -> bool:
    word = str(value).strip().lower() if isinstance(value, str | int | float) else None
    if word in ("1", "1.0", "true", "yes", "on"):
        return True
    if word in ("0", "0.0", "false", "no", "off"):
        return False
    raise ValueError(f"{key} must be true, false, 1 or 0, but is {shown(value)}")


def _format(key: str, value: Any) -> Format:
    if isinstance(value, str | Format):
        return get_format(value)
    if isinstance(value, Mapping) and isinstance(value.get("name"), str):
        return get_format(**{str(option): setting for option, setting in value.items()})
    raise ValueError(
        f"{key} must be a name, or a mapping such as {{name: mxfp8, element: e5m2}}, "
        f"but is {shown(value)}"
    )


KEYS: dict[str, Callable[[str, Any], Any]] = {
    "method": _method,
    "format": _format,
    "num_splits": _integer,
    "fp8_buf": _flag,
    "is_reduce_scatter": _flag,
    "num_sm": _integer,
    "cga_size": _integer,
    "set_sm_margin": _flag,
    "aggregate": _flag,
    "atomic_gemm": _flag,
    "use_ce": _flag,
    "comm_priority": _integer,
    "gemm_priority": _integer,
    "pipeline_rs_overlap_first_gemm": _flag,
}
