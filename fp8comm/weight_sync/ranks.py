"""The ranks that hold one model together."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from fp8comm import _text, runtime
from fp8comm.runtime import MismatchError


class Ranks:
    """`groups` are one that has them all, or the dimensions of their meshes; none for one rank."""

    def __init__(self, groups: Sequence[dist.ProcessGroup]) -> None:
        self._comms = list(map(runtime.communicator, groups))
        self.own = self._comms[0].global_ranks[self._comms[0].rank] if groups else 0

    def share(self, operation: str, make_offer: Callable[[], Any]) -> dict[int, Any]:
        """Every rank's offer, made of tuples and what JSON has. If one rank fails, all raise."""
        if not self._comms:
            return {self.own: make_offer()}
        error = None
        known: list[tuple[int, str | None, Any]]
        try:
            known = [(self.own, None, make_offer())]
        except Exception as failure:
            error, known = failure, [(self.own, runtime.refusal(operation, failure).refusal, None)]
        with runtime.agreeing(self._comms, operation) as ranks:
            known = list(ranks.share(known[0]).values())
        if cause := next((cause for _, cause, _ in known if cause), None):
            failed = _text.ranks([rank for rank, each, _ in known if each == cause])
            raise MismatchError(f"{operation} failed on {failed}: {cause}") from error
        return {rank: offer for rank, _, offer in known}
