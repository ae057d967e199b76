"""The inference side: applies messages in order."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from fp8comm import runtime
from fp8comm.runtime import MismatchError
from fp8comm.storage import QuantizedTensor, QuantizedTensorStorage
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync.counters import SyncCounters, count_message
from fp8comm.weight_sync.destinations import DestinationFinder, ReceivedWeight
from fp8comm.weight_sync.link import Link, Offer, world_rank
from fp8comm.weight_sync.message import MessagePosition, parse
from fp8comm.weight_sync.model import Model, ModelView
from fp8comm.weight_sync.writing import Checksums, CopyFiller, PendingWrite

_WAY_OUT = "update(full=True) starts afresh"


class Progress(NamedTuple):
    """Which messages a receiver has applied, and so which may come next."""

    last: Mapping[int, MessagePosition]
    """The last message from each sending rank."""
    earlier_runs: Mapping[int, int]
    """The last step that came from each `WeightSender` before another replaced it."""
    is_altered: bool = False
    """Whether a message has found the weights altered, and none has been applied since."""

    @property
    def run(self) -> int | None:
        return next((position.run for position in self.last.values()), None)

    @property
    def whole_step(self) -> int | None:
        steps = {last.step for last in self.last.values()}
        has_all = all(
            last.piece + 1 == last.pieces and last.senders == len(self.last)
            for last in self.last.values()
        )
        return steps.pop() if has_all and len(steps) == 1 and not self.is_altered else None

    def abandoned(self) -> "Progress":
        """The progress after a failed write: no step is held, and only a full one may follow."""
        if self.run is None:
            return self
        last_step = max(position.step for position in self.last.values())
        return Progress({}, {**self.earlier_runs, self.run: last_step})

    def after(self, new: MessagePosition) -> "Progress":
        """The progress once `new` is applied. Raises `ValueError` unless it may come next."""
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
        if old is not None and not starts_afresh and new != _following(old, new.pieces):
            raise ValueError(
                f"{_name(new)} does not follow the last one, {_name(old)}; apply those in between, "
                f"or {_WAY_OUT}"
            )
        return Progress({**self.last, new.sender: new}, self.earlier_runs)


def _following(old: MessagePosition, pieces: int) -> MessagePosition:
    """The position after `old`. A new step may have any number of `pieces`."""
    if old.piece + 1 < old.pieces:
        return old._replace(piece=old.piece + 1)
    return old._replace(step=old.step + 1, piece=0, pieces=pieces, is_full=False)


def _name(at: MessagePosition) -> str:
    return f"message {at.piece + 1} of {at.pieces} in step {at.step} of sender {at.sender}"


@dataclasses.dataclass
class _Holdings:
    """The receiver's state for one `WeightSender`. It is discarded when another takes over."""

    received: dict[str, ReceivedWeight] = dataclasses.field(default_factory=dict)
    checksums: Checksums = dataclasses.field(default_factory=dict)
    filler: CopyFiller = dataclasses.field(default_factory=CopyFiller)
    in_this_step: set[str] = dataclasses.field(default_factory=set)
    """The tensors that have changed since the last whole step."""
    predates_checksums: bool = False
    """True if it comes from a pickle of a release that kept none."""


class WeightReceiver:
    """Applies a `WeightSender`'s messages in place, so that the weights equal its own bit for bit.

    If the model has DTensors, all ranks of their meshes make one, and make the same calls with the
    same messages. It takes no group: the one that reaches the senders goes to `pull`.

    Args:
        model: A module or a state dict with the sender's names, shapes and dtypes, sharded in any
            way. What arrives in float32 may have 16 bits here. None holds a copy of the weights,
            which `changed` hands out.
        device: Where that copy lies. A model's tensors stay where they are.
        strict: Whether it is an error if one side has a tensor that the other lacks. It always
            is one if they have no name in common.

    Attributes:
        counters: The `SyncCounters` of the latest step, for all senders' messages.
    """

    def __init__(
        self, model: Model | None = None, *, device: torch.device | str = "cpu", strict: bool = True
    ) -> None:
        self._model, self._device, self._is_strict = model, torch.device(device), strict
        self._comms = [] if model is None else models.communicators(model)
        self._progress, self._holdings, self._changed = Progress({}, {}), _Holdings(), set[str]()
        self.counters = SyncCounters()
        self._views: dict[tuple[int, int], ModelView | None] = {}
        """The model as it was read for the step that is under way, by run and step."""
        with runtime.agreeing(self._comms, "WeightReceiver") as ranks:
            self._check_model()
            self._own_side = set(ranks.share(world_rank()).values())

    @property
    def step(self) -> int | None:
        """The sender's step that the weights are at; None unless `is_complete`."""
        return self._progress.whole_step

    @property
    def is_complete(self) -> bool:
        """Whether all messages of one step have been applied, from all of the sender's ranks.

        It turns False when a message is refused because the weights were altered here.
        """
        return self.step is not None

    def apply(self, message: torch.Tensor | bytes | bytearray | memoryview) -> None:
        """Apply one message. Those of one sender go in order, and different senders' in any.

        Args:
            message: One of `WeightSender.update`'s, on any device, or its bytes.

        Raises:
            ValueError: If the message is damaged, repeated, out of order or for another model, or
                the weights were altered here. No weight has then changed. Also if tensors that
                overlap here get different values. In those last two cases the receiver holds no
                step, and a full one mends it.
        """
        self._apply(message, None)

    def _apply(self, message: object, view: ModelView | None) -> None:
        """`view` is the model, if it has been read and no caller can have changed it since."""
        started = time.perf_counter()
        with runtime.agreeing(self._comms, "apply") as ranks:
            parsed = parse(message)
            position = parsed.position
            progress = self._progress.after(position)
            ends_step = progress.whole_step is not None
            view = view or self._view_for(position, ends_step)
            holdings = self._holdings if progress.run == self._progress.run else _Holdings()
            finder = DestinationFinder(holdings.received, view, self._device, self._is_strict)
            destinations = finder.find(parsed.parts, bool(position.is_full))
            if ends_step:
                finder.check_has_all(parsed.parts)
            pending = PendingWrite(
                parsed, destinations, holdings.checksums, holdings.predates_checksums
            )
            entries = itertools.chain(holdings.received.values(), finder.new_received.values())
            has_copies = ends_step and view is not None and any(entry.copies for entry in entries)
            altered = next(iter(finder.altered + pending.altered), None)
            notes = ranks.share((parsed.head_checksum, altered, pending.replaced, has_copies))
        heads, altered_names, replaced, have_copies = zip(*notes.values(), strict=True)
        if len(set(heads)) > 1:
            raise MismatchError("the ranks of a sharded model must apply the same message together")
        for rank, name in zip(notes, altered_names, strict=True):
            if name is not None:
                self._refuse_altered(name, "the last step left", rank)
        if not position.is_full and (name := pending.find_altered(itertools.chain(*replaced))):
            self._refuse_altered(name, "the message replaces")

        if (position.run, position.step) != (self._progress.run, self.counters.step):
            self.counters = SyncCounters(position.step, seconds={"check": 0.0, "write": 0.0})
        checked = time.perf_counter()
        # If writing is interrupted or fails, the weights are at no step.
        self._progress, self._views = progress.abandoned(), {}
        pending.write()
        holdings.received.update(finder.new_received)
        changed = holdings.in_this_step
        changed.update(*itertools.compress(finder.names, parsed.changed_parts()))
        if not ends_step:
            self._views = {(position.run, position.step): view}
        else:
            # Codes and their scales may come in different messages, so decoding waits until now.
            if view and any(have_copies):
                with runtime.agreeing(self._comms, "apply") as ranks:
                    holdings.filler.fill(view, holdings.received, changed, position.step)
                    ranks.share(None)
            self._changed |= changed
            changed.clear()
        self._progress, self._holdings = progress, holdings
        count_message(self.counters, parsed.nbytes, parsed.spans, parsed.counts)
        self.counters.seconds["check"] += checked - started
        self.counters.seconds["write"] += time.perf_counter() - checked

    def pull(self, src: int | Iterable[int], *, group: dist.ProcessGroup | None = None) -> None:
        """Receive and apply a whole step, from ranks that call `push`.

        Args:
            src: The global ranks of all the senders: every rank that made the `WeightSender`.
            group: A group that holds both the senders and the receivers, the same that `push`
                gets; by default the world. It is not the `group` of `WeightSender`.

        Raises:
            ValueError: As `apply`, and then on the senders too. The next pull brings everything.
                Also if `src` is outside `group`, or names a rank that holds this receiver's model.
        """
        link = Link("pull", group, src, self._comms, self._own_side)
        with link.open():
            view = self._read_early()
            held, peers = (self._progress.run, self.step), link.peers
            offers = {peer: Offer(*note) for peer, note in link.greet(held).items()}
            if link.error is None and (senders := offers[peers[0]].senders) != len(peers):
                link.error = MismatchError(f"src must list all {senders} senders, but is {peers}")
            counts = {
                peer: offer.messages_of_changes if offer.base == held else offer.messages_in_full
                for peer, offer in offers.items()
            }
            for message in link.receive(counts):
                try:  # After an error the rest is still taken, since the senders are waiting.
                    if link.error is None:
                        self._apply(message, view)
                except Exception as refusal:
                    link.error = refusal
            link.confirm(offers)
        self.counters.seconds.update(link.seconds)

    def changed(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that changed since they were last yielded.

        An engine that reorders or quantizes what it loads needs all of `state_dict()` instead.

        Returns:
            Names, with tensors that must not be written to. A tied tensor comes under each name,
            and a quantized copy as a `QuantizedTensor`.

        Raises:
            RuntimeError: Unless `is_complete`.
        """
        return self._hand_out_changed(self._read_whole_step())

    def state_dict(self) -> dict[str, torch.Tensor]:
        """All that the sender has brought, changed or not, as for an engine that lost its weights.

        Returns:
            The tensors as `changed` yields them. They are not copied.

        Raises:
            RuntimeError: Unless `is_complete`.
        """
        view = self._read_whole_step()
        return dict(pair for name in self._holdings.received for pair in self._named(name, view))

    def _read_early(self) -> ModelView | None:
        """Read the model while the senders prepare. If that fails, `_apply` tells all ranks."""
        with contextlib.suppress(Exception):
            if view := self._read():
                _ = view.overlapping
                return view
        return None

    def _hand_out_changed(self, view: ModelView | None) -> Iterator[tuple[str, torch.Tensor]]:
        for name in [name for name in self._holdings.received if name in self._changed]:
            yield from self._named(name, view)
            self._changed.discard(name)

    def _named(self, name: str, view: ModelView | None) -> Iterator[tuple[str, torch.Tensor]]:
        """One tensor, under each of its names."""
        value: Any
        if view is None:
            entry = self._holdings.received[name]
            names, (value,) = entry.weight.names, entry.copies.values()
        else:
            names, value = view.tensors[name].names, view.tensors[name].value
        if isinstance(value, QuantizedTensorStorage):
            value = QuantizedTensor(value)
        return zip(names, itertools.repeat(value))

    def _read_whole_step(self) -> ModelView | None:
        if self._progress.is_altered:
            raise RuntimeError(f"the receiver's weights were altered; {_WAY_OUT}")
        if not self.is_complete:
            raise RuntimeError(
                "the receiver holds no whole step; apply the remaining messages first"
            )
        return self._read()

    def _read(self) -> ModelView | None:
        return None if self._model is None else ModelView(self._model)

    def _check_model(self) -> None:
        view = self._read()
        if view and isinstance(self._model, nn.Module):
            own = set(map(id, itertools.chain(self._model.parameters(), self._model.buffers())))
            for name, local in view.tensors.items():
                if id(local.value) not in own:
                    raise ValueError(
                        f"the module's state dict makes a new {name}, so writing to it would "
                        "change nothing; pass model=None, and load what changed() yields"
                    )

    def _refuse_altered(self, name: str, which: str, rank: int | None = None) -> NoReturn:
        self._progress = self._progress._replace(is_altered=True)
        cause = f"{name} does not hold the values that {which}, so it was altered here; {_WAY_OUT}"
        if self._comms and rank is not None:
            raise MismatchError(f"apply failed on rank {rank}: the model's {cause}")
        raise ValueError(cause)

    def _view_for(self, position: MessagePosition, ends_step: bool) -> ModelView | None:
        """Reads the model at a step's first message, and at its last to see that it is the same."""
        earlier = self._views.get((position.run, position.step))
        if earlier is None:
            return self._read()
        if ends_step and (now := self._read()) and now.addresses != earlier.addresses:
            raise ValueError(
                f"the model's tensors were replaced part-way through step {position.step}, and the "
                f"new ones lack its changes; {_WAY_OUT}"
            )
        return earlier
