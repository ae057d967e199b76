"""The format table. A format is an element type, a block shape and a scale rule."""

import dataclasses
import difflib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

WHOLE = 0
"""As a block's extent: all the rows, or all the columns."""

ELEMENT_MAX = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0, "int8": 127.0, "cubic": (127 / 64) ** 3}

_NARROW_BITS = {"int2": 2, "e2m1": 4, "int4": 4, "int6": 6}
_SCALE_DTYPES = {"float": torch.float32, "bf16": torch.bfloat16, "hadamard": torch.bfloat16}

# The pairs that every backend implements. csrc/codec/supported.h has the same list.
RULES_OF_ELEMENT = {
    "e4m3": ("float", "mx"),
    "e5m2": ("float", "mx"),
    "int2": ("hadamard",),
    "int4": ("hadamard",),
    "int6": ("hadamard",),
    "int8": ("float", "hadamard"),
    "cubic": ("bf16",),
    "e2m1": ("mx", "nv"),
    "exact": ("none",),
}


# Pickles hold this class's fields by name, so a new field needs a default.
@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    """How values become bytes. Get one from `get_format`.

    Attributes:
        name: The name in the format table, such as "mxfp8".
        element: The type of one value: "e4m3", "e5m2", "e2m1", "int2" to "int8", "cubic" or
            "exact".
        block_rows: How many rows share a scale; 0 is all of them.
        block_cols: How many columns share a scale; 0 is all of them.
        rule: How a block's scale is chosen and stored: "float", "bf16", "mx", "nv", "hadamard" or
            "none".
        pow2: Whether float32 scales are rounded to powers of two.
        scale_rounding: How MX scales are rounded: "up" or "floor".
        nonfinite: What becomes of NaN and Inf: "propagate" or "zero".
    """

    name: str
    element: str
    block_rows: int
    block_cols: int
    rule: str
    pow2: bool = False
    scale_rounding: str = "up"
    nonfinite: str = "propagate"

    @property
    def is_exact(self) -> bool:
        """Whether values travel as they are."""
        return self.rule == "none"

    @property
    def is_fp8(self) -> bool:
        """Whether each value is an 8-bit float."""
        return self.element in ("e4m3", "e5m2")

    @property
    def is_rotated(self) -> bool:
        """Whether each code mixes all of a block's values, so that a short block costs a whole."""
        return self.rule == "hadamard"

    @property
    def code_bits(self) -> int:
        """The width of one value's code; 8 for `exact`, which counts bytes."""
        return _NARROW_BITS.get(self.element, 8)

    @property
    def row_padding(self) -> int:
        """Each row's codes are filled up to a multiple of this many."""
        return self.block_cols if self.is_rotated else 8 // self.code_bits

    @property
    def has_single_scale(self) -> bool:
        """Whether one scale serves the whole tensor, so that a caller can supply it."""
        return self.block_rows == WHOLE

    @property
    def stores_amax(self) -> bool:
        """Whether decoding needs the tensor's largest magnitude, besides the block scales."""
        return self.rule == "nv"

    @property
    def needs_amax(self) -> bool:
        """Whether a scale depends on the whole tensor, so that packing takes two passes."""
        return self.stores_amax or self.has_single_scale

    @property
    def transposes_codes(self) -> bool:
        """Whether blocks are square, so that the transposed matrix has the same codes."""
        return self.block_rows == self.block_cols

    @property
    def has_swizzled_scales(self) -> bool:
        """Whether matmuls take its scales in tiles of 128×4, as they do those of one byte."""
        return self.rule in ("mx", "nv")

    @property
    def survives_requantization(self) -> bool:
        """Whether quantizing decoded values again, in the same blocks, leaves them unchanged."""
        return self.rule in ("mx", "bf16") or self.pow2

    @property
    def scale_dtype(self) -> torch.dtype:
        """The dtype of a storage's `scale_inv`."""
        return _SCALE_DTYPES.get(self.rule, torch.uint8)

    @property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        """The options that this format takes, each with its possible values."""
        choices: dict[str, tuple[Any, ...]] = {}
        if self.is_fp8:
            choices["element"] = ("e4m3", "e5m2")
        if self.rule == "float":
            choices["pow2"] = (False, True)
        if self.rule == "mx":
            choices["scale_rounding"] = ("up", "floor")
        return {**choices, "nonfinite": ("propagate", "zero")}

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults: `get_format(name, **options)` is self."""
        default = TABLE[self.name].format
        values = {option: getattr(self, option) for option in default.choices}
        return {key: value for key, value in values.items() if value != getattr(default, key)}

    def row_bytes(self, cols: int, dtype: torch.dtype) -> int:
        """Payload bytes of one row. Only `exact` looks at `dtype`."""
        if self.is_exact:
            return cols * dtype.itemsize
        return ceil_div(cols, self.row_padding) * self.row_padding * self.code_bits // 8

    def data_shape(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
        """The shape of the uint8 payload of a tensor of this shape and dtype."""
        if self.is_exact:
            return (math.prod(shape) * dtype.itemsize,)
        if self.row_padding > 1:
            return (*shape[:-1], self.row_bytes(as_matrix(shape)[1], dtype))
        return tuple(shape)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        """How many blocks lie down and across a tensor of this shape."""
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


class Listing(NamedTuple):
    """One row of the format table."""

    code: int  # Serialized messages hold it, so it is never changed or reused.
    format: Format
    storage_class: str  # In storage/subclasses.py.


_ROWS = (
    (1, Format("fp8", "e4m3", WHOLE, WHOLE, "float"), "Float8TensorStorage"),
    (2, Format("fp8_row", "e4m3", 1, WHOLE, "float"), "Float8TensorStorage"),
    (3, Format("fp8_block", "e4m3", 1, 128, "float", pow2=True), "Float8BlockwiseQTensorStorage"),
    (4, Format("fp8_tile", "e4m3", 128, 128, "float", pow2=True), "Float8BlockwiseQTensorStorage"),
    (5, Format("int8_block", "int8", 1, 128, "float"), "Int8TensorStorage"),
    (6, Format("mxfp8", "e4m3", 1, 32, "mx"), "MXFP8TensorStorage"),
    (7, Format("mxfp4", "e2m1", 1, 32, "mx"), "MXFP4TensorStorage"),
    (8, Format("nvfp4", "e2m1", 1, 16, "nv"), "NVFP4TensorStorage"),
    (9, Format("nvfp4_tile", "e2m1", 16, 16, "nv"), "NVFP4TensorStorage"),
    (10, Format("int2_hadamard", "int2", 1, 64, "hadamard"), "HadamardTensorStorage"),
    (11, Format("int4_hadamard", "int4", 1, 64, "hadamard"), "HadamardTensorStorage"),
    (12, Format("int6_hadamard", "int6", 1, 64, "hadamard"), "HadamardTensorStorage"),
    (13, Format("int8_hadamard", "int8", 1, 64, "hadamard"), "HadamardTensorStorage"),
    (14, Format("int8_cubic", "cubic", 1, 64, "bf16"), "CubicTensorStorage"),
    (0, Format("exact", "exact", 1, 1, "none"), "ExactTensorStorage"),
)
TABLE = {row[1].name: Listing(*row) for row in _ROWS}
FORMAT_NAMES = tuple(TABLE)
_FORMAT_OF_DTYPE = {
    **dict.fromkeys(("bf16", "fp16", "fp32", "bfloat16", "float16", "float32"), "exact"),
    **dict.fromkeys(("e4m3", "fp8_e4m3", "float8_e4m3fn"), "fp8"),
    "int8": "int8_cubic",
}


def get_format(name: FormatLike, **options: Any) -> Format:
    """Look a format up by name, or vary one.

    Args:
        name: A name such as "mxfp8", or a `Format`.
        **options: `element` ("e4m3" or "e5m2") for FP8 formats, `pow2` for those with float32
            scales, `scale_rounding` ("up" or "floor") for MX formats, and `nonfinite`
            ("propagate" or "zero") for all.

    Raises:
        ValueError: If the name is unknown, or an option does not apply or has a wrong value.
    """
    if isinstance(name, Format):
        _check_is_listed(name)
        fmt = name
    elif not isinstance(name, str):
        hint = _hint(str(name)) if isinstance(name, torch.dtype) else ""
        raise TypeError(f"a format is a name or a Format, but got {type(name).__name__}{hint}")
    elif name in TABLE:
        fmt = TABLE[name].format
    else:
        hint = _hint(name)
        raise ValueError(f"unknown format {name!r}{hint}; formats are {', '.join(FORMAT_NAMES)}")
    for option, value in options.items():
        _check_option(fmt, option, value)
    return dataclasses.replace(fmt, **options) if options else fmt


def check_is_implemented(fmt: Format) -> None:
    """Raise unless the kernels know this element, with this scale rule and block shape."""
    rows, cols = block = fmt.block_rows, fmt.block_cols
    has_sides = rows in (1, 2, 4, 8, 16, 32, 64, 128) and cols in (16, 32, 64, 128)
    fits = fmt.is_exact or (has_sides and rows * cols <= 2048)  # What one GPU warp holds.
    if fmt.rule == "float" and fmt.is_fp8:
        fits = has_sides or block in ((1, WHOLE), (WHOLE, WHOLE))
    if fmt.is_rotated or fmt.element == "cubic":
        fits = block == (1, 64)
    if not fits or fmt.rule not in RULES_OF_ELEMENT.get(fmt.element, ()):
        raise ValueError(
            f"no kernel takes element {fmt.element!r} with rule {fmt.rule!r} in blocks of "
            f"{rows}×{cols}; docs/kernels.md lists what they take"
        )


def check_takes_rounding(fmt: Format) -> None:
    if fmt.is_rotated:
        raise ValueError(
            f"{fmt} cannot round stochastically, since its scale is fitted to the nearest codes; "
            "leave rounding out, and use error feedback against an error that repeats"
        )


def _hint(unknown: str) -> str:
    """The format that a misspelled name, or that of a dtype, probably stands for."""
    name = unknown[:64].lower().removeprefix("torch.")
    if "e5m2" in name:
        return " (e5m2 is an option, as in get_format('fp8', element='e5m2'))"
    close = difflib.get_close_matches(_FORMAT_OF_DTYPE.get(name, name), FORMAT_NAMES, n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _check_option(fmt: Format, option: str, value: Any) -> None:
    choices = fmt.choices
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
    if fmt.name not in TABLE or get_format(fmt.name, **fmt.options) != fmt:
        raise ValueError(f"{dataclasses.asdict(fmt)} is not a format; use get_format()")


def check_dtype(dtype: object, what: str) -> None:
    if dtype not in DTYPES:
        found = "a tensor" if isinstance(dtype, torch.Tensor) else repr(dtype)
        raise TypeError(f"{what} must be float32, float16 or bfloat16, but is {found}")


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The M×K view that blocks are laid over: K is the last dimension."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) else (1, 1)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
