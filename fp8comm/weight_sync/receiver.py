"""The inference side."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fp8comm.runtime import MismatchError
from fp8comm.storage import QuantizedTensor, QuantizedTensorStorage
from fp8comm.weight_sync import message as messages
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync.delivery import Checksums, Delivery
from fp8comm.weight_sync.link import Link
from fp8comm.weight_sync.mirrors import Mirrors
from fp8comm.weight_sync.model import Model
from fp8comm.weight_sync.progress import Progress
from fp8comm.weight_sync.ranks import Ranks
from fp8comm.weight_sync.reading import Reading
from fp8comm.weight_sync.routing import Home, Router


@dataclasses.dataclass
class _Holdings:
    """What the receiver has from one `WeightSender`. Another's first step starts afresh."""

    homes: dict[str, Home] = dataclasses.field(default_factory=dict)
    checksums: Checksums = dataclasses.field(default_factory=dict)
    mirrors: Mirrors = dataclasses.field(default_factory=Mirrors)
    in_this_step: set[str] = dataclasses.field(default_factory=set)
    """The tensors that have changed since the last whole step."""


class _Checked(NamedTuple):
    """A message that this rank is ready to write."""

    message: messages.Message
    progress: Progress
    reading: Reading | None
    holdings: _Holdings
    router: Router
    delivery: Delivery

    def fills_mirrors(self) -> bool:
        if self.reading is None or self.progress.whole_step is None:
            return False
        homes = self.holdings.homes | self.router.new_homes
        return any(home.copies for home in homes.values())


class WeightReceiver:
    """Applies a `WeightSender`'s messages in place, so that the weights equal its own bit for bit.

    If the model has DTensors, all ranks of their meshes make the same calls with the same messages.

    Args:
        model: A module or a state dict with the sender's names, shapes and dtypes, sharded in any
            way. What arrives in float32 may have 16 bits here. None holds a copy of the weights,
            which `changed` hands out.
        device: Where that copy lies.
        strict: Whether it is an error if one side has a tensor that the other lacks. It always
            is one if they have no name in common.
    """

    def __init__(
        self, model: Model | None = None, *, device: torch.device | str = "cpu", strict: bool = True
    ) -> None:
        self._model, self._device, self._is_strict = model, torch.device(device), strict
        self._ranks = Ranks([] if model is None else models.groups(model))
        self._progress, self._holdings, self._changed = Progress({}, {}), _Holdings(), set[str]()
        self._readings: dict[tuple[int, int], Reading | None] = {}
        """The model as it was read for the step that is under way, by run and step."""
        self._ranks.share("WeightReceiver", self._check_model)

    @property
    def step(self) -> int | None:
        """The sender's step that the weights are at; None unless `is_complete`."""
        return self._progress.whole_step

    @property
    def is_complete(self) -> bool:
        """Whether all messages of one step have been applied, from all of the sender's ranks."""
        return self.step is not None

    def apply(self, message: torch.Tensor | bytes | bytearray | memoryview) -> None:
        """Apply one message. Those of one sender go in order, and different senders' in any.

        Args:
            message: One of `WeightSender.update`'s, on any device, or its bytes.

        Raises:
            ValueError: If the message is damaged, repeated, out of order or for another model, or
                the weights were altered here. Nothing has then changed. Also if tensors that
                overlap here get different values; the receiver then holds no step.
        """
        checked: list[_Checked] = []

        def offer() -> Any:
            checked.append(own := self._check(message))
            return own.message.head_checksum, own.delivery.replaced, own.fills_mirrors()

        offers = self._ranks.share("apply", offer).values()
        heads, replaced, fills_mirrors = zip(*offers, strict=True)
        if len(set(heads)) > 1:
            raise MismatchError("the ranks of a sharded model must apply the same message together")
        if not checked[0].message.position.is_full:
            checked[0].delivery.check_replaced(itertools.chain(*replaced))
        self._apply(checked[0], any(fills_mirrors))

    def pull(self, src: int | Iterable[int], *, group: dist.ProcessGroup | None = None) -> None:
        """Receive and apply a whole step, from ranks that call `push`.

        Args:
            src: The global ranks of all the senders.
            group: A group that holds both sides; by default the world.

        Raises:
            ValueError: As `apply`, and then on the senders too. The next pull brings everything.
        """
        link = Link(group, src, "src")
        with link.health:  # After Ctrl-C, a later call would take the rest of this step.
            link.tell(link.peers, [self._progress.run, self.step])
            coming, error = link.hear(link.peers, "push")
            if error is None and (senders := coming[link.peers[0]][1]) != len(link.peers):
                error = MismatchError(f"src must list all {senders} senders, but is {link.peers}")
            for message in link.receive({peer: pieces for peer, (pieces, _) in coming.items()}):
                try:  # After an error the rest is still taken, since the senders are waiting.
                    if error is None:
                        self.apply(message)
                except Exception as refusal:
                    error = refusal
            link.tell(list(coming), None, error)
        if error is not None:
            raise error

    def changed(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that changed since they were last yielded, as `load_weights` takes them.

        Returns:
            Names, with tensors that must not be written to. A tied tensor comes under each name,
            and a quantized copy as a `QuantizedTensor`.

        Raises:
            RuntimeError: Part-way through a step.
        """
        return self._hand_out_changed(self._read_whole_step())

    def state_dict(self) -> dict[str, torch.Tensor]:
        """All that the sender has brought, changed or not, as for an engine that lost its weights.

        Returns:
            The tensors as `changed` yields them. They are not copied.

        Raises:
            RuntimeError: Part-way through a step.
        """
        reading = self._read_whole_step()
        return dict(pair for name in self._holdings.homes for pair in self._named(name, reading))

    def _hand_out_changed(self, reading: Reading | None) -> Iterator[tuple[str, torch.Tensor]]:
        for name in [name for name in self._holdings.homes if name in self._changed]:
            yield from self._named(name, reading)
            self._changed.discard(name)

    def _named(self, name: str, reading: Reading | None) -> Iterator[tuple[str, torch.Tensor]]:
        """One tensor, under each of its names."""
        value: Any
        if reading is None:
            home = self._holdings.homes[name]
            names, (value,) = home.weight.names, home.copies.values()
        else:
            names, value = reading.tensors[name].names, reading.tensors[name].value
        if isinstance(value, QuantizedTensorStorage):
            value = QuantizedTensor(value)
        return zip(names, itertools.repeat(value))

    def _read_whole_step(self) -> Reading | None:
        if not self.is_complete:
            raise RuntimeError(
                "the receiver holds no whole step; apply the remaining messages first"
            )
        return self._read()

    def _read(self) -> Reading | None:
        return None if self._model is None else Reading(self._model)

    def _check_model(self) -> None:
        reading = self._read()
        if reading and isinstance(self._model, nn.Module):
            own = set(map(id, itertools.chain(self._model.parameters(), self._model.buffers())))
            for name, local in reading.tensors.items():
                if id(local.value) not in own:
                    raise ValueError(
                        f"the module's state dict makes a new {name}, so writing to it would "
                        "change nothing; pass model=None, and load what changed() yields"
                    )

    def _check(self, given: object) -> _Checked:
        message = messages.parse(given)
        progress = self._progress.after(message.position)
        reading = self._reading_for(message.position, progress.whole_step is not None)
        holdings = self._holdings if progress.run == self._progress.run else _Holdings()
        router = Router(holdings.homes, reading, self._device, self._is_strict)
        routes = router.routes(message.parts, bool(message.position.is_full))
        if progress.whole_step is not None:
            router.check_has_all(message.parts)
        delivery = Delivery(message, routes, holdings.checksums)
        return _Checked(message, progress, reading, holdings, router, delivery)

    def _reading_for(self, position: messages.Position, ends_step: bool) -> Reading | None:
        """Reads the model at a step's first message, and at its last to see that it is the same."""
        earlier = self._readings.get((position.run, position.step))
        if earlier is None:
            return self._read()
        if ends_step and (now := self._read()) and now.addresses() != earlier.addresses():
            raise ValueError(
                f"the model's tensors were replaced part-way through step {position.step}, and the "
                "new ones lack its changes; update(full=True) starts afresh"
            )
        return earlier

    def _apply(self, checked: _Checked, fills_mirrors: bool) -> None:
        message, progress, reading, holdings, router, delivery = checked
        # If writing is interrupted or fails, the weights are at no step.
        self._progress, self._readings = progress.abandoned(), {}
        delivery.write()
        holdings.homes.update(router.new_homes)
        holdings.in_this_step.update(*itertools.compress(router.names, message.changed_parts()))
        if (step := progress.whole_step) is None:
            self._readings = {(message.position.run, message.position.step): reading}
        else:
            # Codes and their scales may come in different messages, so decoding waits until now.
            if reading and fills_mirrors:
                arguments = reading, holdings.homes, holdings.in_this_step, step
                self._ranks.share("apply", lambda: holdings.mirrors.fill(*arguments))
            self._changed |= holdings.in_this_step
            holdings.in_this_step.clear()
        self._progress, self._holdings = progress, holdings
