"""What the library keeps about each of the user's process groups."""

import functools
import os
import weakref
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _streams, _text, _torch_private
from fp8comm.exchange import Network, Topology
from fp8comm.formats import Format
from fp8comm.runtime import nodes
from fp8comm.runtime.cache import Cache
from fp8comm.runtime.control import Call, agreeing
from fp8comm.runtime.health import Health
from fp8comm.runtime.peer_memory import PeerMemory, setting
from fp8comm.runtime.queues import PeerQueue, Queue, StreamQueue, WorkerQueue
from fp8comm.transport import CollectiveTransport, GlooTransport, Subgroups

CPU = torch.device("cpu")


class Holdings(NamedTuple):
    """What a communicator had at one time, so that it can give back what came later."""

    layouts: set[Hashable]
    subgroups: set[Hashable]
    mapped_queues: list[Queue]


class Communicator:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self.rank, self.size = group.rank(), group.size()
        self.global_ranks, self.backends = _torch_private.group_members(group)
        self.cache, self.health = Cache(), Health()
        self.prefers_collectives = False
        """Whether CPU tensors use `CollectiveTransport`, as on NCCL, and not gloo's sends."""
        self.detected: Topology | None = None
        """Set by `detect_topology` alone, which all ranks call together."""
        self.agreements = 0
        """How often the ranks have compared calls, which is equal on all of them."""
        self._gpu: torch.device | None = group.bound_device_id
        self._queues: dict[Hashable, Queue] = {}
        self._warned: set[str] = set()
        self._subgroups = Subgroups(group, self.global_ranks)
        if self.backends.get("cpu") == "gloo":
            self.health.disconnects.append(GlooTransport(group, CPU, times_out=True).disconnect)
            self.health.disconnects.append(self._subgroups.disconnect)
            # Torch's debug check counts a worker's sends, which ranks make at different times.
            self.prefers_collectives = _torch_private.compares_calls(group)

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    @property
    def control_device(self) -> torch.device:
        """The device for frames. It must not depend on a call's arguments, which may be bad."""
        return self.device_of_type("cpu" if "cpu" in self.backends else "cuda")

    def device_of_type(self, kind: str | None) -> torch.device:
        """This rank's device of that type, for data whose device no argument gives."""
        if kind != "cuda":
            return CPU
        return self._gpu or torch.device("cuda", torch.cuda.current_device())

    def adopt(self, model_device: torch.device) -> None:
        """Take the model's GPU as this rank's, since it may not be the current device."""
        if self._gpu is None and model_device.type == "cuda" and model_device.index is not None:
            self._gpu = model_device

    def check_device(self, device: torch.device) -> None:
        if device.type not in self.backends or device.type not in ("cpu", "cuda"):
            config = ",".join(map(":".join, self.backends.items()))
            raise ValueError(f"the group's backend ({config}) cannot move a tensor on {device}")

    def has_pairs(self, device: torch.device) -> bool:
        """gloo cannot send CUDA tensors point to point."""
        return device.type != "cuda" or self.backends["cuda"] != "gloo"

    def group_rank(self, global_rank: object, name: str) -> int:
        if type(global_rank) is not int or global_rank not in self.global_ranks:
            raise ValueError(f"{name} must be the global rank of a member, but is {global_rank!r}")
        return self.global_ranks.index(global_rank)

    def queue(self, device: torch.device, peers: Hashable = None) -> Queue:
        """The collectives' queue; or with `peers`, that of the sends and receives so named."""
        has_streams = _streams.has_streams(device)
        key = (device, peers, has_streams, self.prefers_collectives)
        if key not in self._queues:
            self._queues[key] = queue = self._new_queue(device, peers is not None, has_streams)
            if peers is None and self._may_map(device, has_streams):
                queue.peer_memory = PeerMemory(queue.transport, self.global_ranks)
                self.health.disconnects.append(queue.peer_memory.hang_up)
                weakref.finalize(self.group, queue.peer_memory.close).atexit = False
        return self._queues[key]

    def network(
        self, queue: Queue, topology: Topology, within_nodes: Format | None = None
    ) -> Network:
        transport, near = queue.transport, within_nodes if topology.has_two_levels else None
        return Network(self.rank, topology, transport.chunk_bytes, transport.has_collectives, near)

    def connect(self, device: torch.device, topology: Topology) -> None:
        """Make the subgroups that sums take, so that no step has to. All ranks must call it."""
        queue, network = self.queue(device), Network(self.rank, topology)
        if not (queue.transport.has_collectives and self.delivers(device)):
            return
        hops = [network.counterparts] if topology.has_two_levels else []
        if not queue.peer_memory or queue.peer_memory.obstacle:
            hops.insert(0, network.node)
        for members in filter(None, map(network.subgroup, hops)):
            if len(members.ranks) > 1:
                queue.run(functools.partial(self._subgroups.get, members, device))

    def holdings(self) -> Holdings:
        queues = self._queues.values()
        mapped = [queue for queue in queues if queue.peer_memory and queue.peer_memory.serves_jobs]
        return Holdings(self.cache.keys(), self._subgroups.keys(), mapped)

    def close_subgroups(self, earlier: Holdings) -> None:
        """Destroy those made since. All ranks call it, once their jobs have finished."""
        self._subgroups.close(earlier.subgroups)

    def free_buffers(self, earlier: Holdings) -> None:
        """Free the layouts and memory taken since. All ranks call it, as `close_subgroups`."""
        self.cache.keep_only(earlier.layouts)
        for queue in self._queues.values():
            queue.transport.free_scratch()
            if queue.peer_memory and queue not in earlier.mapped_queues:
                queue.peer_memory.unmap_jobs()

    def assumed_topology(self) -> Topology:
        """The topology for calls that exchange no descriptors."""
        return self.detected or self._by_global_rank(nodes.ranks_per_node_override())

    def may_span_unseen_nodes(self) -> bool:
        if self.detected is not None or nodes.ranks_per_node_override():
            return False
        launched = os.environ.get("LOCAL_WORLD_SIZE", "")  # Set by torchrun.
        return launched.isdecimal() and self._by_global_rank(int(launched)).has_two_levels

    def delivers(self, device: torch.device) -> bool:
        """False on torch's `fake` backend, where nothing arrives."""
        return self.backends.get(device.type) != "fake"

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _text.warn(message)

    def _new_queue(self, device: torch.device, is_for_peers: bool, has_streams: bool) -> Queue:
        group = self.group
        if not has_streams and self.backends.get(device.type) == "gloo":
            gloo = GlooTransport(group, device, times_out=not is_for_peers)
            if is_for_peers:
                return PeerQueue(gloo, self.health, _torch_private.timeout(group, device))
            if not self.prefers_collectives:
                return WorkerQueue(gloo, self.health)
        kind = StreamQueue if has_streams else Queue
        has_pairs, delivers = self.has_pairs(device), self.delivers(device)
        transport = CollectiveTransport(group, device, self._subgroups, has_pairs, delivers)
        return kind(transport, self.health)

    def _may_map(self, device: torch.device, has_streams: bool) -> bool:
        """Whether to try peer memory. A CPU rank that has it off must still tell the others."""
        is_real = self.backends.get(device.type) in ("gloo", "nccl")
        return is_real and self.size > 1 and not (has_streams and setting() in ("", "0"))

    def _by_global_rank(self, per_node: int | None) -> Topology:
        labels = (rank // per_node if per_node else 0 for rank in self.global_ranks)
        return self.cache.get(("nodes", per_node), lambda: Topology(list(labels)))


_communicators = weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator]()


def communicator(group: dist.ProcessGroup | None) -> Communicator:
    group = process_group(group)
    found = _communicators.get(group)
    if found is None:
        inner = getattr(group, "_fp8comm_inner", None)  # A `QuantizedGroup` has one.
        found = _communicators[group] = communicator(inner) if inner else Communicator(group)
    return found


def detect_topology(group: dist.ProcessGroup | None = None) -> Topology:
    """Find out which ranks share a node, for later calls with `agree=False`. All ranks call it.

    Args:
        group: The process group; by default the world.

    Returns:
        The group's ranks by node, as `.nodes`.
    """
    with agreeing(comm := communicator(group), "detect_topology") as ranks:
        comm.detected = ranks.agree(Call(ranks.operation)).topology
    return comm.detected


def agreement_counts() -> Mapping[dist.ProcessGroup, int]:
    """Each group's `agreements` as of now."""
    counts = {group: comm.agreements for group, comm in _communicators.items()}
    return weakref.WeakKeyDictionary(counts)


def process_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if group is None:
        group = dist.group.WORLD
    if isinstance(group, dist.ProcessGroup):
        return group
    if not dist.is_initialized():
        raise RuntimeError(
            "there is no process group: call torch.distributed.init_process_group() first"
        )
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group it passed")
    raise TypeError(f"group must be a ProcessGroup or None, but is {type(group).__name__}")
