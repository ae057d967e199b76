"""Checks on one rank's own arguments, and the tensors that kernels get in their place."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fp8comm import _text, _torch_private, storage
from fp8comm.collectives.mistakes import check_is_no_torch_argument
from fp8comm.exchange import Input
from fp8comm.formats import FormatLike, get_format
from fp8comm.runtime import PLAIN, Call, Communicator, check_ranks_per_node
from fp8comm.storage import QuantizedTensorStorage, Recipe
from fp8comm.wire import Descriptor

MAX_TENSORS = 16384

Value = torch.Tensor | QuantizedTensorStorage
Values = list[Any] | tuple[Value, ...]
Formats = FormatLike | Sequence[FormatLike | None] | None
Outs = torch.Tensor | Sequence[torch.Tensor] | None


class Arguments:
    """What most collectives take, checked. `x`, `fmt` and `out` get an entry for each tensor."""

    _is_in_place = False

    def __init__(
        self,
        comm: Communicator,
        x: object,
        fmt: Formats,
        out: Outs = None,
        recipe: Recipe = PLAIN,
        ranks_per_node: int | None = None,
        needs_rows: bool = True,
    ) -> None:
        check_is_no_torch_argument(fmt)
        items = x if isinstance(x, list | tuple) else [x]
        self.comm, self.is_list = comm, items is x
        if not 0 < len(items) <= MAX_TENSORS:
            raise ValueError(f"a list must hold 1 to {MAX_TENSORS} tensors, but has {len(items)}")
        self._count = len(items)
        described = [
            describe(items[index], its_format, self.name(index), needs_rows)
            for index, its_format in enumerate(self.per_tensor(fmt, "fmt"))
        ]
        self.values = [value for value, _ in described]
        self.descriptors = tuple(descriptor for _, descriptor in described)
        self.stored = tuple(
            index for index, value in enumerate(self.values) if not isinstance(value, torch.Tensor)
        )
        self.device = self.values[0].device
        for value in self.values:
            if value.device != self.device:
                raise ValueError(f"one call takes one device, not {self.device} and {value.device}")
        comm.check_device(self.device)
        self.outs = [] if out is None else self._check_outs(out)
        if torch.is_grad_enabled() and any(getattr(item, "grad_fn", None) for item in items):
            raise ValueError(
                "this collective got the result of a computation that requires grad, but records "
                "no gradient, so the weights before it would not train; use fp8comm.functional, "
                "or pass x.detach() if that is meant",
            )
        check_ranks_per_node(ranks_per_node)
        self.recipe, self.ranks_per_node = recipe, ranks_per_node
        if recipe.scale is not None or recipe.rounding is not None:
            self._check_recipe()

    def name(self, index: int) -> str:
        return f"x[{index}]" if self.is_list else "x"

    def per_tensor(self, option: Any, name: str) -> Sequence[Any]:
        """An option that is given once, or once for each tensor."""
        if not isinstance(option, list | tuple):
            return [option] * self._count
        if not self.is_list or len(option) != self._count:
            raise ValueError(f"{name} has {len(option)} entries for {self._count} tensor(s)")
        return option

    def dims(self, dim: int | Sequence[int]) -> tuple[int, ...]:
        dims = []
        for given, descriptor in zip(self.per_tensor(dim, "dim"), self.descriptors, strict=True):
            ndim = len(descriptor.shape)
            if not -ndim <= operator.index(given) < ndim:
                raise ValueError(f"dim {given} is out of range for shape {descriptor.shape}")
            dims.append(operator.index(given) % ndim)
        return tuple(dims)

    def scalars_as_vectors(self) -> None:
        for index, descriptor in enumerate(self.descriptors):
            if not descriptor.shape:
                self.values[index] = self.values[index].view(1)
        self.descriptors = tuple(
            sent if sent.shape else sent._replace(shape=(1,)) for sent in self.descriptors
        )

    def write_in_place(self) -> None:
        if self.stored:
            raise TypeError(
                "all_reduce works in place, so it needs plain tensors; dequantize first"
            )
        self.outs = [value for value in self.values if isinstance(value, torch.Tensor)]
        self._is_in_place = True
        for tensor in self.outs:
            storage.check_out(tensor, tensor.shape, self.device)

    def call(self, operation: str, dims: Sequence[int] = (), **settings: Any) -> Call:
        named = {"device type": self.device.type, "dim": spelled(dims) if dims else None}
        named |= settings | {"ranks_per_node": self.ranks_per_node}
        # A missing setting compares as None, and a frame that stays short travels in one trip.
        shared = tuple((name, value) for name, value in named.items() if value is not None)
        out_shapes = () if self._is_in_place else tuple(tuple(out.shape) for out in self.outs)
        return Call(operation, shared, self.descriptors, self.stored, out_shapes)

    def inputs(self) -> list[Input]:
        """For an exchange that sends each tensor whole."""
        return [
            storage.dense(value) if isinstance(value, torch.Tensor) else [value]
            for value in self.values
        ]

    def split_inputs(
        self, dims: Sequence[int], lengths: Sequence[Sequence[int]], keep_packed: bool = True
    ) -> list[Input]:
        """For an exchange that sends a part of each tensor to each rank."""
        return [
            storage.dense(value)
            if isinstance(value, torch.Tensor)
            else _split_storage(value, dim, parts, keep_packed)
            for value, dim, parts in zip(self.values, dims, lengths, strict=True)
        ]

    def _check_recipe(self) -> None:
        if self.stored:
            raise ValueError("scale and rounding apply to plain tensors; x is already quantized")
        if self.recipe.scale is not None and self.is_list:
            raise ValueError("one scale cannot serve a list; quantize each tensor with its own")
        for descriptor in self.descriptors:
            self.recipe.check(descriptor.format, self.device)

    def _check_outs(self, out: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self.is_list and not isinstance(out, list | tuple):
            raise TypeError(f"x is a list, so out must be one, but is {type(out).__name__}")
        outs = list(self.per_tensor(out, "out"))
        for tensor in outs:
            # Its shape may depend on other ranks, so the agreement checks that.
            storage.check_out(tensor, getattr(tensor, "shape", ()), self.device)
        return outs


def one_tensor(comm: Communicator, x: object, fmt: Formats, recipe: Recipe, name: str) -> Arguments:
    if isinstance(x, list | tuple):
        raise TypeError(f"{name} takes one tensor, but got a {type(x).__name__}")
    return Arguments(comm, x, fmt, recipe=recipe)


def spelled(dims: Sequence[int]) -> int | str:
    """The dims as a setting for ranks to compare: one number if they are all equal."""
    return dims[0] if len(set(dims)) == 1 else str(list(dims))


def share_memory(inputs: Sequence[Input], outs: Sequence[torch.Tensor]) -> bool:
    """Whether a contiguous `out` overlaps an input."""
    spans = []
    for side, tensors in enumerate((inputs, outs)):
        for x in tensors:
            if isinstance(x, torch.Tensor) and type(x) is not _torch_private.FakeTensor:
                spans.append((x.data_ptr(), x.nbytes * x.is_contiguous(), side))
    reach = [0, 0]
    for start, nbytes, side in sorted(spans):
        if nbytes and start < reach[1 - side]:
            return True
        reach[side] = max(reach[side], start + nbytes)
    return False


def warn_if_no_smaller(comm: Communicator, pieces: Iterable[Descriptor]) -> None:
    """Warn if quantizing saves no bytes. Call it after sending: a warning may be an error."""
    for piece in pieces if comm.size > 1 else ():
        if not piece.format.is_exact and 0 < piece.plain_bytes <= piece.sections.nbytes:
            comm.warn_once(
                "no smaller",
                f"{piece.format} does not shrink a piece of shape {piece.shape}: "
                f"{_text.size(piece.plain_bytes)} of {piece.dtype} become "
                f"{_text.size(piece.sections.nbytes)}. Blocks run along the last dimension; "
                "reshape the tensor, or send it as 'exact'",
            )


def describe(
    x: object, fmt: FormatLike | None, what: str, needs_rows: bool = True
) -> tuple[Value, Descriptor]:
    packed = storage.as_storage(x)
    if packed is not None:
        if fmt is not None and get_format(fmt) != packed.format:
            raise ValueError(
                f"{what} is already quantized as {packed.format}, not {get_format(fmt)}; "
                "leave fmt out, or dequantize it first"
            )
        if needs_rows and packed._rowwise() is None:
            raise ValueError(f"{what} has only a column-wise copy, which only all_gather sends")
        return packed, Descriptor(packed.format, tuple(packed.shape), packed._dtype)
    storage.check_input(x, what)
    assert isinstance(x, torch.Tensor)
    if fmt is None:
        raise TypeError(f"{what} is a plain tensor, so it needs a format, such as 'mxfp8'")
    plain = x.detach() if x.requires_grad else x
    return plain, Descriptor(get_format(fmt), tuple(x.shape), x.dtype)


def _split_storage(
    packed: QuantizedTensorStorage, dim: int, lengths: Sequence[int], keep_packed: bool
) -> Input:
    if packed.format.is_exact:
        return packed.dequantize()
    if keep_packed:
        starts = itertools.accumulate(lengths, initial=0)
        try:
            return [storage.narrow(packed, dim, *cut) for cut in zip(starts, lengths, strict=False)]
        except storage.SeamError as seam:
            _text.warn(f"this storage's pieces are quantized a second time: {seam}")
    return packed.dequantize(torch.float32)
