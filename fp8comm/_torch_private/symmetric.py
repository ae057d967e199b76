"""What torch's symmetric memory needs from a group, in each version that we support."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

_c10d: Any = torch._C._distributed_c10d


class NamedRanks:
    """A process group that sends nothing. Symmetric memory needs one, by name, to find its ranks.

    The name resolves for as long as this object lives.
    """

    def __init__(self, name: str, store: dist.Store, rank: int, size: int) -> None:
        # C++ does not keep the Python half of a store alive.
        self._store: dist.Store = dist.PrefixStore(name, store)
        if torch.__version__ < (2, 15):  # type: ignore[operator]
            self._store = _RenumberingStore(self._store)
        group: Any = dist.ProcessGroup(self._store, rank, size)
        # From torch 2.12 every signal asks for the group's name, which only a backend can hold.
        # It is the CPU's, since a rendezvous may send through a CUDA backend.
        backend = _c10d.FakeProcessGroup._create_internal(rank, size)
        kind = group.BackendType.CUSTOM
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, backend)
        group._set_group_name(name)
        _c10d._register_process_group(name, group)
        self._group = group


class _RenumberingStore(dist.Store):
    """Counts a rendezvous's rounds from 0.

    Up to torch 2.14 their keys hold a counter of the whole process. Ranks whose other groups have
    mapped unequally often would wait for keys that nobody sets.
    """

    def __init__(self, inner: dist.Store) -> None:
        super().__init__()
        self._inner, self._rounds = inner, dict[str, int]()

    def _renumbered(self, key: str) -> str:
        def replace(counter: re.Match[str]) -> str:
            return str(self._rounds.setdefault(counter[0], len(self._rounds)))

        return re.sub(r"(?<=SymmetricMemory/)\d+", replace, key, count=1)

    def set(self, key: str, value: Any) -> None:
        self._inner.set(self._renumbered(key), value)

    def get(self, key: str) -> bytes:
        return self._inner.get(self._renumbered(key))

    def add(self, key: str, value: int) -> int:
        return self._inner.add(self._renumbered(key), value)

    def check(self, keys: Sequence[str]) -> bool:
        return self._inner.check([*map(self._renumbered, keys)])

    def wait(self, keys: Sequence[str], *timeout: Any) -> None:  # type: ignore[override]
        # A timeout would be this store's default, and not the group's.
        self._inner.wait([*map(self._renumbered, keys)])
