"""Ranks compare a registration once, so that its hooks need no agreement at each step."""

import hashlib
from collections.abc import Mapping, Sequence

from torch import nn

from fp8comm.exchange import Topology, consecutive
from fp8comm.runtime import Call, Communicator, MismatchError, compare, frames

Settings = Mapping[str, str | int | float | None]


def check_model(model: nn.Module, operation: str) -> None:
    # Imported here because it is slow, and whoever has such a model has paid for it already.
    from torch.distributed.fsdp import FullyShardedDataParallel

    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation} takes a module, but got {type(model).__name__}")
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise TypeError(
            "FullyShardedDataParallel (FSDP1) is not supported; shard the model with "
            "torch.distributed.fsdp.fully_shard, then call register_fsdp"
        )


def agree(
    operation: str,
    comms: Sequence[Communicator],
    settings: Settings,
    details: Sequence[Settings],
) -> list[Topology]:
    """Raise `MismatchError` unless each group's ranks have equal `settings` and `details`.

    `details` has one entry for each group, and may be long. Returns each group's topology,
    which the setting `ranks_per_node` overrides.
    """
    topologies = []
    for index, (comm, detail) in enumerate(zip(comms, details, strict=True)):
        try:
            agreed = compare(comm, Call(operation, tuple(settings.items())))
            _compare(operation, comm, detail)
        except MismatchError as mismatch:
            # The ranks in a mesh's other rows learn of the error through its next dimension.
            _tell(operation, comms[index + 1 :], mismatch)
            raise
        per_node = settings.get("ranks_per_node")
        topologies.append(consecutive(comm.size, per_node) if per_node else agreed.topology)
    return topologies


def refuse(operation: str, comms: Sequence[Communicator], error: Exception) -> MismatchError:
    """In place of `agree`, for a rank whose own checks failed: returns what to raise."""
    return _tell(operation, comms, error) or MismatchError(str(error))


def _tell(operation: str, comms: Sequence[Communicator], error: Exception) -> MismatchError | None:
    verdict = None
    for comm in comms:
        try:
            compare(comm, frames.refusal(operation, error))
        except MismatchError as mismatch:
            verdict = verdict or mismatch
    return verdict


def _compare(operation: str, comm: Communicator, detail: Settings) -> None:
    """Compare digests. Only if they differ does the whole list travel, to name the difference."""
    listed = tuple(detail.items())
    digest = hashlib.sha256(repr(listed).encode()).hexdigest()[:16]
    try:
        compare(comm, Call(operation, (("order of parameters (as a hash)", digest),)))
    except MismatchError:
        compare(comm, Call(operation, listed))
        raise
