"""What the checker has found, and where in the code it happened."""

import functools
import os
import sys

_CHECKER = os.path.dirname(__file__)
_MAX_SHOWN = 6

found = []


class CheckerError(AssertionError):
    """On a GPU, this would have given wrong values, an error or a hang."""

    def __init__(self, faults):
        self.faults = list(dict.fromkeys(faults))
        self.kinds = {fault.partition(":")[0] for fault in self.faults}
        super().__init__("\n".join(self.faults[:_MAX_SHOWN]))


def report(kind, text):
    found.append(f"{kind}: {text}")


def refuse(kind, text):
    """Stop the program here. The fault stays on record, even if someone catches the error."""
    report(kind, text)
    raise CheckerError(found[-1:])


def place(depth=4):
    """The innermost calls that a reader can act on, as (file, line) pairs."""
    frame, calls = sys._getframe(1), []
    while frame and len(calls) < depth:
        file = frame.f_code.co_filename
        if _is_telling(file):
            calls.append((file, frame.f_lineno))
        elif "/_pytest/" in file:  # Its many frames hold nothing more.
            break
        frame = frame.f_back
    return calls


def show(calls):
    return " < ".join(f"{'/'.join(file.split('/')[-2:])}:{line}" for file, line in calls)


def is_project_file(file):
    return "site-packages" not in file or "site-packages/fp8comm/" in file


@functools.cache
def _is_telling(file):
    if file.startswith((_CHECKER, os.path.dirname(os.__file__) + "/contextlib", "<")):
        return False
    return is_project_file(file) or "/_fully_shard/" in file
