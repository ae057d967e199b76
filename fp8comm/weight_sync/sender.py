"""The trainer's side: turns a model's weights into messages."""

import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _streams, runtime
from fp8comm.formats import FormatLike
from fp8comm.parallel.selection import Overrides
from fp8comm.runtime import MismatchError
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync import precision, replicas, tiles
from fp8comm.weight_sync.converting import Converter, Shard, fingerprints
from fp8comm.weight_sync.counters import SyncCounters, count_message, timed
from fp8comm.weight_sync.encoding import MessageEncoder, cut_into_messages, make_encoders
from fp8comm.weight_sync.layout import WeightPart
from fp8comm.weight_sync.link import Link, Offer, check_has_no_receiver, world_rank
from fp8comm.weight_sync.message import MAX_MESSAGE_BYTES, MessagePosition
from fp8comm.weight_sync.model import Model
from fp8comm.weight_sync.source import Reading, Rename, Source, version

_MIN_BYTES = 4096
# malloc gives each block above 32 MiB fresh pages, which are slow. Larger messages spare a receiver
# of several senders, but slow a lone sender's full steps down.
_MAX_HOST_BYTES, _MAX_LONE_HOST_BYTES = 30 << 20, 24 << 20
_CPU = torch.device("cpu")


class _Step(NamedTuple):
    """The model as it was when a step began."""

    number: int
    is_full: bool
    reading: Reading
    versions: list[list[int]]
    amaxes: dict[str, torch.Tensor]
    """Over all ranks, for the tensors whose scales depend on several shards."""

    def check_unchanged(self, index: int) -> None:
        if version(local := self.reading.tensors[index]) != self.versions[index]:
            raise RuntimeError(
                f"{local.names[0]} has changed since step {self.number} began; take all of a "
                "step's messages before training goes on"
            )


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
        self._guard = _streams.StreamGuard()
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
            tensors, device = self._source.read()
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
            chosen = precision.choose(tensors, sensitive, is_master, dtype, fmt, weight_overrides)
            self._converter = Converter(chosen, scale_suffix)
            self._converter.check_split(tensors, fmt)
            families = models.families(model, tensors, rank, has_stages=group is not None)
            claims, parts = {}, {}
            for index, local in enumerate(tensors):
                for box in local.shards:
                    claims[index, box] = replicas.claim(chosen[index], box, families[index])
                    parts[index, box] = tiles.split_parts(chosen[index], box, scale_suffix)
            all_claims = ranks.share(list(claims.values()))
        shared = replicas.Replicas(all_claims)

        with runtime.agreeing(self._comms, "WeightSender") as ranks:
            self._compared, own, amax_shapes = dict[Shard, str](), {}, []
            for shard, claim in claims.items():
                shared.check_covers(chosen[shard[0]])
                if rank in shared.witnesses.get(claim.shard, ()):
                    self._compared[shard] = claim.shard
                if rank == shared.owners[claim.shard]:
                    own[shard] = parts[shard]
                if shape := self._converter.amax_shape(shard):
                    amax_shapes.append((chosen[shard[0]].names[0], shape))
            self._make_encoders(own, device, reference_device is not None, max_bytes, len(notes))
            all_shapes = ranks.share(amax_shapes)
        self._converter.amax_shapes = dict(itertools.chain(*all_shapes.values()))
        place = list(notes).index(rank), len(notes), 0, len(self._encoders)
        self._position = MessagePosition(random_numbers[0], 0, *place, False)

    @property
    def nbytes(self) -> int:
        """The size of this rank's copy."""
        return sum(encoder.reference.nbytes for encoder in self._paired)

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
        return self._messages(self._begin(full), self._encoders)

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
            # Where little changes, a message's fixed cost is much of its time, so make fewer.
            of_changes = self._paired if self.counters.changed_share < 0.25 else self._encoders
            try:
                step = self._begin(full, link.peers)
            except Exception as failure:
                link.error = failure
                link.greet(None)
                return
            base, senders = None if step.is_full else last_step, self._position.senders
            held = link.greet(Offer(senders, base, len(of_changes), len(self._encoders)))
            for is_full, encoders in ((False, of_changes), (True, self._encoders)):
                if peers := [peer for peer in held if (held[peer] != base) == is_full]:
                    messages = self._messages(step._replace(is_full=is_full), encoders)
                    link.send(peers, messages, is_full, senders)
            link.await_confirmations(held)
            self.counters.seconds.update(link.seconds)

    def _make_encoders(
        self,
        parts: dict[Shard, list[WeightPart]],
        device: torch.device,
        is_on_host: bool,
        max_bytes: int,
        senders: int,
    ) -> None:
        """Divide the shards that this rank sends among messages, and allocate their copy."""
        limit = max_bytes
        if device == _CPU:
            limit = min(max_bytes, _MAX_HOST_BYTES if senders > 1 else _MAX_LONE_HOST_BYTES)
        messages = cut_into_messages(list(itertools.chain(*parts.values())), limit, senders)
        reference_device = _CPU if is_on_host else device
        self._encoders, self._paired = make_encoders(
            messages, max_bytes, reference_device, reference_device != device
        )
        shard_of = {part[:3]: shard for shard in parts for part in parts[shard]}
        self._shards = [shard_of[part[:3]] for encoder in self._paired for part in encoder.parts]
        # Kept between steps: only the few pages in use take memory, and fresh pages are slow.
        size = max(encoder.spans.scratch_bytes for encoder in self._paired)
        self._host_scratch = torch.empty(size, dtype=torch.uint8, device=_CPU)

    def _begin(self, full: bool, receivers: list[int] | None = None) -> _Step:
        """Read the model, agree with the other senders, and count a step."""
        counters = SyncCounters(self.step + 1)
        with timed(counters.seconds, "prepare"), torch.no_grad():
            step = self._agree_on_step(full, receivers)
        self.step, self.counters = step.number, counters
        return step

    def _agree_on_step(self, full: bool, receivers: list[int] | None) -> _Step:
        # Sharded adapters are gathered now, since each rank makes its messages in its own time.
        if self._source.merges_lora:
            with runtime.agreeing(self._comms, "update") as ranks:
                reading = self._source.read()
                ranks.share(None)
            reading = reading.with_gathered_adapters(self._encoders[0].reference.device)
        with runtime.agreeing(self._comms, "update") as ranks:
            if not self._source.merges_lora:
                reading = self._source.read()
            is_full = bool(full) or self._finished != self.step
            own = dict.fromkeys(self._shards)
            own_amaxes = self._converter.measure(reading, own)
            notes = ranks.share((is_full, receivers, fingerprints(reading, self._compared)))
        are_full, dsts, checksums = zip(*notes.values(), strict=True)
        if others := [dst for dst in dsts if dst != dsts[0]]:
            raise MismatchError(
                "each receiver needs every sender's shards, so all senders must push to the same "
                f"dst, but they have {dsts[0]} and {others[0]}"
            )
        replicas.check_equal(dict(zip(notes, checksums, strict=True)))
        amaxes = self._converter.largest(own_amaxes, self._comms)
        versions = list(map(version, reading.tensors))
        return _Step(self.step + 1, any(are_full), reading, versions, amaxes)

    def _messages(self, step: _Step, encoders: list[MessageEncoder]) -> Iterator[torch.Tensor]:
        is_repeat, self._finished = self._finished == step.number, -1  # For those who joined late.
        converter, reading, device = self._converter, step.reading, step.reading.device
        copies = [encoder.reference for encoder in self._paired]
        self._guard.acquire(device, [x for x in copies if x.device == device])
        scratch = self._host_scratch
        if device != _CPU:
            size = max(encoder.spans.scratch_bytes for encoder in encoders)
            scratch = torch.empty(size, dtype=torch.uint8, device=device)
        planes: dict[Shard, list[torch.Tensor]] = {}
        first = self._position._replace(
            step=step.number, pieces=len(encoders), is_full=step.is_full
        )
        remaining = iter(self._shards)
        for piece, encoder in enumerate(encoders):
            if step.number != self.step:
                raise RuntimeError(
                    f"these messages are of step {step.number}, but a later one has started"
                )
            shards = list(itertools.islice(remaining, len(encoder.parts)))
            with timed(self.counters.seconds, "find"), torch.no_grad():
                planes = {shard: planes[shard] for shard in shards if shard in planes}
                for shard in dict.fromkeys(shards):
                    step.check_unchanged(shard[0])
                    if shard not in planes:  # One that spans several messages is converted once.
                        planes[shard] = converter.planes(reading, shard, step.amaxes)
                sources = [
                    converter.words(part, shard, planes[shard])
                    for part, shard in zip(encoder.parts, shards, strict=True)
                ]
                with torch.inference_mode(encoder.reference.is_inference()), torch.no_grad():
                    message, counts = encoder.encode(first._replace(piece=piece), sources, scratch)
            del sources
            count_message(self.counters, len(message), encoder.spans, counts, is_repeat)
            if encoder is encoders[-1]:
                self._finished = step.number
            yield message
