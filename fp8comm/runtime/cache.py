"""A cache of layouts, bounded in bytes."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

MAX_BYTES = 64 << 20
_ENTRY_BYTES = 4096
_ALWAYS_KEPT = 4  # What one call needs, however large it is.


class Cache:
    """A least-recently-used cache. A value may state its size in bytes as `footprint`."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._entries = collections.OrderedDict[Hashable, tuple[Any, int]]()
        self._lock = threading.Lock()

    def keys(self) -> set[Hashable]:
        with self._lock:
            return set(self._entries)

    def keep_only(self, keys: set[Hashable]) -> None:
        with self._lock:
            for key in self._entries.keys() - keys:
                self.nbytes -= self._entries.pop(key)[1]

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build` must not communicate: ranks miss at different times."""
        with self._lock:
            if found := self._entries.get(key):
                self._entries.move_to_end(key)
                return found[0]
        value = build()
        entry = value, _ENTRY_BYTES + getattr(value, "footprint", 0)
        with self._lock:
            if self._entries.setdefault(key, entry) is entry:
                self.nbytes += entry[1]
            while self.nbytes > MAX_BYTES and len(self._entries) > _ALWAYS_KEPT:
                self.nbytes -= self._entries.popitem(last=False)[1][1]
        return value
