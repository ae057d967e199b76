"""DDP's communication hook, and the handle of `register_ddp`."""

# DDP inspects its hook's annotations, so they must not become strings.

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fp8comm import _torch_private, exchange
from fp8comm.collectives import parse_op
from fp8comm.exchange import Exchange, Sums, Topology
from fp8comm.formats import Format
from fp8comm.parallel import old_defaults
from fp8comm.parallel.gradients import Gradients, Lossy
from fp8comm.parallel.handle import Hooks, Row
from fp8comm.parallel.registration import changed_internals
from fp8comm.parallel.selection import Named, all_reduce_bytes, stretches
from fp8comm.runtime import Communicator, Meter, lease, record_stock


class HookState:
    """DDP cannot remove a hook, so this state stays and points to the current `Hooks`."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.group, self.ddp = ddp.process_group, weakref.ref(ddp)
        self.hooks: DDPHooks | None = None
        self._ranks_with_input: int = self.group.size()
        if hasattr(ddp, "reducer"):  # It has none if every all-reduce is delayed.
            ddp.register_comm_hook(self, _hook)

    @staticmethod
    def of(ddp: DistributedDataParallel) -> "HookState | None":
        """The state that an earlier registration left, if any. Raises if `ddp` takes no hook."""
        if _torch_private.ddp_reduces_in_python(ddp):
            raise ValueError(
                "DDP's Python reducer has no buckets; leave torch._dynamo.config.optimize_ddp at "
                "its default"
            )
        for state in _torch_private.ddp_hook_states(ddp):
            if not isinstance(state, HookState):
                raise ValueError(
                    "this model has another communication hook, and DDP takes only one"
                )
            if state.hooks is not None:
                raise ValueError("this model is already registered; call remove() on its handle")
            if state.group is not None:
                return state
        return None

    def divisor(self, bucket: dist.GradBucket) -> int:
        """What the sum of the gradients is divided by. DDP leaves that to the hook."""
        if not _torch_private.ddp_averages_over_fewer(self.ddp()):
            return self.group.size()
        if bucket.index() == 0:
            # A rank that has joined calls the hook too, but from outside any backward pass.
            has_input = int(_torch_private.is_backward_running())
            count = torch.full((1,), has_input, dtype=torch.int32, device=bucket.buffer().device)
            dist.all_reduce(count, group=self.group)
            self._ranks_with_input = int(count)  # Without a hook, DDP waits for this count too.
        return self._ranks_with_input

    def __getstate__(self) -> dict[str, None]:
        # A copy of a DDP model lists the original's hooks, but does not run them.
        return {"group": None, "hooks": None}


def _hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    divisor = state.divisor(bucket)
    if state.hooks and (started := state.hooks._start(bucket, divisor)):
        return started
    work = dist.all_reduce(bucket.buffer().div_(divisor), group=state.group, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


class DDPHooks(Hooks):
    def __init__(
        self,
        state: HookState,
        comm: Communicator,
        nodes: Topology,
        formats: Mapping[Named, Format | None],
        gradients: Gradients,
    ) -> None:
        super().__init__(comm.group)
        self._hook_state, self._comm, self._nodes = state, comm, nodes
        self._formats, self._gradients = formats, gradients
        self._quantized = {named: fmt for named, fmt in formats.items() if fmt}
        self._by_id = {id(named.parameter): named for named in self._quantized}
        self._buckets: dict[int, tuple[tuple[int, ...], tuple[str, ...], Exchange]] = {}
        state.hooks = self

    def rows(self) -> list[Row]:
        return [self._row(named) for named in _trainable(self._formats)]

    def _row(self, named: Named) -> Row:
        if self._formats[named] is None:
            plain = all_reduce_bytes(named.parameter.nbytes, self._comm.size)
            return Row(named.name, "grads", None, plain, plain)
        alone = self._lay_out([named])
        (sent, plain, *_), residual = alone.traffic, self._gradients.residual_bytes(alone)
        return Row(named.name, "grads", alone.stages[0].format, plain, sent, residual)

    def _start(
        self, bucket: dist.GradBucket, divisor: int
    ) -> torch.futures.Future[torch.Tensor] | None:
        """Average a bucket in the background. Returns None for one that stays stock."""
        flat, identity = bucket.buffer(), tuple(map(id, bucket.parameters()))
        # A bucket has one dtype, or one sparse gradient, which counts as if it were dense.
        if not self.active or identity[0] not in self._by_id:
            nbytes = flat.numel() * flat.itemsize
            record_stock(all_reduce_bytes(nbytes, self._comm.size), [self.counters])
            return None
        is_first = not self._buckets
        is_new = self._buckets.get(bucket.index(), [None])[0] != identity
        if is_new:
            members = [self._by_id[key] for key in identity]
            _check_bucket(bucket, members)
            names = tuple(named.name for named in members)
            self._buckets[bucket.index()] = identity, names, self._lay_out(members)
        _, names, average = self._buckets[bucket.index()]
        if divisor != self._comm.size:  # Under `join`, once some ranks have run out of input.
            average = self._lay_out([self._by_id[key] for key in identity], divisor)
        queue = self._comm.queue(flat.device)
        # The first step's bucket holds the whole model: too much to keep as scratch or peer memory.
        memory = lease(queue, average, private=is_new, may_map=not is_first)
        meter = Meter(self._errors, "grads", names)
        job = self._gradients.job(queue, average, meter, flat, flat, memory)
        done = job.submit("ddp_all_reduce", None, True, [self.counters]).work().get_future()
        return done.then(lambda future: future.value()[0])

    def _lay_out(self, members: Sequence[Named], divisor: int | None = None) -> Exchange:
        comm, dtype = self._comm, members[0].parameter.dtype
        network = comm.network(comm.queue(members[0].parameter.device), self._nodes)
        gradients = ((self._quantized[named], named.parameter.shape) for named in members)
        parts = stretches(gradients, dtype, comm.size)
        sums = Sums((dtype,), parse_op("avg", divisor or comm.size)[1])
        return comm.cache.get(
            (network, parts, sums),
            lambda: exchange.all_reduce(network, parts, [dtype], sums, dtype),
        )

    def _uninstall(self) -> None:
        self._hook_state.hooks = None
        self._gradients.clear()

    @property
    def _keeps_state(self) -> bool:
        return self._gradients.keeps_state

    def _trainable_weights(self) -> dict[str, torch.Tensor]:
        return {named.name: named.parameter for named in _trainable(self._formats)}

    def _state(self) -> dict[str, Any]:
        return self._gradients.state(self._lossy(), self._nodes.fingerprint)

    def _entries_new_to_the_default(self) -> Iterator[old_defaults.Path]:
        for named, fmt in self._quantized.items():
            held = named.parameter
            if old_defaults.had_no_state(fmt, held.shape, held.dtype, self._comm.size):
                yield "residuals", named.name

    def _load(self, state: Mapping[str, Any]) -> None:
        self._gradients.loader(state, self._lossy(), self._nodes.fingerprint)()

    def _lossy(self) -> dict[str, Lossy]:
        members = _trainable(self._quantized) if self._gradients.residuals else ()
        return {
            named.name: Lossy(alone, str(tuple(named.parameter.shape)))
            for named in members
            if (alone := self._lay_out([named])).loses(0)
        }


def _trainable(parameters: Iterable[Named]) -> list[Named]:
    return [named for named in parameters if named.parameter.requires_grad]


def _check_bucket(bucket: dist.GradBucket, members: Sequence[Named]) -> None:
    flat, expected = bucket.buffer(), sum(named.parameter.numel() for named in members)
    if (flat.numel(), flat.dtype) != (expected, members[0].parameter.dtype):
        raise changed_internals(
            "DDP",
            f"a bucket has {flat.numel()} elements of {flat.dtype} for parameters that have "
            f"{expected} of {members[0].parameter.dtype}",
        )
