"""The trainer's side."""

import itertools
import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _streams, storage
from fp8comm.formats import FormatLike
from fp8comm.kernels import changes
from fp8comm.parallel.selection import Overrides
from fp8comm.parallel.weights import choosing, pieces
from fp8comm.parallel.weights import model as models
from fp8comm.parallel.weights.boxes import Box
from fp8comm.parallel.weights.description import Part
from fp8comm.parallel.weights.link import Link
from fp8comm.parallel.weights.message import MAX_MESSAGE_BYTES, Position
from fp8comm.parallel.weights.model import Held, Local, Model
from fp8comm.parallel.weights.planes import Weight, planes_of
from fp8comm.parallel.weights.ranks import Ranks

_MIN_MESSAGE_BYTES = 4096
_CPU = torch.device("cpu")

Shard = tuple[int, Box]
"""Which of the model's tensors, and where in it."""
Planes = Callable[[Shard], list[torch.Tensor]]


class WeightSender:
    """Turns a model's weights into messages, which after the first step hold only what changed.

    All ranks that hold the model make one, and each sends only its own shards. It keeps a copy of
    those as they were last sent, and never changes the model.

    Args:
        model: A module or a state dict, of plain tensors or DTensors. It is read at each step.
        dtype: What float tensors are cast to, or a function from a name to that. None keeps theirs.
        fmt: The format that matrices are quantized to. Vectors stay exact, and what is quantized
            already travels as it is.
        weight_overrides: Formats by name, as for `register`.
        reference_device: "cpu" keeps the copy in host memory; by default it lies with the weights.
        max_bytes: The largest message, from 4 KiB to 1 GiB.
        group: All ranks that hold the model; by default those of its meshes, or of its DDP wrapper.

    Attributes:
        step: How many updates and pushes have been started.

    Raises:
        MismatchError: On all ranks, if one has a bad argument or their tensors differ.
        SeamError: If a shard ends inside a block of its format.
    """

    def __init__(
        self,
        model: Model,
        dtype: choosing.DTypes = torch.bfloat16,
        fmt: FormatLike = "exact",
        *,
        weight_overrides: Overrides | None = None,
        reference_device: torch.device | str | None = None,
        max_bytes: int = 64 << 20,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._model, self._ranks = (
            model,
            Ranks(models.groups(model, with_replicas=True) if group is None else [group]),
        )
        self._guard = _streams.StreamGuard()
        self.step, self._finished = 0, -1

        def offer() -> Any:
            if (
                type(max_bytes) is not int
                or not _MIN_MESSAGE_BYTES <= max_bytes <= MAX_MESSAGE_BYTES
            ):
                raise ValueError(f"max_bytes is from 4 KiB to 1 GiB, but got {max_bytes!r}")
            if reference_device is not None and torch.device(reference_device) != _CPU:
                raise ValueError(f"reference_device is None or 'cpu', but got {reference_device!r}")
            self._describe(dtype, fmt, weight_overrides)
            # What does not fit a message must fail on all ranks, and not on its owner alone.
            list(pieces.cut(itertools.chain(*self._parts.values()), max_bytes))
            return secrets.randbits(63), list(map(self._digests, self._parts))

        offers = self._ranks.share("WeightSender", offer)
        owners = choosing.owners({rank: shards for rank, (_, shards) in offers.items()})
        run, index = offers[min(offers)][0], list(offers).index(self._ranks.own)
        own = [each for each in self._parts if owners[self._digests(each)[2]] == self._ranks.own]
        self._origins = {part[:3]: each for each in own for part in self._parts[each]}
        home = self._device if reference_device is None else _CPU
        wholes = (part for each in own for part in self._parts[each])
        self._pieces = [
            pieces.Piece(parts, home, home != self._device)
            for parts in pieces.cut(wholes, max_bytes)
        ]
        self._sources = [[self._origins[part[:3]] for part in each.parts] for each in self._pieces]
        # Only its few touched pages take memory, and faulting those in at each step would show.
        size = max(piece.spans.scratch_bytes for piece in self._pieces)
        self._host_scratch = torch.empty(size, dtype=torch.uint8, device=_CPU)
        self._position = Position(run, 0, index, len(offers), 0, len(self._pieces), False)

    @property
    def nbytes(self) -> int:
        """The size of this rank's copy."""
        return sum(piece.reference.nbytes for piece in self._pieces)

    def update(self, *, full: bool = False) -> Iterator[torch.Tensor]:
        """Start a step. All ranks call it. Do not change the weights before its last message.

        Args:
            full: Send everything, as a receiver that joins late needs. So does the first step, and
                one that follows a step whose messages were not all taken.

        Returns:
            This rank's messages, as uint8 tensors on the weights' device. Each is made when it is
            asked for, and is yours.

        Raises:
            ValueError: If the model's names, shapes, dtypes or sharding have changed.
        """
        planes, is_full = self._begin(full)
        return self._messages(planes, self.step, is_full)

    def push(
        self,
        dst: int | Iterable[int],
        *,
        group: dist.ProcessGroup | None = None,
        full: bool = False,
    ) -> None:
        """Send a step to ranks that call `pull`, and wait until they have applied it.

        A receiver that does not hold the last step gets everything, and the others the changes.

        Args:
            dst: The receivers' global ranks.
            group: A group that holds both sides; by default the world.
            full: Send everything to all.

        Raises:
            MismatchError: If a receiver refused a message. Its next push is full.
        """
        link = Link(group, dst, "dst")
        with link.health:  # After Ctrl-C, the receivers would take a later call's bytes.
            error = self._serve(link, full)
        if error is not None:
            raise error

    def _serve(self, link: Link, full: bool) -> Exception | None:
        """Returns an error that both sides know of, and that leaves the group usable."""
        held, _ = link.hear(link.peers, "pull")
        last = [self._position.run, self.step]
        try:
            planes, full = self._begin(full)
        except Exception as error:
            link.tell(link.peers, None, error)
            return error
        link.tell(link.peers, [self._position.pieces, self._position.senders])
        following = [peer for peer in link.peers if held[peer] == last and not full]
        behind = [peer for peer in link.peers if peer not in following]
        for peers, is_full in ((following, False), (behind, True)):
            if peers:
                link.send(peers, self._messages(planes, self.step, is_full))
        return link.hear(link.peers, "pull")[1]

    def _describe(
        self, dtype: choosing.DTypes, fmt: FormatLike, overrides: Overrides | None
    ) -> None:
        tensors = models.read(self._model)
        self._layout, self._device = _layout(tensors), _device(tensors)
        self._weights = choosing.weights(tensors, dtype, fmt, overrides)
        self._parts = {
            (index, shard): [
                Part(weight, plane, box, 0, 0)
                for plane, box in enumerate(weight.boxes(shard))
                if box is not None
            ]
            for index, (local, weight) in enumerate(zip(tensors, self._weights, strict=True))
            for shard in local.shards
        }

    def _digests(self, shard: Shard) -> tuple[str, str, str, int]:
        weight, box = self._weights[shard[0]], shard[1]
        name, described, own = map(choosing.digest, (weight.names[0], weight, (weight, box)))
        return name, described, own, math.prod(box.size)

    def _begin(self, full: bool) -> tuple[Planes, bool]:
        """Count a step. Returns what gives a shard's planes, and whether the step is full."""
        tensors: list[Local] = []

        def offer() -> tuple[bool, list[tuple[str, float]]]:
            tensors.extend(models.read(self._model))
            if (layout := _layout(tensors)) != self._layout:
                pairs = itertools.zip_longest(self._layout, layout)
                before, after = next(pair for pair in pairs if pair[0] != pair[1])
                raise ValueError(
                    f"the model had {before} and now has {after}; make a new WeightSender"
                )
            self._device = _device(tensors)
            return bool(full) or self._finished != self.step, self._shard_amaxes(tensors)

        are_full, of_shards = zip(*self._ranks.share("update", offer).values(), strict=True)
        amaxes: dict[str, float] = {}
        for name, amax in itertools.chain(*of_shards):
            amaxes[name] = max(amax, amaxes.get(name, 0.0))
        self.step += 1

        def planes(shard: Shard) -> list[torch.Tensor]:
            weight, held = self._weights[shard[0]], tensors[shard[0]].shards[shard[1]]
            return _planes(weight, held, amaxes.get(weight.names[0]), self._device)

        return planes, any(are_full)

    def _shard_amaxes(self, tensors: list[Local]) -> list[tuple[str, float]]:
        """Of the shards whose scales depend on their whole tensor."""
        names, amaxes = [], []
        for weight, local in zip(self._weights, tensors, strict=True):
            for box, held in local.shards.items() if weight.format.needs_amax else ():
                if box.size != weight.shape and isinstance(held, torch.Tensor):
                    names.append(weight.names[0])
                    amaxes.append(storage.tensor_amax(held.detach().to(self._device, weight.dtype)))
        return list(zip(names, torch.cat(amaxes).tolist(), strict=True)) if names else []

    def _messages(
        self, planes_of_shard: Planes, step: int, is_full: bool
    ) -> Iterator[torch.Tensor]:
        self._finished = -1
        copies = [each.reference for each in self._pieces if each.reference.device == self._device]
        self._guard.acquire(self._device, copies)
        scratch = self._host_scratch
        if self._device != _CPU:
            scratch = torch.empty_like(scratch, device=self._device)
        planes: dict[Shard, list[torch.Tensor]] = {}
        for index, (piece, shards) in enumerate(zip(self._pieces, self._sources, strict=True)):
            if step != self.step:
                raise RuntimeError(
                    f"these messages are of step {step}, but a later one has started"
                )
            planes = {
                shard: planes.get(shard) or planes_of_shard(shard)
                for shard in dict.fromkeys(shards)
            }
            sources = [
                changes.Source(planes[shard][part.plane], part.dtype, part.start)
                for part, shard in zip(piece.parts, shards, strict=True)
            ]
            position = self._position._replace(step=step, piece=index, is_full=is_full)
            with torch.inference_mode(piece.reference.is_inference()), torch.no_grad():
                message = piece.message(position, sources, scratch)
            if piece is self._pieces[-1]:
                self._finished = step
            yield message


def _layout(tensors: list[Local]) -> list[Any]:
    return [
        (each.names, each.shape, each.dtype, *each.shards, getattr(each.value, "format", "plain"))
        for each in tensors
    ]


def _device(tensors: list[Local]) -> torch.device:
    devices = (held.device for each in tensors for held in each.shards.values())
    return next((each for each in devices if each != _CPU), _CPU)


def _planes(
    weight: Weight, held: Held, amax: float | None, device: torch.device
) -> list[torch.Tensor]:
    if held.device != device:
        held = held.to(device)
    if not isinstance(held, torch.Tensor):
        return planes_of(held)
    if weight.format.is_exact and changes.casts(held.dtype, weight.dtype):
        return [storage.dense(held.resolve_conj())]
    x = storage.dense(held.detach().to(weight.dtype))
    if weight.format.is_exact:
        return [x]
    fmt = weight.format
    return planes_of(
        storage.quantize(x, fmt) if amax is None else storage.quantize_shard(x, fmt, amax)
    )
