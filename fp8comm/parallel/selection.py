"""Which format each parameter travels in."""

import dataclasses
import difflib
import fnmatch
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from fp8comm.formats import DTYPES, Format, FormatLike, get_format
from fp8comm.wire import Descriptor

Overrides = Mapping[str, FormatLike] | Callable[[str, nn.Parameter], FormatLike | None]

# What torch.compile and activation checkpointing add to a path, and checkpoints leave out.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclasses.dataclass(frozen=True, eq=False)
class Named:
    """A parameter, with all the names it has in the model."""

    names: tuple[str, ...]
    parameter: nn.Parameter
    owners: Sequence[nn.Module]

    @property
    def is_embedding(self) -> bool:
        return any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in self.owners)

    @property
    def name(self) -> str:
        return self.names[0]


@functools.lru_cache(maxsize=1 << 14)  # Weight sync asks for every name at every step.
def unwrapped(path: str) -> str:
    """A module's or a parameter's path, as checkpoints spell it."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


class Names:
    """The paths of a model's modules, as its checkpoints spell them."""

    def __init__(self, model: nn.Module) -> None:
        self._paths: dict[nn.Module, list[list[str]]] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            parts = [part for part in unwrapped(path).split(".") if part]
            self._paths.setdefault(module, []).append(parts)

    def path(self, module: nn.Module) -> str:
        return ".".join(self._paths[module][0])

    def of(self, parameter: nn.Parameter, owners: Sequence[tuple[nn.Module, str]]) -> Named:
        """`owners` are the modules that hold `parameter`, each with its attribute's name."""
        names = [
            ".".join([*parts, attribute])
            for module, attribute in owners
            for parts in self._paths.get(module, ())
        ]
        if not names:
            module, attribute = owners[0]
            raise ValueError(
                f"{type(module).__name__}.{attribute} is sharded together with this module but "
                "lies outside it; register a module that holds the whole unit"
            )
        return Named(tuple(dict.fromkeys(names)), parameter, [module for module, _ in owners])


def parameters_of(model: nn.Module) -> list[Named]:
    """Each parameter once, however many modules hold it."""
    names, owners = Names(model), dict[nn.Parameter, list[tuple[nn.Module, str]]]()
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(parameter, []).append((module, attribute))
    return [names.of(parameter, held) for parameter, held in owners.items()]


def select(
    parameters: Sequence[Named],
    side: str,
    default: FormatLike | None,
    overrides: Overrides | None,
    routers: frozenset[str],
) -> dict[Named, Format]:
    """Each parameter's format on the side "weights" or "grads"; nothing if that side is stock.

    Vectors, `routers` and the weights of embeddings are exact unless an override names them.
    """
    option = f"{side.removesuffix('s')}_overrides"
    if default is None:
        if overrides is not None:
            raise ValueError(
                f"{side}=None leaves that side stock, so {option} would do nothing; "
                f"pass {side}='exact' to quantize only what {option} names"
            )
        return {}
    fmt = get_format(default)
    chosen = _overridden(parameters, overrides, option)

    def by_default(named: Named) -> Format:
        is_vector = sum(size > 1 for size in named.parameter.shape) <= 1
        is_router = not routers.isdisjoint(named.names)
        is_spared = is_router or (side == "weights" and named.is_embedding)
        return exact_like(fmt) if is_vector or is_spared else fmt

    return {named: chosen.get(named) or by_default(named) for named in parameters}


def describe(fmt: Format, shape: Sequence[int], dtype: torch.dtype) -> Descriptor:
    """How a shard is sent: as a matrix of dim 0 × the rest; exactly if `fmt` saves no bytes."""
    elements = math.prod(shape)
    if dtype not in DTYPES:
        return Descriptor(get_format("exact"), (elements * dtype.itemsize,), torch.uint8)
    matrix = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (elements,)
    quantized = Descriptor(fmt, matrix, dtype)
    if not fmt.is_exact and quantized.sections.nbytes < quantized.plain_bytes:
        return quantized
    return Descriptor(exact_like(fmt), (elements,), dtype)


def all_reduce_bytes(nbytes: int, ranks: int) -> int:
    """The bytes that each rank sends in a ring all-reduce of `nbytes`."""
    return 2 * nbytes * (ranks - 1) // ranks


def spelled(fmt: FormatLike | None) -> str:
    return "stock" if fmt is None else str(get_format(fmt))


def exact_like(fmt: Format) -> Format:
    """`exact`, treating NaN and Inf as `fmt` does."""
    return get_format("exact", nonfinite=fmt.nonfinite)


def matches_any(pattern: str, names: Sequence[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)


def _overridden(
    parameters: Sequence[Named], overrides: Overrides | None, option: str
) -> dict[Named, Format]:
    if overrides is None:
        return {}
    if callable(overrides):
        answers = {named: overrides(named.name, named.parameter) for named in parameters}
        return {named: get_format(fmt) for named, fmt in answers.items() if fmt is not None}
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise TypeError(
            f"{option} is a dict from name patterns to formats, or a function of a name and a "
            f"parameter, but got {overrides!r:.200}"
        )
    chosen: dict[Named, Format] = {}
    for pattern, fmt in overrides.items():
        matches = [named for named in parameters if matches_any(pattern, named.names)]
        if not matches:
            raise ValueError(
                f"the pattern {pattern!r} in {option} matches no parameter; "
                f"{_advice(pattern, parameters)}"
            )
        if all(named in chosen for named in matches):
            raise ValueError(
                f"the pattern {pattern!r} in {option} would do nothing: earlier patterns take all "
                "that it matches, and the first match wins; move it up"
            )
        chosen = dict.fromkeys(matches, get_format(fmt)) | chosen
    return chosen


def _advice(pattern: str, parameters: Sequence[Named]) -> str:
    names = [name for named in parameters for name in named.names]
    if any(pattern in name for name in names):
        return f"a pattern must match a whole name, so try {f'*{pattern}*'!r}"
    nearest = difflib.get_close_matches(pattern[:256], names, n=1, cutoff=0)
    return f"the nearest name is {nearest[0]!r}" if nearest else "there are none"
