"""Checks one message against the tensors that it would change, and then writes it."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from fp8comm import _torch_private, serialization
from fp8comm.kernels import changes
from fp8comm.parallel.weights.boxes import Box
from fp8comm.parallel.weights.message import Message, records_checksum
from fp8comm.parallel.weights.routing import Route

Replaced = tuple[int, str, Box, int]
"""A part, a tensor's name, a box of it, and the checksum of what the part replaces in that box."""


class Delivery:
    """Raises `ValueError` if the message's records are damaged. Until `write` it only reads."""

    def __init__(self, message: Message, routes: Sequence[Route]) -> None:
        self._message, self._routes = message, routes
        self._launches: list[changes.Deliveries] = []
        self.replaced: list[Replaced] = []
        by_device = collections.defaultdict(list)
        for route in routes:
            assert route.target.tensor is not None
            by_device[route.target.tensor.device].append(route)
        # Parts that nothing here takes are still read, for the message's checksum.
        untaken = set(range(len(message.parts))) - {route.target.run for route in routes}
        checksums = np.zeros(len(message.spans), dtype=np.int64)
        for device, own in by_device.items() or [(message.body.device, [])]:
            targets = [route.target for route in own] + list(map(changes.Target, untaken))
            body, untaken = serialization.aligned(message.body.to(device=device)), set()
            self._launches.append(
                launch := changes.Deliveries(message.spans, message.counts, body, targets)
            )
            replaced, checksums[launch.rows[1]], is_malformed = changes.check(launch).T
            if is_malformed.any():
                raise ValueError("the message is damaged: a record of its changes is malformed")
            for route, total in zip(own, changes.sums(replaced, launch.per_target), strict=False):
                self.replaced.append((route.target.run, route.name, route.box, total))
        if records_checksum(checksums) != message.records_checksum:
            raise ValueError("the message is damaged: the checksum of its changes does not match")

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
