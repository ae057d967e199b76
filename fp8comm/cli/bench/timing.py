"""Times several calls alternately, so that a machine's changing speed affects them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch

from fp8comm.cli.world import barrier, largest

Name = TypeVar("Name")

MIN_ROUNDS = 5
MAX_ROUNDS = 200
# A sample repeats a short call for this long, which hides the clock and the wait for the device.
SAMPLE_SECONDS = 0.005


class Timing(list[float]):
    """Seconds per call, in each round."""

    @property
    def median(self) -> float:
        return statistics.median(self)

    def times(self, other: "Timing") -> float:
        """How many times as long as `other` this takes: the median over their common rounds."""
        return statistics.median(a / b for a, b in zip(self, other, strict=True))


class SelfTimed(NamedTuple):
    """Work that times itself: given a number of repeats, `seconds` says how long they took."""

    seconds: Callable[[int], float]


def sample(call: Callable[[], object] | SelfTimed, device: torch.device, repeats: int = 1) -> float:
    """The seconds that `repeats` calls take on the slowest rank. All ranks start together."""
    barrier(device)
    if isinstance(call, SelfTimed):
        return largest(call.seconds(repeats))
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.get_device_module(device).synchronize(device)
    return largest(time.perf_counter() - start)


def interleave(
    calls: Mapping[Name, Callable[[], object] | SelfTimed],
    device: torch.device,
    seconds: float,
    min_rounds: int = MIN_ROUNDS,
) -> dict[Name, Timing]:
    """Warm each call up, then run rounds of one sample of each until `seconds` have passed."""
    repeats = {}
    for name, call in calls.items():
        # A first call pays for compiling, connecting and fresh pages; only a quick one is retried.
        once = sample(call, device)
        if once < 100 * SAMPLE_SECONDS:
            once = min(once, sample(call, device))
        repeats[name] = math.ceil(SAMPLE_SECONDS / max(once, 1e-6))

    timings = {name: Timing() for name in calls}
    spent = 0.0
    for done in range(max(MAX_ROUNDS, min_rounds)):
        if done >= min_rounds and spent >= seconds:
            break
        # No call always follows the same one, whose data it might find in the caches.
        for name in reversed(timings) if done % 2 else timings:
            elapsed = sample(calls[name], device, repeats[name])
            timings[name].append(elapsed / repeats[name])
            spent += elapsed
    return timings
