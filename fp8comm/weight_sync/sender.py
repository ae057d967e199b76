"""The trainer's side: turns a model's weights into messages."""

import collections
import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from fp8comm import _streams, _torch_private, runtime, storage
from fp8comm.formats import FormatLike, get_format
from fp8comm.kernels import changes
from fp8comm.parallel.selection import Overrides
from fp8comm.runtime import MismatchError
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync import precision, replicas, tiles
from fp8comm.weight_sync.counters import SyncCounters, count_message, timed
from fp8comm.weight_sync.layout import Box, Shape, WeightPart, planes_of
from fp8comm.weight_sync.link import Link, check_has_no_receiver, world_rank
from fp8comm.weight_sync.message import (
    MAX_MESSAGE_BYTES,
    MessageEncoder,
    MessagePosition,
    cut_into_messages,
)
from fp8comm.weight_sync.model import Model, ModelTensor
from fp8comm.weight_sync.source import Rename, Source

_MIN_BYTES = 4096
_MAX_HOST_BYTES = 24 << 20  # malloc gives each block above 32 MiB fresh pages, which are slow.
_CPU = torch.device("cpu")

Shard = tuple[int, Box]
"""Which of the model's tensors, and where in it."""
Planes = dict[Shard, list[torch.Tensor]]


class _Step(NamedTuple):
    """The model as it was when a step began."""

    number: int
    is_full: bool
    tensors: list[ModelTensor]
    versions: list[list[int]]
    amaxes: dict[str, float]
    """Over all ranks, for the sharded tensors whose scales depend on the whole tensor."""
    tile_amaxes: dict[str, torch.Tensor]
    """Over all ranks, for the tensors whose shards end inside a tile."""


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
        rename: A function or a dict from the model's names to those that are sent, or to None,
            which drops a tensor. It is asked once. `dtype` and `weight_overrides` get its results.
        merge_lora: Send a PEFT model as its base model, with the active adapters merged into one
            layer at a time. `rename` gets the base model's names. It takes LoRA on linear layers,
            embeddings, convolutions and experts, `modules_to_save`, and DoRA on linear layers.
        scale_suffix: Send each quantized matrix as an FP8 checkpoint holds it: float8 codes under
            its name, and their scales under its name with this suffix, usually "_scale_inv".
            `lm_head` and convolutions then stay exact too.
        reference_device: "cpu" keeps the copy in host memory; by default it lies with the weights.
        max_bytes: The largest message, from 4 KiB to 1 GiB.
        group: The senders alone: all ranks that hold the model, and no receiver. It is needed only
            for pipeline stages, or replicas without a mesh or a DDP wrapper. The group that
            reaches the receivers goes to `push`.

    Attributes:
        step: How many updates and pushes have been started.
        counters: The `SyncCounters` of the latest step, for this rank's shards.

    Raises:
        MismatchError: On all ranks, if one has a bad argument or no memory for its copy, or their
            tensors differ. Also if `group` runs from a sender to a rank that calls `pull`.
        ValueError: If two tensors get one name, or `rename` or `merge_lora` does not fit the model.
        SeamError: If a shard ends inside a block of its format, other than a tile of `fp8_tile`.
    """

    def __init__(
        self,
        model: Model,
        dtype: precision.DTypes = "auto",
        fmt: FormatLike = "exact",
        *,
        weight_overrides: Overrides | None = None,
        rename: Rename | None = None,
        merge_lora: bool = False,
        scale_suffix: str | None = None,
        reference_device: torch.device | str | None = None,
        max_bytes: int = 64 << 20,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._suffix, self._guard = scale_suffix, _streams.StreamGuard()
        self.step, self._finished, self.counters = 0, -1, SyncCounters()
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
            if scale_suffix is not None and not (isinstance(scale_suffix, str) and scale_suffix):
                raise TypeError(
                    f"scale_suffix is None or text such as '_scale_inv', but got {scale_suffix!r}"
                )
            self._source = Source(model, rename, merge_lora)
            tensors = self._source.read()
            self._layout, self._device = _layout(tensors), _device(tensors)
            sensitive = precision.find_sensitive(model, tensors, scale_suffix is not None)
            counts = precision.count_floats(tensors, sensitive)
            options = f"merge_lora={merge_lora}, scale_suffix={scale_suffix!r}"
            notes = ranks.share(
                (counts, secrets.randbits(63), world_rank(), options, self._source.unused)
            )
        float_counts, random_numbers, world_ranks, spelled, unused = zip(
            *notes.values(), strict=True
        )
        if len(set(spelled)) > 1:
            raise MismatchError(
                f"one rank of WeightSender has {min(spelled)}, another {max(spelled)}"
            )
        if unused_everywhere := set(unused[0]).intersection(*unused):
            raise ValueError(min(unused_everywhere))
        self._own_side, is_master = set(world_ranks), precision.is_master_copy(float_counts)

        with runtime.agreeing(self._comms, "WeightSender") as ranks:
            self._chosen = precision.choose(
                tensors, sensitive, is_master, dtype, fmt, weight_overrides
            )
            self._weights = [x for whole in self._chosen for x in tiles.split(whole, scale_suffix)]
            self._check_split(tensors, fmt)
            families = models.families(model, tensors, rank, has_stages=group is not None)
            claims = {
                (index, box): replicas.claim(self._chosen[index], box, families[index])
                for index, local in enumerate(tensors)
                for box in local.shards
            }
            parts = {
                (index, box): tiles.split_parts(self._chosen[index], box, scale_suffix)
                for index, box in claims
            }
            all_claims = ranks.share(list(claims.values()))
        shared = replicas.Replicas(all_claims)

        with runtime.agreeing(self._comms, "WeightSender") as ranks:
            self._compared, own = dict[Shard, str](), {}
            for shard, claim in claims.items():
                shared.check_covers(self._chosen[shard[0]])
                if rank in shared.witnesses.get(claim.shard, ()):
                    self._compared[shard] = claim.shard
                if rank == shared.owners[claim.shard]:
                    own[shard] = parts[shard]
            self._make_encoders(own, self._device if reference_device is None else _CPU, max_bytes)
            grids = ranks.share(self._find_tilings(own, tensors))
        self._cut_tiles = tiles.CutTiles(dict(itertools.chain(*grids.values())))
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
                    messages = self._messages(step._replace(is_full=is_full))
                    link.send(peers, messages, is_full, self._position.senders)
            link.await_confirmations(held)
            self.counters.seconds.update(link.seconds)

    def _check_split(self, tensors: list[ModelTensor], fmt: FormatLike) -> None:
        """Raise unless `scale_suffix` does something, and gives each tensor a name of its own."""
        if self._suffix is None:
            return
        if get_format(fmt).is_exact and len(self._weights) == len(self._chosen):
            raise ValueError("scale_suffix does nothing without a format; pass fmt='fp8_tile'")
        names = collections.Counter(name for weight in self._weights for name in weight.names)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(
                f"scale_suffix makes a second {repeated[0]}; drop the model's own with rename="
            )
        for weight, local in zip(self._chosen, tensors, strict=True):
            is_stored = not all(isinstance(x, torch.Tensor) for x in local.shards.values())
            if is_stored and len(weight.shape) > 2 and weight.shape[-2] % weight.format.block_rows:
                raise ValueError(
                    f"{weight.names[0]} is quantized in tiles that span several of its matrices, "
                    "which a checkpoint cannot hold; pass it dequantized"
                )

    def _find_tilings(
        self, shards: Iterable[Shard], tensors: list[ModelTensor]
    ) -> list[tuple[str, Shape]]:
        """Note how these shards lie among tiles. Returns the grids of the weights that are cut."""
        self._tilings = {
            (index, box): tiles.Tiling(self._chosen[index], box, self._suffix is not None)
            for index, box in shards
            if self._chosen[index].shares_tiles and tensors[index].shape
        }
        return [
            (self._chosen[index].names[0], tiling.grid)
            for (index, _), tiling in self._tilings.items()
            if tiling.is_cut
        ]

    def _make_encoders(
        self, parts: dict[Shard, list[WeightPart]], reference_device: torch.device, max_bytes: int
    ) -> None:
        """Divide the shards that this rank sends among messages, and allocate their copy."""
        if self._device == _CPU:
            max_bytes = min(max_bytes, _MAX_HOST_BYTES)
        self._encoders = [
            MessageEncoder(message_parts, reference_device, reference_device != self._device)
            for message_parts in cut_into_messages([*itertools.chain(*parts.values())], max_bytes)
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
        counters = SyncCounters(self.step + 1)
        with timed(counters.seconds, "prepare"), torch.no_grad():
            step = self._agree_on_step(full, receivers)
        self.step, self.counters = step.number, counters
        return step

    def _agree_on_step(self, full: bool, receivers: list[int] | None) -> _Step:
        merged = self._read_with_adapters() if self._source.merges_lora else None
        with runtime.agreeing(self._comms, "update") as ranks:
            tensors = self._read() if merged is None else merged
            is_full = bool(full) or self._finished != self.step
            tile_amaxes = self._tile_amaxes(tensors)
            notes = ranks.share(
                (is_full, receivers, self._shard_amaxes(tensors), self._fingerprints(tensors))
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
        if len(tile_amaxes):
            tile_amaxes = tiles.largest(tile_amaxes, self._comms)
        versions, by_name = list(map(_version, tensors)), self._cut_tiles.by_name(tile_amaxes)
        return _Step(self.step + 1, any(are_full), tensors, versions, amaxes, by_name)

    def _read(self) -> list[ModelTensor]:
        tensors = self._source.read()
        if (layout := _layout(tensors)) != self._layout:
            pairs = itertools.zip_longest(self._layout, layout)
            before, after = next(pair for pair in pairs if pair[0] != pair[1])
            raise ValueError(f"the model had {before} and now has {after}; make a new WeightSender")
        self._device = _device(tensors)
        return tensors

    def _read_with_adapters(self) -> list[ModelTensor]:
        """Gathers sharded adapters now, since each rank makes its messages in its own time."""
        with runtime.agreeing(self._comms, "update") as ranks:
            tensors = self._read()
            ranks.share(None)
        device = self._encoders[0].reference.device
        return [
            x._replace(merge=x.merge.gathered(x.shards, device)) if x.merge else x for x in tensors
        ]

    def _fingerprints(self, tensors: list[ModelTensor]) -> list[replicas.Fingerprint]:
        plain, found = {}, []
        for (index, box), digest in self._compared.items():
            local = tensors[index]
            if local.merge:  # One at a time, to bound the memory.
                merged = self._cast(local, box, local.dtype)
                found += replicas.fingerprints({(digest, local.names[0]): merged})
            else:
                plain[digest, local.names[0]] = local.shards[box]
        return found + replicas.fingerprints(plain)

    def _shard_amaxes(self, tensors: list[ModelTensor]) -> list[tuple[str, float]]:
        """The amax of each shard whose scales depend on its whole tensor."""
        names, amaxes = [], []
        for weight, local in zip(self._chosen, tensors, strict=True):
            for box, held in local.shards.items() if weight.format.needs_amax else ():
                if box.size != weight.shape and isinstance(held, torch.Tensor):
                    names.append(weight.names[0])
                    amaxes.append(storage.tensor_amax(self._cast(local, box, weight.dtype)))
        return list(zip(names, torch.cat(amaxes).tolist(), strict=True)) if names else []

    def _tile_amaxes(self, tensors: list[ModelTensor]) -> torch.Tensor:
        """This rank's part in the amaxes of the tiles that shards end in."""
        amaxes = self._cut_tiles.zeros(self._device)
        by_name = self._cut_tiles.by_name(amaxes)
        for (index, box), tiling in self._tilings.items():
            if tiling.is_cut:
                names, _, dtype, _ = self._chosen[index]
                tiling.measure(self._cast(tensors[index], box, dtype), by_name[names[0]])
        return amaxes

    def _messages(self, step: _Step) -> Iterator[torch.Tensor]:
        is_repeat, self._finished = self._finished == step.number, -1  # For those who joined late.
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
            position = self._position._replace(step=step.number, piece=piece, is_full=step.is_full)
            with timed(self.counters.seconds, "find"), torch.no_grad():
                planes = {shard: planes[shard] for shard in shards if shard in planes}
                for shard in dict.fromkeys(shards):
                    self._check_unchanged(step, shard[0])
                    # One that spans several messages is converted only once.
                    planes[shard] = planes.get(shard) or self._convert(step, shard)
                sources = [
                    self._words(part, shard[0], planes[shard])
                    for part, shard in zip(encoder.parts, shards, strict=True)
                ]
                with torch.inference_mode(encoder.reference.is_inference()), torch.no_grad():
                    message, counts = encoder.encode(position, sources, scratch)
            del sources
            count_message(self.counters, len(message), encoder.spans, counts, is_repeat)
            if encoder is self._encoders[-1]:
                self._finished = step.number
            yield message

    def _check_unchanged(self, step: _Step, index: int) -> None:
        if _version(step.tensors[index]) != step.versions[index]:
            raise RuntimeError(
                f"{self._chosen[index].names[0]} has changed since step {step.number} began; take "
                "all of a step's messages before training goes on"
            )

    def _words(self, part: WeightPart, index: int, planes: list[torch.Tensor]) -> changes.Source:
        weight = self._chosen[index]
        if part.weight.format == weight.format:
            return changes.Source(planes[part.plane], part.dtype, part.start)
        codes_or_scales = planes[part.weight.names != weight.names]  # It was split.
        return changes.Source(codes_or_scales.view(part.dtype), part.dtype, part.start)

    def _convert(self, step: _Step, shard: Shard) -> list[torch.Tensor]:
        """A shard's planes, cast and quantized. A cast that the kernel can do is left to it."""
        index, box = shard
        (names, fmt, dtype, _), local = self._chosen[index], step.tensors[index]
        if not isinstance(held := local.shards[box], torch.Tensor):
            return planes_of(held if held.device == self._device else held.to(self._device))
        if fmt.is_exact and changes.casts(held.dtype, dtype) and not local.merge:
            return [storage.dense(held.to(self._device).resolve_conj())]
        x = storage.dense(self._cast(local, box, dtype))
        if fmt.is_exact:
            return [x]
        if tiling := self._tilings.get(shard):
            return tiling.quantize(x, step.tile_amaxes.get(names[0]))
        amax = step.amaxes.get(names[0])
        return planes_of(
            storage.quantize(x, fmt) if amax is None else storage.quantize_shard(x, fmt, amax)
        )

    def _cast(self, local: ModelTensor, box: Box, dtype: torch.dtype) -> torch.Tensor:
        """A plain shard's values as `dtype`, with any adapters merged."""
        held = cast(torch.Tensor, local.shards[box]).detach().to(self._device)
        return local.merge.apply(held, box, dtype) if local.merge else held.to(dtype)


def _layout(tensors: list[ModelTensor]) -> list[Any]:
    """The names, shapes, dtypes, boxes and formats, which must stay the same from step to step."""
    return [
        (x.names, x.shape, x.dtype, *x.shards, getattr(x.value, "format", "plain")) for x in tensors
    ]


def _version(local: ModelTensor) -> list[int]:
    """torch's counts of writes in place, adapters' too. Inference tensors and storages lack one."""
    adapters = local.merge.adapters if local.merge else ()
    values = [local.value, *(x for adapter in adapters for x in adapter.tensors)]
    counted = (x for x in values if isinstance(x, torch.Tensor) and not x.is_inference())
    return list(map(_torch_private.version, counted))


def _device(tensors: list[ModelTensor]) -> torch.device:
    devices = (held.device for local in tensors for held in local.shards.values())
    return next((device for device in devices if device != _CPU), _CPU)
