"""The trainer's side: turns a model's weights into messages."""

import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _streams, _torch_private, runtime, storage
from fp8comm.formats import FormatLike
from fp8comm.kernels import changes
from fp8comm.parallel.selection import Overrides
from fp8comm.runtime import MismatchError
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync import precision, replicas
from fp8comm.weight_sync.layout import Box, Weight, WeightPart, planes_of
from fp8comm.weight_sync.link import Link, check_has_no_receiver, world_rank
from fp8comm.weight_sync.message import (
    MAX_MESSAGE_BYTES,
    MessageEncoder,
    MessagePosition,
    cut_into_messages,
)
from fp8comm.weight_sync.model import Model, ModelTensor, ShardData

_MIN_BYTES = 4096
_CPU = torch.device("cpu")

Shard = tuple[int, Box]
"""Which of the model's tensors, and where in it."""
Planes = dict[Shard, list[torch.Tensor]]


class _Step(NamedTuple):
    """The model as it was when a step began."""

    number: int
    is_full: bool
    tensors: list[ModelTensor]
    versions: list[int | None]
    amaxes: dict[str, float]
    """Over all ranks, for the sharded tensors whose scales depend on the whole tensor."""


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
        group: The senders alone: all ranks that hold the model, and no receiver. It is needed only
            for pipeline stages, or replicas without a mesh or a DDP wrapper. The group that
            reaches the receivers goes to `push`.

    Attributes:
        step: How many updates and pushes have been started.

    Raises:
        MismatchError: On all ranks, if one has a bad argument or no memory for its copy, or their
            tensors differ. Also if `group` runs from a sender to a rank that calls `pull`.
        SeamError: If a shard ends inside a block of its format.
    """

    def __init__(
        self,
        model: Model,
        dtype: precision.DTypes = "auto",
        fmt: FormatLike = "exact",
        *,
        weight_overrides: Overrides | None = None,
        reference_device: torch.device | str | None = None,
        max_bytes: int = 64 << 20,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._model, self._guard = model, _streams.StreamGuard()
        self.step, self._finished = 0, -1
        if group is None:
            self._comms = models.communicators(model, with_ddp=True)
        else:
            self._comms = [runtime.communicator(group)]
            check_has_no_receiver(self._comms[0])
        rank = self._comms[0].global_ranks[self._comms[0].rank] if self._comms else 0

        with runtime.agreeing(self._comms, "WeightSender") as ranks:
            if type(max_bytes) is not int or not _MIN_BYTES <= max_bytes <= MAX_MESSAGE_BYTES:
                raise ValueError(f"max_bytes is from 4 KiB to 1 GiB, but got {max_bytes!r}")
            if reference_device is not None and torch.device(reference_device) != _CPU:
                raise ValueError(f"reference_device is None or 'cpu', but got {reference_device!r}")
            tensors = models.read(model)
            self._layout, self._device = _layout(tensors), _device(tensors)
            sensitive = precision.find_sensitive(model, tensors)
            counts = precision.count_floats(tensors, sensitive)
            notes = ranks.share((counts, secrets.randbits(63), world_rank()))
        float_counts, random_numbers, world_ranks = zip(*notes.values(), strict=True)
        self._own_side, is_master = set(world_ranks), precision.is_master_copy(float_counts)

        with runtime.agreeing(self._comms, "WeightSender") as ranks:
            self._weights = precision.choose(
                tensors, sensitive, is_master, dtype, fmt, weight_overrides
            )
            families = models.families(model, tensors, rank, has_stages=group is not None)
            claims = {
                (index, box): replicas.claim(self._weights[index], box, families[index])
                for index, local in enumerate(tensors)
                for box in local.shards
            }
            parts = {(index, box): self._weights[index].parts(box) for index, box in claims}
            all_claims = ranks.share(list(claims.values()))
        shared = replicas.Replicas(all_claims)

        with runtime.agreeing(self._comms, "WeightSender") as ranks:
            self._compared, own = dict[Shard, str](), {}
            for shard, claim in claims.items():
                shared.check_covers(self._weights[shard[0]])
                if rank in shared.witnesses.get(claim.shard, ()):
                    self._compared[shard] = claim.shard
                if rank == shared.owners[claim.shard]:
                    own[shard] = parts[shard]
            self._make_encoders(own, self._device if reference_device is None else _CPU, max_bytes)
            ranks.share(None)
        place = list(notes).index(rank), len(notes), 0, len(self._encoders)
        self._position = MessagePosition(random_numbers[0], 0, *place, False)

    @property
    def nbytes(self) -> int:
        """The size of this rank's copy."""
        return sum(encoder.reference.nbytes for encoder in self._encoders)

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
        return self._messages(self._begin(full))

    def push(
        self,
        dst: int | Iterable[int],
        *,
        group: dist.ProcessGroup | None = None,
        full: bool = False,
    ) -> None:
        """Send a step to ranks that call `pull`, and wait until they have applied it.

        All senders call it, with the same `dst`. A receiver that does not hold the last step gets
        everything, and the others the changes.

        Args:
            dst: The receivers' global ranks.
            group: A group that holds both the senders and the receivers, the same that `pull`
                gets; by default the world. It is not the `group` of `WeightSender`.
            full: Send everything to all.

        Raises:
            MismatchError: If a receiver refused a message. Its next push is full.
            ValueError: If `dst` is outside `group`, or names a sender.
        """
        with Link("push", group, dst, self._comms, self._own_side).open() as link:
            last_step = self._position.run, self.step
            try:
                step = self._begin(full, link.peers)
            except Exception as failure:
                link.error = failure
                link.greet(None)
                return
            held = link.greet((self._position.pieces, self._position.senders))
            following = [peer for peer in held if held[peer] == last_step and not step.is_full]
            behind = [peer for peer in held if peer not in following]
            for peers, is_full in ((following, False), (behind, True)):
                if peers:
                    link.send(peers, self._messages(step._replace(is_full=is_full)))
            link.await_confirmations(held)

    def _make_encoders(
        self, parts: dict[Shard, list[WeightPart]], reference_device: torch.device, max_bytes: int
    ) -> None:
        """Divide the shards that this rank sends among messages, and allocate their copy."""
        self._encoders = [
            MessageEncoder(message_parts, reference_device, reference_device != self._device)
            for message_parts in cut_into_messages(itertools.chain(*parts.values()), max_bytes)
        ]
        shard_of = {part[:3]: shard for shard in parts for part in parts[shard]}
        self._sources = [
            [shard_of[part[:3]] for part in encoder.parts] for encoder in self._encoders
        ]
        # Kept between steps: only the few pages in use take memory, and fresh pages are slow.
        size = max(encoder.spans.scratch_bytes for encoder in self._encoders)
        self._host_scratch = torch.empty(size, dtype=torch.uint8, device=_CPU)

    def _begin(self, full: bool, receivers: list[int] | None = None) -> _Step:
        """Read the model, agree with the other senders, and count a step."""
        with runtime.agreeing(self._comms, "update") as ranks:
            tensors = models.read(self._model)
            if (layout := _layout(tensors)) != self._layout:
                pairs = itertools.zip_longest(self._layout, layout)
                before, after = next(pair for pair in pairs if pair[0] != pair[1])
                raise ValueError(
                    f"the model had {before} and now has {after}; make a new WeightSender"
                )
            self._device = _device(tensors)
            compared = {
                (digest, tensors[index].names[0]): tensors[index].shards[box]
                for (index, box), digest in self._compared.items()
            }
            is_full = bool(full) or self._finished != self.step
            notes = ranks.share(
                (is_full, receivers, self._shard_amaxes(tensors), replicas.fingerprints(compared))
            )
        are_full, dsts, shard_amaxes, fingerprints = zip(*notes.values(), strict=True)
        if others := [dst for dst in dsts if dst != dsts[0]]:
            raise MismatchError(
                "each receiver needs every sender's shards, so all senders must push to the same "
                f"dst, but they have {dsts[0]} and {others[0]}"
            )
        replicas.check_equal(dict(zip(notes, fingerprints, strict=True)))
        amaxes: dict[str, float] = {}
        for name, amax in itertools.chain(*shard_amaxes):
            amaxes[name] = max(amax, amaxes.get(name, 0.0))
        self.step += 1
        return _Step(self.step, any(are_full), tensors, list(map(_version, tensors)), amaxes)

    def _shard_amaxes(self, tensors: list[ModelTensor]) -> list[tuple[str, float]]:
        """The amax of each shard whose scales depend on its whole tensor."""
        names, amaxes = [], []
        for weight, local in zip(self._weights, tensors, strict=True):
            for box, held in local.shards.items() if weight.format.needs_amax else ():
                if box.size != weight.shape and isinstance(held, torch.Tensor):
                    names.append(weight.names[0])
                    amaxes.append(storage.tensor_amax(held.detach().to(self._device, weight.dtype)))
        return list(zip(names, torch.cat(amaxes).tolist(), strict=True)) if names else []

    def _messages(self, step: _Step) -> Iterator[torch.Tensor]:
        self._finished = -1
        copies = [encoder.reference for encoder in self._encoders]
        self._guard.acquire(self._device, [x for x in copies if x.device == self._device])
        scratch = self._host_scratch
        if self._device != _CPU:
            scratch = torch.empty_like(scratch, device=self._device)
        planes: Planes = {}
        for piece, (encoder, shards) in enumerate(zip(self._encoders, self._sources, strict=True)):
            if step.number != self.step:
                raise RuntimeError(
                    f"these messages are of step {step.number}, but a later one has started"
                )
            planes = {shard: self._planes(step, shard, planes) for shard in dict.fromkeys(shards)}
            sources = [
                changes.Source(planes[shard][part.plane], part.dtype, part.start)
                for part, shard in zip(encoder.parts, shards, strict=True)
            ]
            position = self._position._replace(step=step.number, piece=piece, is_full=step.is_full)
            with torch.inference_mode(encoder.reference.is_inference()), torch.no_grad():
                message = encoder.encode(position, sources, scratch)
            if encoder is self._encoders[-1]:
                self._finished = step.number
            yield message

    def _planes(self, step: _Step, shard: Shard, of_last_message: Planes) -> list[torch.Tensor]:
        """A shard as it travels. One that spans several messages is converted only once."""
        index, box = shard
        weight, local = self._weights[index], step.tensors[index]
        if _version(local) != step.versions[index]:
            raise RuntimeError(
                f"{weight.names[0]} has changed since step {step.number} began; take all of a "
                "step's messages before training goes on"
            )
        amax = step.amaxes.get(weight.names[0])
        return of_last_message.get(shard) or _convert(weight, local.shards[box], amax, self._device)


def _layout(tensors: list[ModelTensor]) -> list[Any]:
    """The names, shapes, dtypes, boxes and formats, which must stay the same from step to step."""
    return [
        (x.names, x.shape, x.dtype, *x.shards, getattr(x.value, "format", "plain")) for x in tensors
    ]


def _version(local: ModelTensor) -> int | None:
    """torch's count of writes in place. Inference tensors and storages have none."""
    has_version = isinstance(local.value, torch.Tensor) and not local.value.is_inference()
    return _torch_private.version(local.value) if has_version else None


def _device(tensors: list[ModelTensor]) -> torch.device:
    devices = (held.device for local in tensors for held in local.shards.values())
    return next((device for device in devices if device != _CPU), _CPU)


def _convert(
    weight: Weight, held: ShardData, amax: float | None, device: torch.device
) -> list[torch.Tensor]:
    """A shard's planes, cast and quantized. A cast that the kernel can do is left to it."""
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
