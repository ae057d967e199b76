"""Checks one message against the tensors that it would change, and then writes it."""

import collections
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch

from fp8comm import _torch_private, serialization
from fp8comm.kernels import changes
from fp8comm.kernels.changes import Array
from fp8comm.weight_sync import ledger
from fp8comm.weight_sync.boxes import Box
from fp8comm.weight_sync.message import Message, records_checksum
from fp8comm.weight_sync.routing import Route

Replaced = tuple[int, str, Box, int]
"""A part, a tensor's name, a box of it, and the checksum of what the part replaces in that box."""
Checksums = dict[Hashable, Array]
"""For each route, the checksums of its spans as the last message left them."""


class Delivery:
    """Until `write` it only reads.

    Raises `ValueError` if the message's records are damaged, or if an audited span was altered.
    """

    def __init__(self, message: Message, routes: Sequence[Route], checksums: Checksums) -> None:
        self._message, self._routes, self._checksums = message, routes, checksums
        self._launches: list[changes.Deliveries] = []
        self._new_checksums: Checksums = {}
        self._altered: list[str] = []
        self.replaced: list[Replaced] = []
        by_device = collections.defaultdict(list)
        for route in routes:
            assert route.target.tensor is not None
            by_device[route.target.tensor.device].append(route)
        # Parts that nothing here takes are still read, for the message's checksum.
        untaken = set(range(len(message.parts))) - {route.target.run for route in routes}
        of_records = np.zeros(len(message.spans), dtype=np.int64)
        for device, own in by_device.items() or [(message.body.device, [])]:
            targets = [route.target for route in own] + list(map(changes.Target, untaken))
            body, untaken = serialization.aligned(message.body.to(device=device)), set()
            launch = changes.Deliveries(message.spans, message.counts, body, targets)
            of_records[launch.rows[1]] = self._check(launch, own)
            self._launches.append(launch)
        if records_checksum(of_records) != message.records_checksum:
            raise ValueError("the message is damaged: the checksum of its changes does not match")
        if self._altered:
            raise ValueError(
                f"{self._altered[0]} does not hold the values that the last step left, so it was "
                "altered here; update(full=True) starts afresh"
            )

    def check_replaced(self, of_all_ranks: Iterable[Replaced]) -> None:
        """A part's checksum is the sum over its shards. Replicas must agree on each."""
        shards = collections.defaultdict[tuple[int, str], set[tuple[Box, int]]](set)
        for run, name, box, total in of_all_ranks:
            shards[run, name].add((box, total))
        for (run, name), found in shards.items():
            total = sum(each for _, each in found) & 0xFFFFFFFF
            if total != self._message.replaced[run] or len(dict(found)) < len(found):
                raise ValueError(
                    f"{name} does not hold the values that the message replaces, so it was altered "
                    "here; update(full=True) starts afresh"
                )

    def write(self) -> None:
        with torch.inference_mode():
            for launch in self._launches:
                changes.write(launch)
        is_changed = self._message.changed_parts()
        written = (each.target.tensor for each in self._routes if is_changed[each.target.run])
        _torch_private.increment_version([each for each in written if each is not None])
        self._checksums.update(self._new_checksums)

    def _check(self, launch: changes.Deliveries, routes: Sequence[Route]) -> Array:
        """Returns each row's checksum of its record. `routes` are the launch's first targets."""
        position, (target, span) = self._message.position, launch.rows
        ends = np.cumsum(launch.per_target).tolist()
        rows = {
            self._key(route): (route, slice(start, end))
            for route, start, end in zip(routes, [0, *ends], ends, strict=False)
        }
        expected = np.zeros(len(span), dtype=np.int64)
        if not position.is_full:
            for key, (route, own) in rows.items():
                if key in self._checksums:
                    expected[own] = self._checksums[key]
                else:  # It has been sharded anew.
                    self._altered.append(route.name)
            launch.audited = ledger.due(expected, launch.per_target, position.step)
        found = changes.check(launch)
        if found.is_malformed.any():
            raise ValueError("the message is damaged: a record of its changes is malformed")
        differing = target[launch.audited & (found.held != expected)]
        self._altered += [routes[index].name for index in differing[:1]]
        kept = np.where(launch.counts[span, 0] == changes.WHOLE_SPAN, 0, expected)
        after = (kept + found.added) & 0xFFFFFFFF
        self._new_checksums.update({key: after[own] for key, (_, own) in rows.items()})
        totals = changes.sums(found.replaced, launch.per_target)
        for route, total in zip(routes, totals, strict=False):
            self.replaced.append((route.target.run, route.name, route.box, total))
        return found.checksum

    def _key(self, route: Route) -> Hashable:
        return route.name, route.box, self._message.parts[route.target.run][1:]
