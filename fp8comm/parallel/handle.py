"""The handle that every `register_*` function returns."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _text
from fp8comm.formats import Format
from fp8comm.parallel import old_defaults, saved_state
from fp8comm.parallel.choosing import Choice
from fp8comm.parallel.trial import DEFAULT_STEPS, Trial
from fp8comm.runtime import Counters, Errors, compared

_STATE_VERSION = 1
_CHOICE = "choice"


class Row(NamedTuple):
    """What one collective sends from this rank for one parameter or layer."""

    name: str
    side: str
    """Such as "weights" or "grads"."""
    format: Format | None
    """None where torch's own collective runs."""
    plain_bytes: int = 0
    bytes_sent: int = 0
    residual_bytes: int = 0
    """The memory that error feedback or weight differences keep for it."""


class Hooks:
    """Quantized communication on one model. Print it for a table of formats and bytes.

    All ranks must suspend and remove it at the same point.
    """

    _subject = "parameter"
    _choice: Choice | None = None

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        # With a group that was built by hand, there may be no default group.
        world = dist.group.WORLD or group
        rank, self._world_size = (world.rank(), world.size()) if world else (0, 1)
        self._key = f"rank_{rank}_of_{self._world_size}"
        self.counters, self._errors = Counters(), Errors()
        self._suspensions = 0  # Not thread-local: CUDA's backward runs on another thread.
        self._removed = False
        self._begin_in_this_process(group or world)

    def _begin_in_this_process(self, group: dist.ProcessGroup | None) -> None:
        self._groups = [group] if group else []
        """The groups in which its ranks agree, in the same order on all of them."""
        self._trial: Trial | None = None
        self._loaded_earlier: dict[str, bool] = {}
        """For each folder that was loaded, whether its earlier save was the one that fitted."""

    def __getstate__(self) -> dict[str, Any]:
        # A tensor-parallel model holds its hooks, and may be copied or pickled, even in a trial.
        is_on_trial = self._trial is not None and self._trial.is_running
        suspensions = 0 if is_on_trial else self._suspensions
        return vars(self) | {"_groups": [], "_trial": None, "_suspensions": suspensions}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin_in_this_process(dist.group.WORLD)

    @property
    def active(self) -> bool:
        """False while suspended, and once removed."""
        return not (self._suspensions or self._removed)

    def rows(self) -> list[Row]:
        """The table, as data."""
        raise NotImplementedError

    def choices(self) -> dict[str, Format | None]:
        """The formats of "weights", "grads", "replicas" and "within_nodes"; None is torch's own.

        `register(model, **choices)` makes them without measuring. It is empty for `register_tp`.
        """
        return dict(self._choice.formats) if self._choice else {}

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Communicate unquantized inside the block. Residuals and rounding counters stand still."""
        try:
            self._suspend()
            yield
        finally:
            self._suspensions -= 1
            if self.active:
                self._switched()

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Measure `errors()` anew inside the block. It is slow, and changes no value.

        Nothing more is sent, so one rank may do this alone.
        """
        with self._errors.measuring():
            yield

    def errors(self) -> dict[tuple[str, str], float]:
        """The relative error of what this rank sent in the last `measuring()` block.

        The keys are a row's name and side. A row that travels exactly has 0, and a quantized one
        that sent nothing is left out. The dict is empty if nothing quantized was sent.
        """
        measured = self._errors.relative()
        return {
            key: measured.get(key, 0.0)
            for row in (self.rows() if measured else ())
            if (key := (row.name, row.side)) in measured or not row.format or row.format.is_exact
        }

    def trial(self, optimizer: torch.optim.Optimizer, steps: int = DEFAULT_STEPS) -> Trial:
        """Time stock against quantized steps while the job trains on. All ranks call this.

        After a warm-up, the hooks are suspended in every other block of four steps, and they end
        as they began. The host waits for the GPU only after the last step. All ranks must take the
        same steps; a loss scaler may skip some.

        Args:
            optimizer: Each call of its `step()` ends a step, however many batches that took.
            steps: From 24 to 10,000. More steps narrow the interval.

        Returns:
            The `Trial`. Print it after those steps, for the two times, a verdict, and all that
            this rank sends, through fp8comm or not.

        Raises:
            MismatchError: On every rank, if one has a bad argument or other `steps`, or if the
                hooks are suspended or in a trial already.
        """
        return Trial([self], optimizer, steps)

    def refresh(self) -> None:
        """With weight differences, make the next gather exact, so that the copy has no error.

        Nothing needs it: weights that were loaded or set by hand are gathered exactly anyway.
        """

    def remove(self) -> None:
        """Give the model its stock communication back. It may then be registered again."""
        if self._trial:
            self._trial.stop()
        if not self._removed:
            self._removed = True
            self._uninstall()
            self._switched()

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals, counters, kept weights and choice, as CPU tensors and values.

        The key names the rank, since a distributed checkpoint keeps one copy of each name.
        """
        state = {"version": _STATE_VERSION, **self._state()}
        if self._choice and self._choice.free:
            state[_CHOICE] = self._choice.record()
        old_defaults.stow(state, [*self._entries_new_to_the_default(), (_CHOICE,)])
        return {self._key: state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take this rank's entry of `state`. After an error nothing has changed."""
        if not isinstance(state, Mapping):
            raise TypeError(f"the state of hooks is a dict, but got {type(state).__name__}")
        mine = state.get(self._key)
        if not isinstance(mine, Mapping):
            is_same_world = any(str(key).endswith(f"_of_{self._world_size}") for key in state)
            cause = (
                "Each rank has a state of its own, and this is another's: every rank must save "
                "and load its own, or all must use a distributed checkpoint"
                if is_same_world
                else "It belongs to one rank of one world size; at another, do not load it"
            )
            listed = list(state)[:4]
            raise ValueError(f"the state has no entry {self._key!r}, only {listed}. {cause}")
        mine = old_defaults.unstowed(dict(mine))
        if mine.get("version") != _STATE_VERSION:
            raise ValueError(
                f"this release reads hook states of version {_STATE_VERSION}, "
                f"but the state has version {mine.get('version')!r}"
            )
        record = mine.pop(_CHOICE, None)
        restore_choice = self._choice.loader(record) if self._choice and record else None
        self._load({name: value for name, value in mine.items() if name != "version"})
        if restore_choice:
            restore_choice()
            self._follow_choice()

    def save(
        self, folder: str | os.PathLike[str], *, group: dist.ProcessGroup | None = None
    ) -> None:
        """Write `state_dict()` as one file for each rank. All ranks call it, and wait for all.

        A save that fails or is cut off, on any rank, leaves the folder's earlier one whole. Hooks
        with no state and no measured choice write nothing.

        Args:
            folder: A path, or a URL that fsspec knows. Each handle needs a folder of its own.
            group: The ranks that call it; by default the world.

        Raises:
            MismatchError: On every rank, if one cannot write.
        """
        saved_state.save(self, saved_state.checked_folder(folder, group), group)

    def load(
        self, folder: str | os.PathLike[str], *, group: dist.ProcessGroup | None = None
    ) -> bool:
        """Take the state that `save` wrote. All ranks call it, after the weights are loaded.

        If a rank's file is missing, damaged, or from other weights or another world size, all
        ranks warn once and go on without the state.

        Args:
            folder, group: As for `save`.

        Returns:
            True if nothing was lost, and False after that warning.
        """
        checked = saved_state.checked_folder(folder, group)
        return saved_state.load(self, checked, checked, group)

    def __str__(self) -> str:
        parts = _table(self._subject, self.rows(), self.errors()), self._hint(), self._choice
        return "\n".join(filter(None, (str(part or "") for part in parts)))

    def __repr__(self) -> str:
        status = "removed" if self._removed else "active" if self.active else "suspended"
        return f"<{type(self).__name__}, {status}: {self.counters}>"

    def _suspend(self) -> None:
        self._suspensions += 1
        if self._suspensions == 1 and not self._removed:
            self._switched()

    def _switched(self) -> None:
        """Called when `active` has changed, for subclasses to react."""

    def _hint(self) -> str:
        """A line to print below the table."""
        return ""

    def _follow_choice(self) -> None:
        """Called when `_choice` may have changed, to install what it names and nothing else."""

    def _uninstall(self) -> None:
        """Called once, by `remove`."""

    @property
    def _keeps_state(self) -> bool:
        """For `save` and `load`: whether it has state besides its choice."""
        return False

    def _trainable_weights(self) -> dict[str, torch.Tensor]:
        """This rank's true values of each parameter that trains, by name."""
        return {}

    def _state(self) -> dict[str, Any]:
        return {}

    def _entries_new_to_the_default(self) -> Iterator[old_defaults.Path]:
        """Where `_state` may have entries that an earlier release's state lacks."""
        return iter(())

    def _load(self, state: Mapping[str, Any]) -> None:
        if state:
            raise ValueError(f"these hooks keep no state, but were given {', '.join(state)}")


def _table(subject: str, rows: Sequence[Row], errors: Mapping[tuple[str, str], float]) -> str:
    """One line for each name, with the sides next to each other, and a line of totals."""
    sides = list(dict.fromkeys(row.side for row in rows))
    has_residuals = any(row.residual_bytes for row in rows)
    by_name: dict[str, list[Row]] = {}
    for row in rows:
        by_name.setdefault(row.name, []).append(row)

    def line(name: str, members: Sequence[Row], is_total: bool = False) -> list[str]:
        cells = [name]
        for side in sides:
            found = [row for row in members if row.side == side]
            plain = sum(row.plain_bytes for row in found)
            sent = sum(row.bytes_sent for row in found)
            if is_total:
                label = f"({sent / plain:.2f}×)" if plain else ""
            else:
                label = str(found[0].format or "stock") if found else ""
            sizes = [_text.size(plain), _text.size(sent)] if plain else ["-", "-"]
            cells += [label, *sizes]
            if errors:
                error = None if is_total else errors.get((name, side))
                cells.append("-" if error is None else f"{error:.2%}")
        residual = sum(row.residual_bytes for row in members)
        return [*cells, _text.size(residual)] if has_residuals else cells

    titles = ["before", "after", "error"] if errors else ["before", "after"]
    header = [subject, *(title for side in sides for title in (side, *titles))]
    lines = [line(name, members) for name, members in by_name.items()]
    keeps_weights = any(row.residual_bytes for row in rows if row.side == "weights")
    header += ["memory" if keeps_weights else "residual"] * has_residuals
    table = _text.table(header, [*lines, line("total", rows, True)])
    if any(row.plain_bytes and row.format is None for row in rows):
        sent, plain = sum(row.bytes_sent for row in rows), sum(row.plain_bytes for row in rows)
        table += f"\nThis model's traffic, with what stays stock: {compared(sent, plain)}."
    return table
