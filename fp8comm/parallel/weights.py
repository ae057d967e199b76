"""Opens the senders and receivers that were pickled while their classes lay here.

Only pickle imports this module, by the names that it takes in `sys.modules`.
"""

import itertools
import sys
from typing import Any, NamedTuple

from fp8comm import weight_sync
from fp8comm.weight_sync import (
    converting,
    destinations,
    encoding,
    layout,
    message,
    receiver,
    source,
)

_OLD_FILES = "boxes description message pieces planes progress ranks receiver routing sender"
for _file in _OLD_FILES.split():
    sys.modules[f"{__name__}.{_file}"] = sys.modules[__name__]

Box, Weight, Part = layout.Box, layout.Weight, layout.WeightPart
Piece, Position = encoding.MessageEncoder, message.MessagePosition


class Ranks:
    """Always a lone rank, since groups cannot be pickled."""


class _PickledProgress(NamedTuple):
    last: dict[int, message.MessagePosition]
    earlier_runs: frozenset[int]


class _PickledHome(NamedTuple):
    weight: layout.Weight
    copy: Any


class _PickledWeightSender:
    def __setstate__(self, old: dict[str, Any]) -> None:
        del old["_ranks"], old["_parts"], old["_origins"], old["_device"]
        self._source = source.Source(old.pop("_model"), None, False)
        self._source._layout, self._encoders = old.pop("_layout"), old.pop("_pieces")
        self._paired, self._shards = self._encoders, list(itertools.chain(*old.pop("_sources")))
        self._converter = converting.Converter(old.pop("_weights"), None)
        self.counters = weight_sync.SyncCounters()
        vars(self).update(old, _comms=[], _own_side=set(), _compared={})
        object.__setattr__(self, "__class__", weight_sync.WeightSender)


class _PickledWeightReceiver:
    def __setstate__(self, old: dict[str, Any]) -> None:
        new = weight_sync.WeightReceiver(device=old["_device"], strict=old["_is_strict"])
        new._model, new._changed = old["_model"], old["_changed"]
        last, replaced_runs = old["_progress"]
        new._progress = receiver.Progress(last, dict.fromkeys(replaced_runs, sys.maxsize))
        new._holdings.in_this_step, new._holdings.predates_checksums = old["_undecoded"], True
        for name, (weight, copy) in old["_homes"].items():
            copies = {} if copy is None else {Box.whole(weight.shape): copy}
            new._holdings.received[name] = destinations.ReceivedWeight(weight, copies)
        vars(self).update(vars(new))
        object.__setattr__(self, "__class__", weight_sync.WeightReceiver)


Home, Progress = _PickledHome, _PickledProgress
WeightSender, WeightReceiver = _PickledWeightSender, _PickledWeightReceiver
