"""DDP's communication hook, and the handle of `register_ddp`."""

# DDP inspects its hook's annotations, so they must not become strings.

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fp8comm import _torch_private, exchange
from fp8comm.collectives import parse_op
from fp8comm.exchange import Exchange, Network, Scaling, Sums, Topology
from fp8comm.formats import Format
from fp8comm.parallel import old_defaults, shares
from fp8comm.parallel.choosing import Choice, Link, Payload, rehearse
from fp8comm.parallel.ddp import saved_residuals
from fp8comm.parallel.gradients import Gradients, Lossy
from fp8comm.parallel.handle import Hooks, Row
from fp8comm.parallel.registration import changed_internals
from fp8comm.parallel.selection import Named, all_reduce_bytes
from fp8comm.runtime import Meter, Residual, communicator, record_stock


class HookState:
    """DDP cannot remove a hook, so this state stays and points to the current `Hooks`."""

    successor: Callable[[dist.GradBucket], Any] | None = None
    """Someone else's hook, which has taken the place of ours."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.group, self.ddp = ddp.process_group, weakref.ref(ddp)
        self.hooks: DDPHooks | None = None
        self._ranks_with_input: int = self.group.size()
        _states.add(self)

    def install(self) -> None:
        ddp = self.ddp()
        if ddp is None or self in _torch_private.ddp_hook_states(ddp):
            return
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
        uninstalled = [state for state in _states if state.ddp() is ddp]
        for state in (*_torch_private.ddp_hook_states(ddp), *uninstalled):
            if not isinstance(state, HookState) or state.successor:
                raise ValueError(
                    "this model has another communication hook, and DDP takes only one"
                )
            if state.hooks is not None:
                raise ValueError("this model is already registered; call remove() on its handle")
            if state.group is not None:
                return state
        return None

    @staticmethod
    def hand_over(ddp: DistributedDataParallel, hook: Callable[[dist.GradBucket], Any]) -> bool:
        """Give `hook` the place of one of ours that was removed, if `ddp` has such."""
        for state in _torch_private.ddp_hook_states(ddp):
            if (
                isinstance(state, HookState)
                and state.group
                and not (state.hooks or state.successor)
            ):
                state.successor = hook
                return True
        return False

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


_states = weakref.WeakSet[HookState]()
"""A model that stays stock does not know its state, which lives as long as its handle."""


def _hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    if state.successor:
        return state.successor(bucket)
    divisor = state.divisor(bucket)
    if state.hooks and (started := state.hooks._start(bucket, divisor)):
        return started
    work = dist.all_reduce(bucket.buffer().div_(divisor), group=state.group, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


class _Part(NamedTuple):
    """Adjacent gradients of a bucket, which one exchange averages."""

    members: Sequence[Named]
    elements: slice
    average: Exchange
    meter: Meter


class DDPHooks(Hooks):
    def __init__(
        self,
        ddp: DistributedDataParallel,
        state: HookState | None,
        choice: Choice,
        nodes: Topology,
        formats: Mapping[Named, Format | None],
        gradients: Gradients,
    ) -> None:
        comm, state = communicator(ddp.process_group), state or HookState(ddp)
        super().__init__(comm.group)
        self._choice: Choice = choice
        self._hook_state, self._comm, self._nodes = state, comm, nodes
        self._formats, self._gradients = formats, gradients
        self._bucket_bytes: int = ddp.bucket_bytes_cap
        self._quantized = {named: fmt for named, fmt in formats.items() if fmt}
        self._by_rows = {
            named: shares.by_rows(fmt, named.parameter.shape, named.parameter.dtype, comm.size)
            for named, fmt in self._quantized.items()
        }
        trainable = _trainable(self._quantized)  # The ranks have compared only these.
        divided = shares.balanced([self._by_rows[named] for named in trainable], comm.size)
        self._divisions = self._by_rows | dict(zip(trainable, divided, strict=True))
        self._buckets: dict[int, tuple[tuple[int, ...], list[_Part]]] = {}
        self._owed: dict[Named, Residual] = {}
        """Loaded residuals that are laid out by rows, though their gradients no longer are."""
        choice.measure([self._link(ddp.device)], [named.name for named in trainable])
        self._follow_choice()
        if self._by_id:
            comm.connect(ddp.device, nodes)
        state.hooks = self

    def rows(self) -> list[Row]:
        return [self._row(named) for named in _trainable(self._formats)]

    def _row(self, named: Named) -> Row:
        if id(named.parameter) not in self._by_id:
            plain = all_reduce_bytes(named.parameter.nbytes, self._comm.size)
            return Row(named.name, "grads", None, plain, plain)
        alone = self._lay_out([named])
        (sent, plain, *_), residual = alone.traffic, self._gradients.residual_bytes(alone)
        return Row(named.name, "grads", alone.stages[0].format, plain, sent, residual)

    def _link(self, device: torch.device) -> Link:
        """The buckets that DDP forms if gradients come in the reverse of the parameters' order."""
        members, payloads = _trainable(self._quantized)[::-1], []
        for dtype in dict.fromkeys(named.parameter.dtype for named in members):
            alike = [named for named in members if named.parameter.dtype == dtype]
            for bucket in _within_cap(alike, self._bucket_bytes):
                formats = tuple(self._quantized[named] for named in bucket)
                shapes = tuple(tuple(named.parameter.shape) for named in bucket)
                payloads.append(Payload(formats, shapes, dtype, dtype))
        runs = functools.partial(rehearse, "all_reduce", _sum_of, self._comm, self._nodes, device)
        return Link("grads", self._comm, self._nodes, [self._comm], device, payloads, runs)

    def _follow_choice(self) -> None:
        is_on = self._choice.needs_hooks
        self._by_id = {id(named.parameter): named for named in self._quantized if is_on}
        self._gradients.within_nodes = self._choice.formats["within_nodes"]
        self._buckets.clear()
        if is_on and not self._removed:
            self._hook_state.install()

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
        known, parts = self._buckets.get(bucket.index(), (None, ()))
        if known != identity:
            members = [self._by_id[key] for key in identity]
            _check_bucket(bucket, members)
            parts = [*self._parts(members)]
            self._buckets[bucket.index()] = identity, parts
        queue = self._comm.queue(flat.device)
        for part in parts:
            x, average = flat[part.elements] if parts[1:] else flat, part.average
            if divisor != self._comm.size:  # Under `join`, once some ranks have run out of input.
                average = self._lay_out(part.members, divisor)
            job = self._gradients.job(queue, average, part.meter, x, x)
            if self._owed:
                self._add_owed(part.members, x, divisor)
            handle = job.submit("ddp_all_reduce", None, True, [self.counters])

        def whole_bucket(done: torch.futures.Future[Any]) -> torch.Tensor:
            done.value()  # Jobs run in order, and one that fails makes all later ones fail.
            return flat

        return handle.work().get_future().then(whole_bucket)

    def _parts(self, members: Sequence[Named]) -> Iterator[_Part]:
        start = 0
        for run in _within_cap(members, self._bucket_bytes):
            end = start + sum(named.parameter.numel() for named in run)
            meter = Meter(self._errors, "grads", tuple(named.name for named in run))
            yield _Part(run, slice(start, end), self._lay_out(run), meter)
            start = end

    def _lay_out(
        self, members: Sequence[Named], divisor: int | None = None, by_rows: bool = False
    ) -> Exchange:
        comm, dtype = self._comm, members[0].parameter.dtype
        queue = comm.queue(members[0].parameter.device)
        network = comm.network(queue, self._nodes, self._gradients.within_nodes)
        divisions = self._by_rows if by_rows else self._divisions
        parts = shares.in_one_buffer([divisions[named] for named in members], comm.size)
        sums = Sums((dtype,), parse_op("avg", divisor or comm.size)[1])
        return comm.cache.get(
            (network, parts, sums),
            lambda: exchange.all_reduce(network, parts, [dtype], sums, dtype),
        )

    def _add_owed(self, members: Sequence[Named], flat: torch.Tensor, divisor: int) -> None:
        assert self._gradients.residuals
        scale = self._gradients.residuals._template._current_scale(flat.device)
        gradients = flat.split([named.parameter.numel() for named in members])
        for named, gradient in zip(members, gradients, strict=True):
            if named in self._owed:
                values, old_scale = (tensor.to(flat.device) for tensor in self._owed.pop(named))
                place = self._by_rows[named], self._nodes, self._comm.rank
                owed = saved_residuals.as_gradient(values, *place, divisor)
                gradient.add_(owed.mul_(scale / old_scale))

    def _uninstall(self) -> None:
        self._hook_state.hooks, self._owed = None, {}
        self._gradients.clear()

    @property
    def _keeps_state(self) -> bool:
        return self._gradients.keeps_state

    def _trainable_weights(self) -> dict[str, torch.Tensor]:
        return {named.name: named.parameter for named in _trainable(self._formats)}

    def _state(self) -> dict[str, Any]:
        state = self._gradients.state(self._lossy(), self._nodes.fingerprint)
        for named in self._balanced_with_residuals():
            saved = state["residuals"][named.name]
            entries = state.setdefault(saved_residuals.KEY, {})
            if owed := self._owed.get(named):
                saved.update(values=owed.values.clone(), loss_scale=owed.loss_scale.clone())
            else:
                length, division = self._lossy_of(named, True).elements, self._divisions[named]
                fitted = saved_residuals.fitted(saved["values"], length, division)
                saved["values"], entries[named.name] = fitted
        return state

    def _entries_new_to_the_default(self) -> Iterator[old_defaults.Path]:
        yield (saved_residuals.KEY,)
        for named, fmt in self._quantized.items():
            held = named.parameter
            if old_defaults.had_no_state(fmt, held.shape, held.dtype, self._comm.size):
                yield "residuals", named.name

    def _load(self, state: Mapping[str, Any]) -> None:
        lossy, saved = self._lossy(), dict(state.get("residuals", {}))
        entries, owing = dict(state.get(saved_residuals.KEY, {})), []
        for named in self._balanced_with_residuals():
            name, division = named.name, self._divisions[named]
            if name in saved and name in entries:
                found = saved[name], entries.pop(name), lossy[name].elements
                saved[name] = saved_residuals.restored(name, *found, division)
            elif name in saved:
                lossy[name] = self._lossy_of(named, by_rows=True)
                owing.append(named)
        if other := entries.keys() & saved.keys() & lossy.keys():
            raise ValueError(
                f"the residual of {min(other)!r} was saved for another division of its gradient "
                "among the ranks; do not load it"
            )
        state = {**state, "residuals": saved} if "residuals" in state else state
        self._gradients.loader(state, lossy, self._nodes.fingerprint)()
        if residuals := self._gradients.residuals:
            self._owed = {named: residuals._parked.pop(named.name) for named in owing}

    def _lossy(self) -> dict[str, Lossy]:
        return {named.name: self._lossy_of(named) for named in self._with_residuals()}

    def _lossy_of(self, named: Named, by_rows: bool = False) -> Lossy:
        return Lossy(self._lay_out([named], by_rows=by_rows), str(tuple(named.parameter.shape)))

    def _with_residuals(self) -> list[Named]:
        members = _trainable(self._quantized) if self._gradients.residuals else ()
        return [named for named in members if not self._divisions[named].format.is_exact]

    def _balanced_with_residuals(self) -> list[Named]:
        members = self._with_residuals()
        return [named for named in members if self._divisions[named] != self._by_rows[named]]


def _sum_of(network: Network, payload: Payload) -> Exchange:
    """The exchange that "auto" times for a bucket."""
    dtype, ranks = payload.dtype, network.size
    pairs = zip(payload.formats, payload.shapes, strict=True)
    divided = (shares.by_rows(fmt, shape, dtype, ranks) for fmt, shape in pairs)
    parts = shares.in_one_buffer(shares.balanced(divided, ranks), ranks)
    return exchange.all_reduce(network, parts, [dtype], Sums((dtype,), Scaling()), dtype)


def _within_cap(members: Sequence[Named], cap: int) -> Iterator[Sequence[Named]]:
    """A bucket's gradients, in runs that end as DDP's buckets do: once they have `cap` bytes.

    The first step's bucket holds the whole model. In runs it needs no more memory than later
    buckets, and equal layers share their exchanges. A bucket that DDP has capped stays whole.
    """
    sizes = [named.parameter.nbytes for named in members]
    is_capped, start, filled = sum(sizes) - max(sizes) < cap, 0, 0
    for end, nbytes in enumerate(sizes, 1):
        filled += nbytes
        if end == len(sizes) or (filled >= cap and not is_capped):
            yield members[start:end]
            start, filled = end, 0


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
