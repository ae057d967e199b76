"""The format table. A format is an element type, a block shape and a scale rule."""

import dataclasses
import difflib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

WHOLE = 0
"""As a block's extent: all the rows, or all the columns."""

ELEMENT_MAX = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0, "int8": 127.0}


@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    """How values become bytes. Get one from `get_format`."""

    name: str
    element: str  # a key of ELEMENT_MAX, or "exact"
    block_rows: int
    block_cols: int
    rule: str  # "float", "mx", "nv", or "none"
    pow2: bool = False
    scale_rounding: str = "up"
    nonfinite: str = "propagate"

    @property
    def is_exact(self) -> bool:
        return self.rule == "none"

    @property
    def needs_amax(self) -> bool:
        """Whether a scale depends on the whole tensor, so that packing takes two passes."""
        return self.rule == "nv" or self.block_rows == WHOLE

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float32 if self.rule == "float" else torch.uint8

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults: `get_format(name, **options)` is self."""
        default = _FORMATS[self.name]
        values = {option: getattr(self, option) for option in _choices(default)}
        return {key: value for key, value in values.items() if value != getattr(default, key)}

    def row_bytes(self, cols: int, dtype: torch.dtype) -> int:
        """Payload bytes of one row. Only `exact` looks at `dtype`."""
        if self.is_exact:
            return cols * dtype.itemsize
        return ceil_div(cols, 2) if self.element == "e2m1" else cols

    def data_shape(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
        if self.is_exact:
            return (math.prod(shape) * dtype.itemsize,)
        if self.element == "e2m1":
            return (*shape[:-1], self.row_bytes(as_matrix(shape)[1], dtype))
        return tuple(shape)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        rows, cols = as_matrix(shape)
        if self.is_exact or rows * cols == 0:
            return 0, 0
        return ceil_div(rows, self.block_rows or rows), ceil_div(cols, self.block_cols or cols)

    def __str__(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name}({options})" if options else self.name

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        return f"get_format({self.name!r}{options})"


FormatLike = Format | str

_FORMATS = {
    fmt.name: fmt
    for fmt in (
        Format("fp8", "e4m3", WHOLE, WHOLE, "float"),
        Format("fp8_row", "e4m3", 1, WHOLE, "float"),
        Format("fp8_block", "e4m3", 1, 128, "float", pow2=True),
        Format("fp8_tile", "e4m3", 128, 128, "float", pow2=True),
        Format("int8_block", "int8", 1, 128, "float"),
        Format("mxfp8", "e4m3", 1, 32, "mx"),
        Format("mxfp4", "e2m1", 1, 32, "mx"),
        Format("nvfp4", "e2m1", 1, 16, "nv"),
        Format("nvfp4_tile", "e2m1", 16, 16, "nv"),
        Format("exact", "exact", 1, 1, "none"),
    )
}
FORMAT_NAMES = tuple(_FORMATS)


def get_format(name: FormatLike, **options: Any) -> Format:
    """Look a format up by name, or vary one.

    Options: `element` ("e4m3" or "e5m2"; FP8 formats), `pow2` (formats with float32 scales),
    `scale_rounding` ("up" or "floor"; MX formats), `nonfinite` ("propagate" or "zero"; all).
    """
    if isinstance(name, Format):
        _check_is_listed(name)
        fmt = name
    elif not isinstance(name, str):
        raise TypeError(f"a format is a name or a Format, but got {type(name).__name__}")
    elif name in _FORMATS:
        fmt = _FORMATS[name]
    else:
        close = difflib.get_close_matches(name[:64].lower(), FORMAT_NAMES, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise ValueError(f"unknown format {name!r}{hint}; formats are {', '.join(FORMAT_NAMES)}")
    for option, value in options.items():
        _check_option(fmt, option, value)
    return dataclasses.replace(fmt, **options) if options else fmt


def _choices(fmt: Format) -> dict[str, tuple[Any, ...]]:
    choices: dict[str, tuple[Any, ...]] = {}
    if fmt.element in ("e4m3", "e5m2"):
        choices["element"] = ("e4m3", "e5m2")
    if fmt.rule == "float":
        choices["pow2"] = (False, True)
    if fmt.rule == "mx":
        choices["scale_rounding"] = ("up", "floor")
    return {**choices, "nonfinite": ("propagate", "zero")}


def _check_option(fmt: Format, option: str, value: Any) -> None:
    choices = _choices(fmt)
    if option not in choices:
        raise ValueError(
            f"option {option!r} does not apply to {fmt.name}, which takes {', '.join(choices)}"
        )
    allowed = choices[option]
    if not isinstance(value, type(allowed[0])) or value not in allowed:
        raise ValueError(
            f"{option} of {fmt.name} is {' or '.join(map(repr, allowed))}, but got {value!r}"
        )


@functools.cache
def _check_is_listed(fmt: Format) -> None:
    """The kernels know only the table's block shapes, so a Format built by hand must be one."""
    if fmt.name not in _FORMATS or get_format(fmt.name, **fmt.options) != fmt:
        raise ValueError(f"{dataclasses.asdict(fmt)} is not a format; use get_format()")


def check_dtype(dtype: object, what: str) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{what} must be float32, float16 or bfloat16, but is {dtype}")


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The M×K view that blocks are laid over: K is the last dimension."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) else (1, 1)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
