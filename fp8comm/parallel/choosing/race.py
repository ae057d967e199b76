"""Times a link's collectives in turns with torch's, and compares their results.

Every decision here follows from times that all ranks of the mesh share, so they stay in step.
"""

import statistics
import time
from collections.abc import Sequence

import torch

from fp8comm import _streams, _text, _version, kernels
from fp8comm.formats import Format
from fp8comm.parallel.choosing import scratch
from fp8comm.parallel.choosing.link import Link, Payload, Run
from fp8comm.runtime import agreeing, slowest

_LEAST_BYTES, _MOST_BYTES = 4 << 20, 256 << 20
"""A payload above the first size is shrunk, to the second at most, as far as time demands."""
_ENOUGH_ROUNDS, _MOST_ROUNDS = 4, 10
_LONG_ROUND_SECONDS = 0.15  # Beside this noise is small, and two rounds are enough.
_SHORT_ROUND_SECONDS, _LEAST_GROWTH = 0.025, 4  # It may be all latency, whatever the budget.
_ROUNDS_TO_PREPARE = 2


class Race:
    """`near_formats` are the values of `within_nodes` to try."""

    def __init__(self, link: Link, near_formats: Sequence[Format | None]) -> None:
        self._link, self._near_formats = link, near_formats
        self.failure: str | None = None
        """What was wrong with our results on this rank, if anything."""

    def seconds(self, budget: float) -> list[float]:
        """The time for all the link's payloads, torch's first. It takes about `budget` to find."""
        samples, totals = self._link.samples(), [0.0] * (1 + len(self._near_formats))
        (budget,) = slowest(self._link.mesh, self._link.device, [budget / len(samples)])
        for payload, nbytes in samples:
            for index, seconds in enumerate(self._seconds_per_byte(payload, budget)):
                totals[index] += seconds * nbytes
        return totals

    def _seconds_per_byte(self, payload: Payload, budget: float) -> list[float]:
        sample = payload.shrunk(_LEAST_BYTES)
        runs, rounds = self._started(sample)
        while larger := _grown(sample, payload, min(map(sum, rounds)), budget):
            del runs
            runs, rounds = self._started(sample := larger)
        while _wants_more(rounds, budget):
            rounds.append(self._round(runs, is_reversed=len(rounds) % 2 == 0)[0])
        # The low median leaves out a first round that had to connect, even if there are only two.
        return [statistics.median_low(times) / sample.nbytes for times in zip(*rounds, strict=True)]

    def _started(self, sample: Payload) -> tuple[list[Run], list[list[float]]]:
        """The sample's runs, and the times of two rounds. The first one's results are compared."""
        with agreeing(self._link.mesh, "measuring a link") as ranks:
            runs = self._link.rehearse(sample, self._near_formats)
            ranks.share(None)
        # Ours go first, or new memory might still hold torch's right answer.
        try:
            first, (stock, *ours) = self._round(runs, is_reversed=True, keeps_results=True)
        except Exception as error:
            for comm in self._link.mesh:
                comm.health.abandon(error)
            cause = f"{type(error).__name__}: {error} ({self._facts(sample, None)})"
            raise failed_check(f"that failed with {cause}") from error
        for near, results in zip(self._near_formats, ours, strict=True):
            if difference := scratch.difference(results, stock):
                self.failure = self.failure or f"{difference} ({self._facts(sample, near)})"
        del stock, ours, results
        return runs, [first, self._round(runs, is_reversed=False)[0]]

    def _round(
        self, runs: Sequence[Run], is_reversed: bool, keeps_results: bool = False
    ) -> tuple[list[float], list[Sequence[torch.Tensor]]]:
        """Each run's time on the slowest rank, and its results if they are kept."""
        mesh, device = self._link.mesh, self._link.device
        times, kept = [0.0] * len(runs), list[Sequence[torch.Tensor]]([()] * len(runs))
        _streams.synchronize(device)
        slowest(mesh, device, [0.0])
        for index in sorted(range(len(runs)), reverse=is_reversed):
            start = time.perf_counter()
            kept[index] = runs[index]()
            _streams.synchronize(device)
            seconds = time.perf_counter() - start
            kept[index] = kept[index] if keeps_results else ()
            (times[index],) = slowest(mesh, device, [seconds])  # The next run's barrier, too.
        return times, kept

    def _facts(self, sample: Payload, near: Format | None) -> str:
        """What a bug report needs."""
        link, device = self._link, self._link.device
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        backend = kernels.backend(torch.empty(0, device=device)).__name__.rpartition(".")[2]
        peer_memory = link.comm.queue(device).peer_memory
        return (
            f"{link.side}, within_nodes={near}, {_text.size(sample.nbytes)} of {sample.dtype} in "
            f"{len(sample.shapes)} tensors such as {max(sample.shapes)}; {link.comm.size} ranks on "
            f"{len(link.topology.nodes)} nodes, {link.comm.backends[device.type]}, peer memory "
            f"{'on' if peer_memory and peer_memory.nbytes else 'off'}; {hardware}, {backend} "
            f"kernels; fp8comm {_version.__version__}, torch {torch.__version__}"
        )


def failed_check(outcome: str) -> RuntimeError:
    return RuntimeError(
        f"fp8comm checked its exchange against torch's, and {outcome}. If that is no fault of this "
        "machine, please report it with this message and the output of `fp8comm doctor`. Nothing "
        "was registered. To train on torch's own collectives, call "
        "fp8comm.register(model, weights=None, grads=None)"
    )


def _grown(sample: Payload, payload: Payload, seconds: float, budget: float) -> Payload | None:
    """The next sample, after one whose round took `seconds`; None if it would be little larger."""
    growth = budget / (seconds * (_ENOUGH_ROUNDS + _ROUNDS_TO_PREPARE))
    if seconds < _SHORT_ROUND_SECONDS:
        growth = max(growth, _LEAST_GROWTH)
    larger = payload.shrunk(min(int(sample.nbytes * growth), _MOST_BYTES))
    return larger if larger.nbytes >= 2 * sample.nbytes else None


def _wants_more(rounds: Sequence[Sequence[float]], budget: float) -> bool:
    shortest = min(map(sum, rounds))
    if len(rounds) < _ENOUGH_ROUNDS:
        return shortest < _LONG_ROUND_SECONDS
    return len(rounds) < _MOST_ROUNDS and shortest * (len(rounds) + _ROUNDS_TO_PREPARE) < budget
