"""A unit's all-gather that sends changes of the weights, and adds them to a copy on every rank.

The owner sends its shard minus that copy, so what one gather loses is in the next one's difference.
A weight that has jumped, as `jumps` finds, is sent whole and exactly instead.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from fp8comm import _streams, kernels
from fp8comm.exchange import Traffic
from fp8comm.parallel.fsdp.buffers import deferred, real
from fp8comm.parallel.fsdp.collective import check_size
from fp8comm.parallel.fsdp.gather import AllGather, exactly
from fp8comm.parallel.fsdp.jumps import JumpCheck, has_jumped
from fp8comm.parallel.gradients import saved_tensor
from fp8comm.runtime import Communicator, record
from fp8comm.wire import Descriptor

Tensors = list[torch.Tensor]


class DifferenceGather(AllGather):
    def __init__(self, jump_check: JumpCheck, *args: Any) -> None:
        super().__init__(*args)
        self._guard, self._jump_check = _streams.StreamGuard(), jump_check
        jump_check.voters.append(self)
        self.clear()

    def clear(self) -> None:
        self._layout: list[Descriptor] = []
        self._copies: Tensors = []
        """Each parameter's copy, with a row for each rank's shard. It is equal on all ranks."""
        self._last_sent: dict[int, torch.Tensor] = {}
        """This rank's true shards at the last gather, for those that travel as differences."""
        self._arriving: Callable[[Tensors], None] | None = None
        """If a gather is yet to be read: adds it to the copies, and copies them to its argument."""
        self.refresh()

    def refresh(self) -> None:
        self._loaded: dict[int, Tensors] = {}
        """Each parameter's `_baseline` from a loaded state. The next gather uses them up."""
        self._mark_stale()

    def _mark_stale(self) -> None:
        self._is_stale = True
        self._jump_check.forget(self)

    def watch_loading(self) -> list[RemovableHandle]:
        """Mark the copies as stale whenever the model's `load_state_dict` runs.

        What `loader` has loaded stays, since a distributed checkpoint may load the hooks first.
        """
        owners = {module for held in self.unit.parameters for module, _ in held.owners}

        def hook(module: torch.nn.Module, _: object) -> None:
            if module in owners:  # A copy of a module shares its hooks.
                self._mark_stale()

        return [module.register_load_state_dict_post_hook(hook) for module in owners]

    def before_unshard(self, async_op: bool) -> None:
        """Spare FSDP its casts. `_send` rounds as it copies, and a backward pass sends nothing."""
        super().before_unshard(async_op)
        unit = self.unit
        is_ours = self.quantizes and unit.comm(self.side) is self and not unit.is_resharded
        unit.uncast = frozenset(
            position
            for position, held in enumerate(unit.parameters if is_ours else ())
            if held.shard.dtype == torch.float32
            and held.gather_dtype in (torch.float16, torch.bfloat16)
            and unit.is_plain(held)
        )

    def kept_bytes(self, position: int) -> int:
        first = self._descriptor(position)
        return first.plain_bytes * (self.nodes.size + (not first.format.is_exact))

    def state(self) -> dict[str, Any]:
        """The state to save. Unused entries are zeros, since `dcp.load` fills tensors in place."""
        self._apply_pending()
        state = {}
        for position, (_, shape, dtype) in self.lossy().items():
            tensors = self._baseline(position)
            zeros = [torch.zeros(shape, dtype=dtype, device="cpu")] * 2
            copy, sent = (tensor.to("cpu", copy=True).view(shape) for tensor in tensors or zeros)
            state[self.names[position]] = {"copy": copy, "sent": sent, "is_kept": bool(tensors)}
        return state

    def loader(self, state: Mapping[str, Any]) -> Callable[[], None]:
        """Checks this unit's entries of `state`. Calling the result loads them, and cannot fail."""
        loaded = {}
        for position, (_, shape, dtype) in self.lossy().items():
            name, saved = self.names[position], state.get(self.names[position])
            if saved is None and self.had_no_state(position):
                continue
            tensors = [
                saved_tensor(f"the kept weight {name!r}", saved, key, shape, dtype).view(-1)
                for key in ("copy", "sent")
            ]
            if state[name].get("is_kept"):
                loaded[position] = tensors

        def load() -> None:
            self._loaded = loaded
            self._mark_stale()

        return load

    def lossy(self) -> dict[int, Descriptor]:
        described = enumerate(map(self._descriptor, range(len(self.formats))))
        return {position: shard for position, shard in described if not shard.format.is_exact}

    def votes(self, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        self._acquire()
        votes = shards[0].new_zeros(1 + len(shards), dtype=torch.bool)
        if self._loaded:
            votes[0].fill_(True)
        for position, (_, shape, dtype) in self.lossy().items():
            if baseline := self._baseline(position):
                shard = shards[position]
                last = baseline[1].to(shard.device, dtype)
                votes[1 + position] = has_jumped(shard, last, shape[-1])
            else:
                votes[1 + position].fill_(True)
        return votes

    def _baseline(self, position: int) -> Tensors | None:
        """This rank's row of the copy, and its shard as last sent; None if they are out of date."""
        if self._is_stale or position not in self._last_sent:
            return self._loaded.get(position)
        return [self._copies[position][self.whole.rank], self._last_sent[position]]

    def _gather(
        self, comm: Communicator, x: torch.Tensor, out: torch.Tensor, async_op: bool
    ) -> dist.Work | None:
        self._apply_pending()
        buffer, handle = deferred(out), None
        is_deferred = buffer is not None and buffer is deferred(x)
        if self._copies and (self.unit.is_in_backward or self.unit.is_resharded):
            plain = self._exchange(comm, self.unit.is_resharded, x.dtype, x.nbytes, True).traffic
            record(Traffic(0, plain.plain, 0, plain.plain_between_nodes), [self.hooks.counters])
        elif self.unit.is_resharded:  # Its forward pass ran before these hooks, or suspended.
            return super()._gather(comm, x, out, async_op)
        else:
            layout = self._descriptors(x.dtype)
            check_size("all-gather", layout, x.nbytes)
            parts = buffer.tensors if is_deferred else _columns(real(x), layout, 1, 1)
            shards = [
                (part if is_deferred else part.flatten().clone()).view(descriptor.dtype)
                for part, descriptor in zip(parts, layout, strict=True)
            ]
            for position in self.unit.uncast:
                shard, (fmt, _, dtype) = self.unit.parameters[position].shard, layout[position]
                shards[position] = shard.to(dtype) if fmt.is_exact else shard
            handle = self._send(comm, layout, shards, async_op and is_deferred)
        if is_deferred:
            buffer.decode = functools.partial(self._deliver, comm.size)
            return handle and handle.work()
        self._deliver(comm.size, real(out))
        return None

    def _send(
        self, comm: Communicator, layout: list[Descriptor], shards: Tensors, async_op: bool
    ) -> Any:
        lossy = [position for position, shard in enumerate(layout) if not shard.format.is_exact]
        restores, exact = self._jump_check.decision(self, shards)
        baselines = {position: self._baseline(position) for position in lossy if restores}
        self._loaded, self._is_stale = {}, False
        if layout != self._layout:
            self._last_sent = {}
            with torch.inference_mode(False):  # Later steps write to them.
                self._copies = [
                    shard.new_empty(comm.size, len(shard), dtype=descriptor.dtype)
                    for shard, descriptor in zip(shards, layout, strict=True)
                ]
                for position in lossy:
                    self._last_sent[position] = torch.empty_like(self._copies[position][0])
            self._layout, exact = layout, exact if restores else frozenset(lossy)
        changed = shards[0].new_zeros(len(shards), dtype=torch.uint8)
        if restores:
            restored = [*shards]
            for position, baseline in baselines.items():
                copy, last = baseline or [shards[position]] * 2
                restored[position] = copy.to(self._last_sent[position])
                self._last_sent[position].copy_(last)
            self._post(comm, restored, [], changed, async_op)
            self._apply_pending()
        for position, last in self._last_sent.items():
            kernels.update_snapshot(shards[position], last, changed[position])
        # Packing may run in the background, and no one else writes to the snapshots.
        sent = [self._last_sent.get(position, shard) for position, shard in enumerate(shards)]
        return self._post(comm, sent, set(lossy) - exact, changed, async_op)

    def _post(
        self,
        comm: Communicator,
        sent: Tensors,
        differences: Collection[int],
        changed: torch.Tensor,
        async_op: bool,
    ) -> Any:
        """Start a gather of differences at these positions, and of whole shards at the others.

        A difference is zeros if its flag in `changed` is 0. Resending an unchanged shard would
        refine the copy between a forward and its backward pass.
        """
        layout = [
            shard if position in differences else exactly(shard)
            for position, shard in enumerate(self._layout)
        ]
        gather = self._gathering(comm, layout, on_columns=True, as_differences=True)
        inputs = [*sent, *(copy[comm.rank] for copy in self._copies), changed]
        handle, decode, arrived = self._start(comm, lambda _: gather, inputs, async_op)

        def arrive(outs: Tensors) -> None:
            _streams.keep_alive(arrived)  # It is freed before FSDP's streams have met again.
            decode([*outs, *self._copies])
            # What matters is how far the copy is from the weights, and not the difference's error.
            for position, true in self._last_sent.items() if self.hooks._errors.is_on else ():
                squares = kernels.squares(true, self._copies[position][comm.rank])
                self.hooks._errors.add(self.names[position], self.side, squares.cpu())

        self._arriving = arrive
        self._acquire()
        return handle

    def _apply_pending(self) -> None:
        """Add the last gather to the copies, if FSDP prefetched it but never read it."""
        self._acquire()
        if self._arriving:
            self._deliver(self.nodes.size, [torch.empty_like(copy) for copy in self._copies])

    def _deliver(self, rows: int, outs: torch.Tensor | Tensors) -> None:
        """Write the weights into FSDP's unsharded parameters, or into its flat buffer."""
        self._acquire()
        if isinstance(outs, torch.Tensor):
            self._apply_pending()
            columns = _columns(outs, self._layout, self.nodes.size // rows, rows)
            for column, copy in zip(columns, self._copies, strict=True):
                column.copy_(copy.view(torch.uint8).view(column.shape))
            return
        outs = [
            out.view(-1).view(copy.dtype).view(copy.shape)
            for out, copy in zip(outs, self._copies, strict=True)
        ]
        arrive, self._arriving = self._arriving, None
        if arrive:
            arrive(outs)
        else:
            torch._foreach_copy_(outs, self._copies)

    def _acquire(self) -> None:
        self._guard.acquire(self.unit.device, (*self._copies, *self._last_sent.values()))


def _columns(flat: torch.Tensor, layout: Sequence[Descriptor], shards: int, rows: int) -> Tensors:
    """The bytes of each parameter in a flat buffer, whose rows hold `shards` shards of each."""
    widths = [shard.plain_bytes * shards for shard in layout]
    return list(flat.view(torch.uint8).view(rows, -1).split(widths, 1))
