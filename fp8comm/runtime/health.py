"""A group on which an exchange was abandoned part-way must never carry another.

Its peers still wait for the rest, and would take a later exchange's bytes for that.
"""

from collections.abc import Callable
from types import TracebackType


class MismatchError(ValueError):
    """The ranks' calls do not fit together. All of them raise it, and nothing has been sent."""

    __module__ = "fp8comm"


class Health:
    """A context manager that refuses a broken group, and marks it broken if the block fails."""

    def __init__(self) -> None:
        self.cause: str | None = None
        self.disconnects: list[Callable[[], None]] = []

    def check(self) -> None:
        if self.cause is not None:
            self._hang_up()
            raise RuntimeError(
                "this process group can no longer be used, since an exchange on it was abandoned "
                f"part-way ({self.cause}); make a new group, or restart the job"
            )

    __enter__ = check

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self.abandon(error)

    def abandon(self, error: BaseException) -> None:
        if self.cause is None and not isinstance(error, MismatchError):
            self.cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            # After Ctrl-C, torch's own collectives may still have a checkpoint to save.
            if isinstance(error, Exception):
                self._hang_up()

    def _hang_up(self) -> None:
        """Close the connections, so that the peers fail now and not after the timeout."""
        disconnects, self.disconnects = self.disconnects, []
        for disconnect in disconnects:
            disconnect()
