"""Reads a YAML file with PyYAML's safe loader, within limits, and refuses repeated keys."""

import os
from typing import Any

import yaml

from fp8comm import _text

MAX_FILE_BYTES = 128 << 10
MAX_DEPTH = 32
MAX_ALIASES = 256
MAX_VALUES = 50_000
"""Keys and values, with every alias written out."""


def load(path: str | os.PathLike[str]) -> Any:
    """The file's one document. Raises `ValueError`, without the file's name, if it is not YAML."""
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(
            f"the file is larger than the limit of {_text.size(MAX_FILE_BYTES)}; "
            "keep the overlap section in a file of its own"
        )
    try:
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = f"line {mark.line + 1}: " if mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        hint = "; indent with spaces, not tabs" if "'\\t'" in cause else ""
        if "\N{NO-BREAK SPACE}".encode() in data:
            hint += "; the file has a no-break space, which YAML does not take for a space"
        raise ValueError(f"{line}{cause}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(
            f"not UTF-8 text ({error.reason} at position {error.position}); save it as UTF-8"
        ) from None


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = self._aliases = self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        self._depth += 1
        _check(self._depth <= MAX_DEPTH, f"nested deeper than the limit of {MAX_DEPTH}", event)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._aliases += 1
            _check(self._aliases <= MAX_ALIASES, f"over the limit of {MAX_ALIASES} aliases", event)
            _check(node in self._sizes, f"the alias *{event.anchor} contains itself", event)
            self._values += self._sizes[node]
        else:
            self._values += 1
            self._sizes[node] = self._values - before
        _check(self._values <= MAX_VALUES, f"over the limit of {MAX_VALUES} values", event)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # PyYAML would let the last of two equal keys win.
        mapping = super().compose_mapping_node(anchor)
        seen: dict[str, yaml.Node] = {}
        for key, _ in mapping.value:
            if isinstance(key, yaml.ScalarNode):
                first = seen.setdefault(key.value, key)
                line = first.start_mark.line + 1
                _check(first is key, f"{key.value!r:.60} repeats line {line}; keep one", key)
        return mapping

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, ValueError):
            # PyYAML lets these through for a scalar that does not fit its type, as 2024-13-45.
            kind = node.tag.rpartition(":")[2]
            raise _problem(f"{node.value!r:.60} is not a valid {kind}", node) from None


def _check(holds: bool, problem: str, place: Any) -> None:
    if not holds:
        raise _problem(problem, place)


def _problem(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)
