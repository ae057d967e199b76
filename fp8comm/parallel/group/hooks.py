"""The hooks of a framework that calls torch.distributed itself, and gets `QuantizedGroup`s."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm.exchange import Exchange, Network, Scaling
from fp8comm.formats import Format, FormatLike, ceil_div
from fp8comm.parallel import registration
from fp8comm.parallel.choosing import Choice, Link, Payload, rehearse
from fp8comm.parallel.group import flat
from fp8comm.parallel.group.group import MIN_BYTES, QuantizedGroup
from fp8comm.parallel.handle import Hooks, Row
from fp8comm.parallel.selection import spelled
from fp8comm.parallel.trial import DEFAULT_STEPS, Trial
from fp8comm.runtime import Meter, agreeing, communicator


class Channel(NamedTuple):
    """The collectives by which a framework sends one kind of tensor on one group."""

    name: str
    side: str
    """One of "weights", "grads" and "replicas"."""
    group: dist.ProcessGroup
    operations: tuple[str, ...]
    """As `QuantizedGroup` names them. The first is the usual one, which is timed."""
    sizes: Sequence[int]
    """The elements in each call of one pass over the model, with all ranks' shares."""
    dtype: torch.dtype

    def payloads(self, fmt: Format) -> list[Payload]:
        """Those of its calls that are large enough to be quantized."""
        dtype, ranks = self.dtype, self.group.size()
        large = (size for size in self.sizes if size * dtype.itemsize >= MIN_BYTES)
        return [Payload((fmt,), ((ceil_div(size, ranks),),), dtype, dtype, ranks) for size in large]

    def lay_out(self, network: Network, payload: Payload) -> Exchange:
        """The exchange that "auto" times for one of its payloads."""
        operation, (fmt,) = self.operations[0], payload.formats
        whole = flat.Flat(tuple(payload.sizes) * network.size, self.dtype)
        if operation == "all_gather":
            return flat.all_gather(network, fmt, [whole])
        if operation == "all_to_all":
            return flat.all_to_all(network, fmt, whole, whole, MIN_BYTES)
        return getattr(flat, operation)(network, fmt, [whole], Scaling())


def buckets(elements: int, limit: int) -> list[int]:
    """The sizes of the calls that send this many elements, at most `limit` at a time."""
    count = ceil_div(elements, max(limit, 1))
    return [ceil_div(elements, count)] * count if count else []


class GroupHooks(Hooks):
    """Its table has a row for each link, with the bytes that this rank has sent on it so far.

    Args:
        asked: The user's format, "auto" or None for each side, and for "within_nodes".
        call: The user's call, with {} for those arguments.
    """

    _subject = "link"

    def __init__(self, asked: Mapping[str, FormatLike | None], call: str) -> None:
        super().__init__()
        self._asked, self._call = asked, call
        self._made: list[Choice] = []
        """Not `_choice`, which a saved state may change: a framework keeps the groups it got."""
        self._links: list[tuple[Channel, Format | None, QuantizedGroup | None]] = []
        self._undo = contextlib.ExitStack()

    def rows(self) -> list[Row]:
        rows = []
        for channel, fmt, group in self._links:
            sent = (group.counters.plain_bytes, group.counters.bytes_sent) if group else ()
            rows.append(Row(channel.name, channel.side, fmt, *sent))
        return rows

    def choices(self) -> dict[str, Format | None]:
        return {key: self._made[0].formats[key] for key in self._asked} if self._made else {}

    def trial(self, optimizer: Any, steps: int = DEFAULT_STEPS) -> Trial:
        """Counts the calls of a framework's `step`, each of which may step several of torch's."""
        if not (stock := getattr(optimizer, "step", None)):
            return super().trial(optimizer, steps)  # Which refuses it, on all ranks.
        trial = super().trial(counter := torch.optim.SGD([torch.empty(0)]), steps)

        @functools.wraps(stock)
        def step(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            if trial.is_running:
                counter.step()
            return result

        self._replace(optimizer, "step", step)
        return trial

    def _hint(self) -> str:
        return "\n".join(filter(None, map(str, self._made)))

    def _groups_for(
        self,
        channels: Sequence[Channel],
        mesh: Sequence[dist.ProcessGroup],
        device: torch.device,
        names: Sequence[str],
    ) -> list[dist.ProcessGroup]:
        """Choose formats, and return the group to use for each channel. All of `mesh` calls it.

        The product of the groups in `mesh` holds all the channels' ranks, which choose alike.
        `names` are those of the model's parameters.
        """
        grid = [communicator(group) for group in mesh]
        shared = [communicator(channel.group) for channel in channels if channel.group.size() > 1]
        comms = list(dict.fromkeys([*grid, *shared]))
        with agreeing(comms, "register") as ranks:
            choice = Choice(self._asked, (), comms, device, self._call)
            settings = {side: spelled(fmt) for side, fmt in choice.formats.items()}
            settings |= {
                **choice.settings,
                "links": str([(c.name, c.operations) for c in channels]),
            }
            found = registration.agree(ranks, settings, [{}] * len(comms))
        topologies, links = dict(zip(comms, found, strict=True)), []
        for channel in channels:
            if (fmt := choice.formats[channel.side]) and channel.group.size() > 1:
                comm, operation = communicator(channel.group), channel.operations[0]
                nodes, payloads = topologies[comm], channel.payloads(fmt)
                runs = functools.partial(rehearse, operation, channel.lay_out, comm, nodes, device)
                links.append(Link(channel.side, comm, nodes, grid, device, payloads, runs))
        choice.measure(links, names)
        self._made.append(choice)
        self._groups = self._groups or list(mesh)  # It may have been made before the world was.
        return [self._group_for(channel, choice.formats) for channel in channels]

    def _group_for(
        self, channel: Channel, formats: Mapping[str, Format | None]
    ) -> dist.ProcessGroup:
        if channel.group.size() == 1:
            return channel.group
        group = None
        if fmt := formats[channel.side]:
            near = None if channel.side == "weights" else formats["within_nodes"]
            operations: dict[str, Any] = dict.fromkeys(channel.operations, fmt)
            group = QuantizedGroup(channel.group, **operations, within_nodes=near, during="always")
            group._totals.append(self.counters)
            group._meter = Meter(self._errors, channel.side, [channel.name])
            group._switch(self.active)
        self._links.append((channel, fmt, group))
        return group or channel.group

    def _quantized_groups(self) -> list[QuantizedGroup]:
        return [group for _, _, group in self._links if group]

    def _switched(self) -> None:
        for group in self._quantized_groups():
            group._switch(self.active)

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        """Set one of the framework's attributes, until the hooks are removed."""
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def _uninstall(self) -> None:
        self._undo.close()
