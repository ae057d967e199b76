"""The inference side."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fp8comm.parallel.weights import message as messages
from fp8comm.parallel.weights import model as models
from fp8comm.parallel.weights.delivery import Delivery
from fp8comm.parallel.weights.link import Link
from fp8comm.parallel.weights.model import Local, Model
from fp8comm.parallel.weights.progress import Progress
from fp8comm.parallel.weights.ranks import Ranks
from fp8comm.parallel.weights.routing import Home, Router
from fp8comm.runtime import MismatchError
from fp8comm.storage import QuantizedTensor, QuantizedTensorStorage

Tensors = Mapping[str, Local] | None


class WeightReceiver:
    """Applies a `WeightSender`'s messages in place, so that the weights equal its own bit for bit.

    If the model has DTensors, all ranks of their meshes make the same calls with the same messages.

    Args:
        model: A module or a state dict with the sender's names, shapes and `dtype`, sharded in any
            way. None holds a copy of the weights, which `changed` hands out.
        device: Where that copy lies.
        strict: Whether it is an error if one side has a tensor that the other lacks.
    """

    def __init__(
        self, model: Model | None = None, *, device: torch.device | str = "cpu", strict: bool = True
    ) -> None:
        self._model, self._device, self._is_strict = model, torch.device(device), strict
        self._ranks = Ranks([] if model is None else models.groups(model))
        self._progress, self._homes = Progress({}), dict[str, Home]()
        self._undecoded, self._changed = set[str](), set[str]()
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
                the values that it replaces were altered. Nothing has then changed.
        """
        self._apply(message, self._read)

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
            read = functools.cache(self._read)
            for message in link.receive({peer: pieces for peer, (pieces, _) in coming.items()}):
                try:  # After an error the rest is still taken, since the senders are waiting.
                    if error is None:
                        self._apply(message, read)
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
        if not self.is_complete:
            raise RuntimeError(
                "the receiver holds no whole step; apply the remaining messages first"
            )
        return self._hand_out(self._read())

    def _hand_out(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        for name in [name for name in self._homes if name in self._changed]:
            weight, value = self._homes[name]
            names, value = (
                (tensors[name].names, tensors[name].value) if tensors else (weight.names, value)
            )
            tensor: Any = (
                QuantizedTensor(value) if isinstance(value, QuantizedTensorStorage) else value
            )
            yield from zip(names, itertools.repeat(tensor))
            self._changed.discard(name)

    def _read(self) -> Tensors:
        if self._model is None:
            return None
        return {name: each for each in models.read(self._model) for name in each.names}

    def _check_model(self) -> None:
        tensors = self._read()
        if tensors and isinstance(self._model, nn.Module):
            own = set(map(id, itertools.chain(self._model.parameters(), self._model.buffers())))
            if copy := next((name for name in tensors if id(tensors[name].value) not in own), None):
                raise ValueError(
                    f"the module's state dict makes a new {copy}, so writing to it would change "
                    "nothing; pass model=None, and load what changed() yields"
                )

    def _apply(self, given: object, read: Callable[[], Tensors]) -> None:
        checked: list[Any] = []

        def check() -> Any:
            message, tensors = messages.parse(given), read()
            progress = self._progress.after(message.position)
            homes = self._homes if progress.run == self._progress.run else {}
            router = Router(homes, tensors, self._device, self._is_strict)
            routes = router.routes(message.parts, bool(message.position.is_full))
            if progress.whole_step is not None:
                router.check_has_all()
            delivery = Delivery(message, routes)
            checked.extend((message, tensors, progress, router, delivery))
            return message.head_checksum, delivery.replaced

        offers = self._ranks.share("apply", check).values()
        message, tensors, progress, router, delivery = checked
        if len({which for which, _ in offers}) > 1:
            raise MismatchError("the ranks of a sharded model must apply the same message together")
        if not message.position.is_full:
            delivery.check_replaced(itertools.chain(*(replaced for _, replaced in offers)))
        delivery.write()
        self._undecoded.update(*itertools.compress(router.names, message.changed_parts()))
        self._progress, self._homes = progress, router.homes
        if self.is_complete:
            self._finish_step(tensors)

    def _finish_step(self, tensors: Tensors) -> None:
        """Codes and their scales may come in different messages, so decoding waits until now."""
        for name in self._undecoded & set(self._homes):
            copy = self._homes[name].copy
            if tensors and isinstance(copy, QuantizedTensorStorage):
                with torch.inference_mode():
                    values = copy.dequantize()
                    for box, shard in tensors[name].shards.items():
                        shard.copy_(box.of(values))  # type: ignore[union-attr]
        self._changed, self._undecoded = self._changed | self._undecoded, set()
