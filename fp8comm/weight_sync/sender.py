"""The trainer's side."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _streams, _torch_private, storage
from fp8comm.formats import FormatLike
from fp8comm.kernels import changes
from fp8comm.parallel.selection import Overrides
from fp8comm.weight_sync import choosing, pieces, replicas, roles
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync.boxes import Box
from fp8comm.weight_sync.description import Part
from fp8comm.weight_sync.link import Link
from fp8comm.weight_sync.message import MAX_MESSAGE_BYTES, Position
from fp8comm.weight_sync.model import Held, Local, Model
from fp8comm.weight_sync.planes import Weight, planes_of
from fp8comm.weight_sync.ranks import Ranks

_MIN_MESSAGE_BYTES = 4096
_CPU = torch.device("cpu")

Shard = tuple[int, Box]
"""Which of the model's tensors, and where in it."""
Planes = dict[Shard, list[torch.Tensor]]
PlanesOf = Callable[[Iterable[Shard], Planes], Planes]
"""Gives some shards' planes, and reuses those that the last message had."""


class WeightSender:
    """Turns a model's weights into messages, which after the first step hold only what changed.

    All ranks that hold the model make one, and each sends only its own shards. It keeps a copy of
    those as they were last sent, and never changes the model.

    Args:
        model: A module or a state dict, of plain tensors or DTensors. It is read at each step.
        dtype: What float tensors are cast to, or a function from a name to that. None keeps theirs.
            "auto" casts a float32 model to bfloat16, but for its buffers, scales and routers'
            biases, and leaves a model in 16 bits or fewer as it is.
        fmt: The format that matrices are quantized to. Vectors, embeddings, routers, buffers and
            scales stay exact, and what is quantized already travels as it is.
        weight_overrides: Formats by name, as for `register`.
        reference_device: "cpu" keeps the copy in host memory; by default it lies with the weights.
        max_bytes: The largest message, from 4 KiB to 1 GiB.
        group: All ranks that hold the model; by default those of its meshes, or of its DDP wrapper.

    Attributes:
        step: How many updates and pushes have been started.

    Raises:
        MismatchError: On all ranks, if one has a bad argument or no memory for its copy, or their
            tensors differ.
        SeamError: If a shard ends inside a block of its format.
    """

    def __init__(
        self,
        model: Model,
        dtype: choosing.DTypes = "auto",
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

        tensors: list[Local] = []

        def survey() -> tuple[int, int]:
            if (
                type(max_bytes) is not int
                or not _MIN_MESSAGE_BYTES <= max_bytes <= MAX_MESSAGE_BYTES
            ):
                raise ValueError(f"max_bytes is from 4 KiB to 1 GiB, but got {max_bytes!r}")
            if reference_device is not None and torch.device(reference_device) != _CPU:
                raise ValueError(f"reference_device is None or 'cpu', but got {reference_device!r}")
            tensors.extend(models.read(model))
            self._layout, self._device = _layout(tensors), _device(tensors)
            self._roles = roles.find(model, tensors)
            return choosing.census(tensors, self._roles)

        is_master = choosing.is_master_copy(list(self._share_setup(survey).values()))

        def describe() -> Any:
            self._weights = choosing.weights(
                tensors, self._roles, is_master, dtype, fmt, weight_overrides
            )
            self._list_shards(tensors, has_stages=group is not None)
            return secrets.randbits(63), list(self._claims.values())

        offers = self._share_setup(describe)
        shared = replicas.Replicas({rank: claims for rank, (_, claims) in offers.items()})
        home = self._device if reference_device is None else _CPU
        self._share_setup(lambda: self._take_shards(shared, home, max_bytes))
        run, index = offers[min(offers)][0], list(offers).index(self._ranks.own)
        self._position = Position(run, 0, index, len(offers), 0, len(self._pieces), False)

    @property
    def nbytes(self) -> int:
        """The size of this rank's copy."""
        return sum(piece.reference.nbytes for piece in self._pieces)

    def update(self, *, full: bool = False) -> Iterator[torch.Tensor]:
        """Start a step. All ranks call it.

        Args:
            full: Send everything, as a receiver that joins late needs. So does the first step, and
                one that follows a step whose messages were not all taken.

        Returns:
            This rank's messages, as uint8 tensors on the weights' device. Each is made when it is
            asked for, and is yours.

        Raises:
            ValueError: If the model's names, shapes, dtypes or sharding have changed.
            MismatchError: If two ranks hold different values under one name.
            RuntimeError: In place of a message, if its weights have changed since this call.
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

    def _share_setup(self, make_offer: Callable[[], Any]) -> dict[int, Any]:
        return self._ranks.share("WeightSender", make_offer)

    def _list_shards(self, tensors: list[Local], has_stages: bool) -> None:
        families = models.families(self._model, tensors, self._ranks.own, has_stages)
        self._parts: dict[Shard, list[Part]] = {}
        self._claims: dict[Shard, replicas.Claim] = {}
        for index, (local, weight) in enumerate(zip(tensors, self._weights, strict=True)):
            for shard in local.shards:
                self._claims[index, shard] = replicas.claim(weight, shard, families[index])
                self._parts[index, shard] = [
                    Part(weight, plane, box, 0, 0)
                    for plane, box in enumerate(weight.boxes(shard))
                    if box is not None
                ]

    def _take_shards(self, shared: replicas.Replicas, home: torch.device, max_bytes: int) -> None:
        """Allocate the reference copy of the shards that this rank sends, on `home`."""
        rank, claims = self._ranks.own, self._claims
        for index, _ in claims:
            shared.check_covers(self._weights[index])
        own = [shard for shard in claims if shared.owners[claims[shard].shard] == rank]
        self._witnessed = [
            shard for shard in claims if rank in shared.witnesses.get(claims[shard].shard, ())
        ]
        origins = {part[:3]: shard for shard in own for part in self._parts[shard]}
        wholes = (part for shard in own for part in self._parts[shard])
        self._pieces = [
            pieces.Piece(parts, home, home != self._device)
            for parts in pieces.cut(wholes, max_bytes)
        ]
        self._sources = [[origins[part[:3]] for part in piece.parts] for piece in self._pieces]
        # Only its few touched pages take memory, and faulting those in at each step would show.
        size = max(piece.spans.scratch_bytes for piece in self._pieces)
        self._host_scratch = torch.empty(size, dtype=torch.uint8, device=_CPU)

    def _begin(self, full: bool) -> tuple[PlanesOf, bool]:
        """Count a step. Returns what gives the shards' planes, and whether the step is full."""
        tensors: list[Local] = []

        def offer() -> Any:
            tensors.extend(models.read(self._model))
            if (layout := _layout(tensors)) != self._layout:
                pairs = itertools.zip_longest(self._layout, layout)
                before, after = next(pair for pair in pairs if pair[0] != pair[1])
                raise ValueError(
                    f"the model had {before} and now has {after}; make a new WeightSender"
                )
            self._device = _device(tensors)
            is_full = bool(full) or self._finished != self.step
            return is_full, self._shard_amaxes(tensors), self._fingerprints(tensors)

        offers = self._ranks.share("update", offer)
        are_full, of_shards, fingerprints = zip(*offers.values(), strict=True)
        replicas.check_equal(dict(zip(offers, fingerprints, strict=True)))
        amaxes: dict[str, float] = {}
        for name, amax in itertools.chain(*of_shards):
            amaxes[name] = max(amax, amaxes.get(name, 0.0))
        self.step += 1

        versions = list(map(_version, tensors))

        def planes_of_shards(shards: Iterable[Shard], last: Planes) -> Planes:
            planes: Planes = {}
            for index, box in shards:
                weight, local = self._weights[index], tensors[index]
                if _version(local) != versions[index]:
                    raise RuntimeError(
                        f"{weight.names[0]} has changed since step {self.step} began; take all of "
                        "a step's messages before training goes on"
                    )
                planes[index, box] = last.get((index, box)) or _planes(
                    weight, local.shards[box], amaxes.get(weight.names[0]), self._device
                )
            return planes

        return planes_of_shards, any(are_full)

    def _fingerprints(self, tensors: list[Local]) -> list[replicas.Fingerprint]:
        """Of the shards that only their names suggest to be replicas of other ranks'."""
        return replicas.fingerprints(
            {
                (self._claims[index, box].shard, tensors[index].names[0]): tensors[index].shards[
                    box
                ]
                for index, box in self._witnessed
            }
        )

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
        self, planes_of_shards: PlanesOf, step: int, is_full: bool
    ) -> Iterator[torch.Tensor]:
        self._finished = -1
        copies = [each.reference for each in self._pieces if each.reference.device == self._device]
        self._guard.acquire(self._device, copies)
        scratch = self._host_scratch
        if self._device != _CPU:
            scratch = torch.empty_like(scratch, device=self._device)
        planes: Planes = {}
        for index, (piece, shards) in enumerate(zip(self._pieces, self._sources, strict=True)):
            if step != self.step:
                raise RuntimeError(
                    f"these messages are of step {step}, but a later one has started"
                )
            planes = planes_of_shards(dict.fromkeys(shards), planes)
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


def _version(local: Local) -> int | None:
    """It grows with each write in place. Inference tensors and storages have none."""
    has_version = isinstance(local.value, torch.Tensor) and not local.value.is_inference()
    return _torch_private.version(local.value) if has_version else None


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
