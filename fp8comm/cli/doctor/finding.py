"""One line of the doctor's report."""

from collections.abc import Callable
from typing import Any, NamedTuple

WARNING = "WARNING"
FAULT = "FAULT"


class Finding(NamedTuple):
    subject: str
    text: str
    level: str = ""


def attempt(subject: str, test: Callable[..., dict[str, bool]], *args: Any) -> Finding:
    """Run a test that says, for each of its cases, whether the result was right."""
    try:
        outcomes = test(*args)
    except Exception as error:
        return Finding(subject, f"{type(error).__name__}: {error}", FAULT)
    wrong = [case for case, is_right in outcomes.items() if not is_right]
    if wrong:
        text = f"{len(wrong)} of {len(outcomes)} cases differ from the reference, first {wrong[0]}"
        return Finding(subject, text, FAULT)
    return Finding(subject, f"{len(outcomes)} cases equal the reference")
