"""Which messages a receiver has applied, and so which may come next."""

from collections.abc import Mapping
from typing import NamedTuple

from fp8comm.weight_sync.message import Position

_WAY_OUT = "update(full=True) starts afresh"


class Progress(NamedTuple):
    last: Mapping[int, Position]
    """From each sender."""
    earlier_runs: Mapping[int, int]
    """The last step that came from each `WeightSender` before another replaced it."""

    @property
    def run(self) -> int | None:
        return next((each.run for each in self.last.values()), None)

    @property
    def whole_step(self) -> int | None:
        steps = {each.step for each in self.last.values()}
        has_all = all(
            each.piece + 1 == each.pieces and each.senders == len(self.last)
            for each in self.last.values()
        )
        return steps.pop() if has_all and len(steps) == 1 else None

    def abandoned(self) -> "Progress":
        """Holds no step, so that only a full one may follow."""
        if self.run is None:
            return self
        last_step = max(position.step for position in self.last.values())
        return Progress({}, {**self.earlier_runs, self.run: last_step})

    def after(self, new: Position) -> "Progress":
        """Raises `ValueError` unless that message may come next."""
        starts_afresh = new.is_full and new.piece == 0
        if new.step <= self.earlier_runs.get(new.run, -1):
            raise ValueError(
                f"{_name(new)} is repeated or late: its WeightSender was replaced at step "
                f"{self.earlier_runs[new.run]}; {_WAY_OUT}"
            )
        if self.run not in (None, new.run):
            if not starts_afresh:
                raise ValueError(f"{_name(new)} is from another WeightSender; {_WAY_OUT}")
            return self.abandoned().after(new)
        old = self.last.get(new.sender)
        if old is None and not starts_afresh:
            raise ValueError(f"{_name(new)} follows others that were never applied; {_WAY_OUT}")
        if old is not None and (new.step, new.piece) <= (old.step, old.piece):
            raise ValueError(f"{_name(new)} is repeated or late: the last one was {_name(old)}")
        if old is not None and not starts_afresh and new != _following(old):
            raise ValueError(
                f"{_name(new)} does not follow the last one, {_name(old)}; apply those in between, "
                f"or {_WAY_OUT}"
            )
        return self._replace(last={**self.last, new.sender: new})


def _following(old: Position) -> Position:
    if old.piece + 1 < old.pieces:
        return old._replace(piece=old.piece + 1)
    return old._replace(step=old.step + 1, piece=0, is_full=False)


def _name(at: Position) -> str:
    return f"message {at.piece + 1} of {at.pieces} in step {at.step} of sender {at.sender}"
