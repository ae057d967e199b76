"""Distributed checkpoints in numbered folders. They load without fp8comm, too."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fp8comm


def latest(folder: Path) -> int:
    """The last step that was saved completely, or 0."""
    steps = (path.parent.name.removeprefix("step-") for path in folder.glob("step-*/.metadata"))
    return max((int(step) for step in steps if step.isdecimal()), default=0)


def save(
    folder: Path,
    step: int,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    hooks: Mapping[str, fp8comm.Hooks],
) -> None:
    weights, moments = get_state_dict(model, optimizer)
    states = {name: hook.state_dict() for name, hook in hooks.items()}
    state = {"model": weights, "optimizer": moments, "fp8comm": states}
    dcp.save(state, checkpoint_id=folder / f"step-{step}")


def load(
    folder: Path,
    step: int,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    hooks: Mapping[str, fp8comm.Hooks],
) -> None:
    path = folder / f"step-{step}"
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    # Residuals belong to a rank. At another world size there are none, and they start from zero.
    states = {name: hook.state_dict() for name, hook in hooks.items()}
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"fp8comm": states}, checkpoint_id=path, planner=planner)
    for name, hook in hooks.items():
        hook.load_state_dict(states[name])
