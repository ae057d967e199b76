"""What the library keeps about each of the user's process groups. It creates none itself."""

import functools
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fp8comm import _streams, _text
from fp8comm.collectives import topology
from fp8comm.collectives.lanes import Lane, StreamLane, ThreadLane
from fp8comm.collectives.topology import Topology
from fp8comm.collectives.transport import Transport

T = TypeVar("T")
CPU = torch.device("cpu")


class Seat(NamedTuple):
    """All that a rank's side of an exchange depends on, besides the messages."""

    rank: int
    topology: Topology
    direct: bool


class Communicator:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self.rank, self.size = group.rank(), group.size()
        self.global_ranks = dist.get_process_group_ranks(group)
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.cpu_is_direct = self.backends.get("cpu") == "gloo"
        self.detected: Topology | None = None
        """Set by `detect_topology` alone, which all ranks call together."""
        self.ready_for_rings: set[torch.device] = set()
        self._lanes: dict[Hashable, Lane] = {}
        self._warned: set[str] = set()
        self._boxes: Callable[[Hashable], list[Any]] = functools.lru_cache(256)(lambda _: [])

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    @property
    def control_device(self) -> torch.device:
        """Where descriptors travel. It must not depend on an argument, which may be wrong."""
        return self.device_of_type("cpu" if "cpu" in self.backends else "cuda")

    def device_of_type(self, kind: str | None) -> torch.device:
        """For data that no argument places. `device_id=` binds a GPU without making it current."""
        if kind != "cuda":
            return CPU
        return self.group.bound_device_id or torch.device("cuda", torch.cuda.current_device())

    def check_device(self, device: torch.device) -> None:
        if device.type not in self.backends or device.type not in ("cpu", "cuda"):
            config = dist.get_backend_config(self.group)
            raise ValueError(f"the group's backend ({config}) cannot move a tensor on {device}")

    def check_point_to_point(self, device: torch.device, remedy: str = "use NCCL") -> None:
        if device.type == "cuda" and self.backends["cuda"] == "gloo":
            raise ValueError(f"gloo cannot send CUDA tensors point to point; {remedy}")

    def group_rank(self, global_rank: object, name: str) -> int:
        if type(global_rank) is not int or global_rank not in self.global_ranks:
            raise ValueError(f"{name} must be the global rank of a member, but is {global_rank!r}")
        return self.global_ranks.index(global_rank)

    def is_direct(self, device: torch.device) -> bool:
        return self.cpu_is_direct and not _streams.has_streams(device)

    def seat(self, nodes: Topology, device: torch.device) -> Seat:
        return Seat(self.rank, nodes, self.is_direct(device))

    def transport(self, device: torch.device) -> Transport:
        return Transport(self.group, self.rank, self.size, self.is_direct(device))

    def lane(self, device: torch.device, name: Hashable = "collectives") -> Lane:
        key = (device, name, self.is_direct(device))
        if key not in self._lanes:
            if _streams.has_streams(device):
                self._lanes[key] = StreamLane(device)
            else:
                self._lanes[key] = ThreadLane() if self.is_direct(device) else Lane()
        return self._lanes[key]

    def remember(self, key: Hashable, build: Callable[[], T]) -> T:
        """Cache a pure computation. Never one that communicates: ranks miss at different times."""
        box = self._boxes(key)
        if not box:
            box.append(build())
        return box[0]

    def assumed_topology(self) -> Topology:
        """The topology for calls that exchange no descriptors."""
        if self.detected is not None:
            return self.detected
        return self._by_global_rank(topology.ranks_per_node_override())

    def may_span_unseen_nodes(self) -> bool:
        if self.detected is not None or topology.ranks_per_node_override():
            return False
        launched = os.environ.get("LOCAL_WORLD_SIZE", "")  # Set by torchrun.
        return launched.isdecimal() and self._by_global_rank(int(launched)).has_two_levels

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _text.warn(message)

    def _by_global_rank(self, per_node: int | None) -> Topology:
        labels = (rank // per_node if per_node else 0 for rank in self.global_ranks)
        return self.remember(("nodes", per_node), lambda: Topology(list(labels)))


_communicators = weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator]()


def communicator(group: dist.ProcessGroup | None) -> Communicator:
    group = process_group(group)
    found = _communicators.get(group)
    if found is None:
        found = _communicators[group] = Communicator(group)
    return found


def process_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError(
            "there is no process group: call torch.distributed.init_process_group() first"
        )
    if group is None:
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group it passed")
        raise TypeError(f"group must be a ProcessGroup or None, but is {type(group).__name__}")
    return group
