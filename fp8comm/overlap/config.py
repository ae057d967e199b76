"""`OverlapConfig`: a userbuffers configuration as Megatron and NeMo keep it, and what it means."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from fp8comm import _text
from fp8comm.formats import Format, FormatLike, get_format
from fp8comm.overlap import entries, loading
from fp8comm.overlap.entries import BULK, COLUMN_LAYERS, GATHER, METHODS, PIPELINE, RING, Entry
from fp8comm.overlap.tuning import UNTUNED, Tuning
from fp8comm.runtime import Counters, Meter
from fp8comm.storage import StochasticRounding

SECTIONS = ("ub_tp_comm_overlap_cfg", "tp_comm_overlap_cfg")
Path = tuple[object, ...]
Chooser = Callable[[Entry, Any], object]
"""Gives an entry's format from the style's: each as a `Format`, or each in words."""


class Route(NamedTuple):
    """How one collective runs."""

    format: Format | None = None
    """None for torch's own collective."""
    method: str | None = None
    """None for no overlap."""
    num_splits: int | None = None
    counters: tuple[Counters, ...] = ()
    rounding: StochasticRounding | None = None
    meter: Meter | None = None
    tuning: Tuning = UNTUNED

    def __str__(self) -> str:
        splits = self.num_splits and f"in {self.num_splits}"
        return " ".join(str(word) for word in (self.format or "stock", self.method, splits) if word)


class Routes(NamedTuple):
    """The collectives of one linear layer."""

    forward: Route
    backward: Route
    wgrad: Route
    """The gather for the weight gradient: a column layer's input, or a row layer's gradient."""


class OverlapConfig(Mapping[str, Entry]):
    """How each matmul of a transformer layer overlaps with its collective, by the matmul's name.

    Args:
        layers: Maps names such as "qkv_fprop" to their keys, or holds such a mapping, at any depth,
            under `ub_tp_comm_overlap_cfg`. What it omits gets Transformer Engine's defaults.

    Raises:
        ValueError: For an unknown layer, key or value, or an impossible combination.
    """

    __module__ = "fp8comm"

    def __init__(self, layers: Mapping[str, Any] | None = None) -> None:
        self._read({} if layers is None else layers, "the overlap configuration")

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "OverlapConfig":
        """Read a userbuffers file as Megatron and NeMo keep it.

        Args:
            path: A YAML file that holds what the constructor takes.

        Raises:
            ValueError: As the constructor does, or if the file is not YAML.
        """
        source = repr(os.fspath(path))
        try:
            document = loading.load(path)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
        if document is None:
            raise ValueError(f"{source} is empty; for all the defaults, write {{}} in it")
        config = cls.__new__(cls)
        config._read(document, source)
        return config

    def __getitem__(self, name: str) -> Entry:
        try:
            entries.check_spelling("layer", name, METHODS)
        except ValueError as error:
            raise KeyError(str(error)) from None
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def table(
        self, *, activations: FormatLike | None = None, grads: FormatLike | None = None
    ) -> str:
        """What each entry does when the styles have these `activations` and `grads` formats."""
        formats = [None if fmt is None else get_format(fmt) for fmt in (activations, grads)]
        return self._table(Entry.format_for, *formats)

    def __str__(self) -> str:
        return self._table(_format_in_words, "activations", "grads")

    def __repr__(self) -> str:
        return f"<OverlapConfig from {self._source}>"

    def _routes(self, layer: str, activations: Format | None, grads: Format | None) -> Routes:
        forward, backward, wgrad = self._deciding(layer)
        ahead, back, again = self._formats(layer, Entry.format_for, activations, grads)
        return Routes(
            Route(ahead, forward.method, forward.num_splits, tuning=forward.tuning),
            Route(back, backward.method, backward.num_splits, tuning=backward.tuning),
            Route(again, BULK, tuning=wgrad.tuning),
        )

    def _formats(self, layer: str, choose: Chooser, activations: Any, grads: Any) -> list[Any]:
        """The formats of a layer's forward, backward and wgrad routes, in order."""
        forward, backward, wgrad = self._deciding(layer)
        # By default, the wgrad gather uses the format in which the same tensor was first gathered.
        first, style = (forward, activations) if layer in COLUMN_LAYERS else (backward, grads)
        again = wgrad if wgrad.sets_format else first
        return [choose(forward, activations), choose(backward, grads), choose(again, style)]

    def _deciding(self, layer: str) -> tuple[Entry, Entry, Entry]:
        """The entries that configure a layer's forward, backward and wgrad routes, in order."""
        fprop, dgrad, wgrad = (self[f"{layer}_{stage}"] for stage in ("fprop", "dgrad", "wgrad"))
        if layer in COLUMN_LAYERS and dgrad.collective == GATHER:
            return fprop, wgrad, dgrad
        return fprop, dgrad, wgrad

    def _read(self, document: object, source: str) -> None:
        self._source, self._entries, where = source, {}, source
        try:
            given = _section(document)
            for name in given:
                if name in entries.KEYS:
                    raise ValueError(f"{name} is a key, not a layer; indent it under its layer")
                entries.check_spelling("layer", name, METHODS)
            for name in METHODS:
                where = f"{source}, entry {name}"
                self._entries[name] = entries.parse(name, given.get(name))
                self._check_combination(name, given.get(name))
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        if ignored := sorted({key for entry in self.values() for key, _ in entry.ignored}):
            _text.warn(f"{source}: no effect here: {', '.join(ignored)}. Printing it shows where")

    def _check_combination(self, name: str, options: object) -> None:
        layer, stage = name.split("_")
        if options and layer in COLUMN_LAYERS and stage == "wgrad":
            dgrad = self[f"{layer}_dgrad"]
            if dgrad.method != BULK:
                raise ValueError(
                    f"method {dgrad.method} makes {dgrad.name} the reduce-scatter, so {name} has "
                    f"none to overlap; remove {name}, or give {dgrad.name} method bulk"
                )

    def _table(self, choose: Chooser, activations: object, grads: object) -> str:
        rows = {}
        for layer in dict.fromkeys(name.split("_")[0] for name in self):
            formats, deciding = (
                self._formats(layer, choose, activations, grads),
                self._deciding(layer),
            )
            is_column = layer in COLUMN_LAYERS
            if is_column:
                sends = ["all-gather input", "reduce-scatter gradient", "all-gather saved input"]
            else:
                sends = ["reduce-scatter output", "all-gather gradient", "all-gather gradient"]
            runs = [_how_it_runs(entry, is_column) for entry in deciding]
            if is_column and deciding[1].method != BULK:
                runs[2] = "bulk, beside the dgrad matmul"
            if not is_column and formats[1] == formats[2]:
                runs[2] = f"bulk, served by {layer}_dgrad's gather"
            for entry, *cells in zip(deciding, sends, runs, formats, strict=True):
                rows[entry.name] = [*cells, ", ".join(key for key, _ in entry.ignored)]
        header = ["layer", "collective", "runs as", "format", "no effect"]
        return _text.table(header, [[name, *rows[name]] for name in self])


def _format_in_words(entry: Entry, side: str) -> str:
    if entry.fp8_buf:
        return f"{side} if FP8, else mxfp8"
    return str(entry.format_for(None)) if entry.sets_format else side


def _how_it_runs(entry: Entry, is_column: bool) -> str:
    stage = entry.name.split("_")[1]
    if entry.method == RING:
        return f"{RING}, two shards at a time" if entry.tuning.aggregate else RING
    if entry.method == PIPELINE:
        return f"pipeline in {entry.num_splits}"
    if stage == "fprop" or (stage == "dgrad" and not is_column):
        return "bulk, with nothing beside it"
    return f"bulk, beside the {stage if is_column else 'dgrad'} matmul"


def _section(document: object) -> Mapping[Any, Any]:
    """The mapping of layers: the document, or its one overlap section."""
    if isinstance(document, OverlapConfig):
        raise TypeError("this is already an OverlapConfig; use it as it is")
    mappings = list(_mappings(document, ()))
    found = [
        (path, section, key) for path, section in mappings for key in SECTIONS if key in section
    ]
    names = [entries.shown(".".join(map(str, (*path, key)))) for path, _, key in found]
    if len(found) > 1:
        raise ValueError(f"found both {names[0]} and {names[1]}; keep one of them")
    strays = [(path, name) for path, section in mappings for name in METHODS if name in section]
    if found and strays:
        raise ValueError(f"{strays[0][1]} lies outside {names[0]}; indent it")
    if found:
        _, holder, key = found[0]
        document = {} if holder[key] is None else holder[key]
    elif strays and (path := strays[0][0]) and path[0] not in METHODS:
        entries.check_spelling("section", path[-1], SECTIONS)
    if not isinstance(document, Mapping):
        raise ValueError(
            f"expected a mapping of layers such as 'qkv_fprop:', but got {entries.shown(document)}"
        )
    known = [*METHODS, *SECTIONS, *entries.KEYS]
    if document and not found and not any(entries.nearest(key, known) for key in document):
        raise ValueError(
            f"unknown layer {entries.shown(next(iter(document)))}, and there is no layer such as "
            f"'qkv_fprop:' and no section {SECTIONS[0]}; is this the right file?"
        )
    return document


def _mappings(value: object, path: Path) -> Iterator[tuple[Path, Mapping[Any, Any]]]:
    """Every mapping outside the overlap sections."""
    if isinstance(value, Mapping):
        if len(path) >= loading.MAX_DEPTH:
            raise ValueError(f"nested deeper than the limit of {loading.MAX_DEPTH}")
        yield path, value
        for key in value:
            if key not in SECTIONS:
                yield from _mappings(value[key], (*path, key))
