"""From the blocks' times to a ratio with its interval, and what that means."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_NEGLIGIBLE = 1.02
"""A ratio within this factor of 1 is no difference, however sure it is."""
_NARROW = 1.06
"""An interval within this factor of 1 shows that nothing was gained, and not that noise hid it."""


class Estimate(NamedTuple):
    """Seconds for a step, and the ratio of the two with its 95% interval."""

    stock: float
    quantized: float
    speedup: float
    low: float
    high: float


def estimate(stock: Sequence[float], quantized: Sequence[float]) -> Estimate:
    """Takes each block's time for a step, and at least two blocks of each kind.

    The samples are blocks, since neighbouring steps share whatever else slows the machine.
    """
    logs = [[math.log(seconds) for seconds in times] for times in (stock, quantized)]
    slow, fast = map(statistics.fmean, logs)
    freedom = len(stock) + len(quantized) - 2
    variance = sum(statistics.variance(values) * (len(values) - 1) for values in logs) / freedom
    margin = _student(freedom) * math.sqrt(variance * (1 / len(stock) + 1 / len(quantized)))
    gain = slow - fast
    return Estimate(*map(math.exp, (slow, fast, gain, gain - margin, gain + margin)))


def _student(freedom: int) -> float:
    """The 97.5% quantile of Student's t, by its series. It is within 0.5% from 2 degrees on."""
    terms = 1.96, 2.372, 2.823, 2.556, 1.590, 0.733
    return sum(term / freedom**power for power, term in enumerate(terms))


def in_words(found: Estimate, has_quantized: bool, saved_alone: float = 0.0) -> str:
    """`saved_alone` is what the collectives gain in seconds when timed by themselves, if known."""
    if not has_quantized:
        return "No difference: nothing was quantized, so this compared stock with stock."
    if found.low > 1 and found.speedup >= _NEGLIGIBLE:
        return f"Faster: fp8comm takes {1 - 1 / found.speedup:.0%} off each step. Keep it."
    if found.high < 1 and found.speedup <= 1 / _NEGLIGIBLE:
        return f"Slower: fp8comm adds {1 / found.speedup - 1:.0%} to each step. Train without it."
    is_narrow = found.low > 1 / _NARROW and found.high < _NARROW
    alone = f"No difference: by themselves the collectives save {saved_alone * 1e3:.1f} ms a pass"
    if saved_alone > max(1 - 1 / found.high, 1 - 1 / _NEGLIGIBLE) * found.stock:
        return f"{alone}, but they were hidden behind computation anyway."
    if is_narrow and saved_alone > 0:
        return f"{alone}, which is too little of a step to matter."
    if is_narrow:
        return (
            "No difference: fewer bytes gained nothing. Communication was hidden behind "
            "computation anyway, or the links are too fast for it to matter."
        )
    return "No difference beyond the noise: the steps vary too much to tell. Try more of them."
