"""Registers a script's models as they turn up, and says afterwards what became of each."""

import dataclasses
import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fp8comm import _torch_private, parallel
from fp8comm._torch_private.first_forward import (
    watch_ddp_hooks,
    watch_first_forwards,
    watch_new_ddp,
)
from fp8comm._torch_private.fsdp import fsdp_units
from fp8comm._torch_private.group import modules_being_called
from fp8comm.parallel import Hooks, HookState, QuantizedGroup, Trial
from fp8comm.runtime import Counters

_SIZES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_BY_THE_SCRIPT = "the script uses fp8comm on it by itself"


@dataclasses.dataclass
class _Outcome:
    """What became of one model. It keeps neither the model nor its hooks alive."""

    name: str
    model: "weakref.ref[nn.Module]"
    why_not: str = ""
    hooks: "weakref.ref[Hooks] | None" = None
    formats: str = ""
    counters: Counters = dataclasses.field(default_factory=Counters)

    def __str__(self) -> str:
        if self.why_not:
            return f"left {self.name} alone: {self.why_not}"
        sent = f"; {self.counters}" if self.counters.calls else ""
        return f"registered {self.name}, with {self.formats}{sent}"


class Models:
    """`options` are those of `register`. With `trial_steps`, the first optimizer starts a trial."""

    def __init__(self, options: Mapping[str, Any], trial_steps: int | None) -> None:
        self._options, self._trial_steps = options, trial_steps
        self._outcomes: list[_Outcome] = []
        self._taken = weakref.WeakSet[nn.Module]()
        """The modules that are in some registration, be it ours or the script's."""
        self._scripts_own = weakref.WeakSet[nn.Module]()
        self._is_registering, self._process = False, os.getpid()
        # A size alone proves nothing: Lightning's users export WORLD_SIZE, and it starts the ranks.
        launchers = zip(_SIZES, _RANKS, strict=True)
        self._launched = {os.environ.get(size) for size, rank in launchers if rank in os.environ}
        self._rank = next((os.environ[name] for name in _RANKS if name in os.environ), "0")
        self._awaiting_trial: list[Hooks] = []
        self._trial: Trial | None = None

    def watch(self) -> None:
        watch_first_forwards(self._found)
        watch_new_ddp(self._found)  # One rank may run its first pass alone.
        watch_ddp_hooks(self._yield_to_a_hook)
        parallel.observers.append(self._yield_to_the_script)
        if self._trial_steps:
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))

    def report(self) -> None:
        """Nothing is sent here, since the script may have failed, or destroyed its groups."""
        if self._rank != "0" or os.getpid() != self._process:
            return
        lines = [str(outcome) for outcome in self._outcomes]
        if not lines:
            lines.append(
                "found no model under FSDP2 or DDP in this process, and changed nothing. It does "
                "not cover FSDP1, DeepSpeed, or ranks that the script starts itself"
            )
        elif self._trial_steps and not self._trial:
            lines.append("no trial ran: no optimizer took a step on a model that was registered")
        if self._trial and self._trial.is_running:
            print(f"\n{self._trial}\n")
        sys.stdout.flush()
        print("".join(f"fp8comm run: {line}.\n" for line in lines), end="", file=sys.stderr)

    def _found(self, model: nn.Module) -> None:
        if model in self._taken:
            return
        self._rank = str(dist.get_rank()) if dist.is_initialized() else self._rank
        model = self._outermost(model)
        inner = getattr(model, "_orig_mod", model)  # What `torch.compile` or DDP wraps.
        name = (
            type(getattr(inner, "module", inner)).__name__.removeprefix("FSDP").removeprefix("DDP")
        )
        outcome = _Outcome(name, weakref.ref(model), self._obstacle(model))
        self._outcomes.append(outcome)
        if not outcome.why_not:
            try:
                self._register(model, outcome)
            except (ValueError, TypeError) as error:  # All its ranks get one, and go on alike.
                outcome.why_not = str(error).rstrip(".")
        self._tell(outcome)
        self._taken.update(model.modules())

    def _tell(self, outcome: _Outcome) -> None:
        if outcome.why_not not in ("", _BY_THE_SCRIPT) and self._rank == "0":
            print(f"fp8comm run: {outcome}.", file=sys.stderr)

    def _outermost(self, model: nn.Module) -> nn.Module:
        """Where only a model's layers are sharded, each is a root. This finds their model."""
        for outer in reversed([*modules_being_called()]) if fsdp_units(model) else ():
            parts = set(outer.modules())
            is_free = not any(part in self._taken or part in self._scripts_own for part in parts)
            has_ddp = any(isinstance(part, nn.parallel.DistributedDataParallel) for part in parts)
            if model in parts and is_free and not has_ddp:
                return outer
        return model

    def _obstacle(self, model: nn.Module) -> str:
        groups = [group for unit in fsdp_units(model) for group in unit.groups]
        groups.append(getattr(model, "process_group", None))  # type: ignore[arg-type]
        if any(isinstance(group, QuantizedGroup) for group in groups):
            return _BY_THE_SCRIPT
        if any(part in self._scripts_own for part in model.modules()):
            return _BY_THE_SCRIPT
        size = dist.get_world_size() if dist.is_initialized() else 1
        if size > 1 and str(size) not in self._launched:
            # Lightning starts its other ranks without us, and they would never answer.
            return (
                f"no launcher has started these {size} ranks, so the others may lack fp8comm; "
                "use torchrun, `accelerate launch` or srun"
            )
        return ""

    def _register(self, model: nn.Module, outcome: _Outcome) -> None:
        self._is_registering = True
        try:
            # The first pass may be an evaluation, or a checkpoint that would replay our results.
            with torch.inference_mode(False), _torch_private.unseen_by_checkpoints():
                hooks = parallel.register(model, **self._options)
        finally:
            self._is_registering = False
        outcome.hooks, outcome.counters = weakref.ref(hooks), hooks.counters
        outcome.formats = _formats(hooks)
        if self._trial_steps and not self._trial:
            self._awaiting_trial.append(hooks)

    def _yield_to_the_script(self, model: nn.Module, operation: str) -> None:
        """The script may register a model after its first pass, as Lightning's callback does."""
        if self._is_registering or operation == "register_tp":
            return
        self._scripts_own.update(parts := set(model.modules()))
        for outcome in self._outcomes:
            ours, hooks = outcome.model(), outcome.hooks and outcome.hooks()
            if ours is not None and not parts.isdisjoint(ours.modules()):
                outcome.why_not = _BY_THE_SCRIPT
                if hooks:
                    hooks.remove()

    def _yield_to_a_hook(self, ddp: Any, state: object, hook: Callable[..., Any]) -> bool:
        """Whether our hook now calls the script's. DDP takes only one, and cannot drop ours."""
        if isinstance(state, HookState):
            return False
        for outcome in self._outcomes:
            if outcome.model() is ddp and not outcome.why_not:
                outcome.why_not = "this model has another communication hook"
                self._tell(outcome)
                if hooks := outcome.hooks and outcome.hooks():
                    hooks.remove()
        return HookState.hand_over(ddp, functools.partial(hook, state))

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._trial:
            self._trial._stop_if_replaced_by(optimizer)
        hooks, self._awaiting_trial = [each for each in self._awaiting_trial if each.active], []
        if hooks and self._trial_steps:
            self._trial = Trial(hooks, optimizer, self._trial_steps, prints=True)


def _formats(hooks: Hooks) -> str:
    """Such as "weights int8_cubic and grads stock". Vectors, which travel exactly, do not count."""
    by_side: dict[str, str] = {}
    for row in sorted(hooks.rows(), key=lambda row: bool(row.format and not row.format.is_exact)):
        by_side[row.side] = str(row.format or "stock")
    return " and ".join(f"{side} {name}" for side, name in by_side.items()) or "nothing to send"
