"""Runs torch.distributed's operators by the rules of torch's NCCL backend.

Collectives get their values from gloo. Point-to-point messages go through files, because gloo
would pair them by tag, and would block where the checker has to report a hang.
"""

import collections
import contextlib
import functools
import weakref
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from tests.cuda.checker import faults, graphs, host, memory, rendezvous, streams, syncs

_POINT_TO_POINT = {"send": "send", "recv_": "recv"}
_UNSUPPORTED = (torch.int16, torch.uint16, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


class Operation(NamedTuple):
    name: str
    peers: frozenset
    """The global ranks that NCCL connects this one to. Reductions and gathers count as rings."""


class Message(NamedTuple):
    verb: str
    tensor: torch.Tensor
    peer: int


class Work(dist.Work):
    """An operation on a stream of NCCL's. It keeps its tensors alive until someone waits."""

    def __init__(self, event=None, outputs=(), inputs=()):
        super().__init__()
        self.event, self._tensors = event, (list(outputs), inputs)
        _works.append(self)  # C++ cannot keep the Python half alive, and may wait at any time.

    def wait(self, timeout=None):
        if self.event is not None:
            self.event.wait()
        self._tensors = ([], [])
        return True

    def is_completed(self):
        return True

    def get_future(self):
        # Its readers are in C++, out of sight: take it that they wait.
        future = torch.futures.Future()
        future.set_result(self._tensors[0])
        self.wait()
        return future


class Communicator:
    def __init__(self, group):
        self.rank = group.rank()
        self.ranks = _global_ranks(group)
        self.name = f"group {group.group_name} of ranks {self.ranks}"
        self.is_created = False
        self._streams = collections.defaultdict(streams.Stream)
        self._backlog = {}

    def enqueue(self, reads, writes, is_async, pair=None):
        """Returns the stream that the operation runs on."""
        stream = streams.current()
        if is_async:
            caller, stream = stream, self._streams[pair]
            stream.wait_stream(caller)
        # A communicator is one queue. That delays the host, but no data race may depend on it.
        stream.follow({syncs.BACKLOG: self._backlog.get(pair, 0)})
        self._backlog[pair] = stream.clock.get(syncs.BACKLOG, 0)
        here = faults.place()
        with streams.use(stream):
            for verb, tensors in (("read", reads), ("write", writes)):
                for tensor in tensors:
                    if tensor.dtype in _UNSUPPORTED or not _is_dense(tensor):
                        faults.refuse(
                            "unsupported",
                            f"NCCL takes no {tensor.dtype} with strides {tensor.stride()}, "
                            f"at {faults.show(here)}",
                        )
                    memory.touch(tensor, verb, here)
        return stream

    def create(self):
        """The first collective or batch creates the communicator, which takes all ranks."""
        if not self.is_created:
            self.meet("the first operation", None)
            self.is_created = True

    def meet(self, name, details):
        """Wait for all ranks' next collective, and return the `details` that each gave."""
        meeting = _sessions[-1].meeting()
        key = meeting.next_key(self.name)
        needs = [(rank, key) for rank in self.ranks]
        offers = meeting.meet(f"{name} of {self.name}", {key: [name, details]}, needs)
        if any(other != name for other, _ in offers):
            names = [other for other, _ in offers]
            meeting.refuse(f"{self.name} issue {names}, at {faults.show(faults.place())}")
        return [details for _, details in offers]


class Session:
    def __init__(self, name):
        self._name, self._meeting = name, None
        self.batch = None

    def meeting(self):
        self._meeting = self._meeting or rendezvous.Rendezvous(self._name)
        return self._meeting


_communicators = weakref.WeakKeyDictionary()
_sessions = []
_works = []
_recorders = []


@contextlib.contextmanager
def session(name):
    """All ranks must leave it together, with none still waiting for another."""
    _sessions.append(current := Session(name))
    try:
        yield
        if rendezvous.has_job():
            current.meeting().end()
    finally:
        _sessions.pop()
        if rendezvous.has_job():
            current.meeting().leave("no operation, having failed")
            current.meeting().close()


def meeting():
    return _sessions[-1].meeting()


@contextlib.contextmanager
def operations():
    """Yields a list that gets an `Operation` for each collective, batch, send and receive."""
    _recorders.append([])
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


def call(op, args, kwargs):
    given = dict(zip(_argument_names(op), args, strict=False)) | kwargs
    name = op._schema.name.removeprefix("c10d::")
    tensors = _tensors(args)
    if name in ("check_for_nan", "monitored_barrier_") or not all(map(memory.is_tracked, tensors)):
        return op(*args, **kwargs)
    group = dist.ProcessGroup.unbox(given["process_group"])
    if group._get_backend_name() == "fake" or not rendezvous.has_job():
        return op(*args, **kwargs)
    if group not in _communicators:
        _communicators[group] = Communicator(group)
    comm = _communicators[group]
    if name != "barrier" and any(map(host.holds, tensors)):
        host.refuse_from_library("NCCL gets a tensor of the host")
    if name == "recv_any_source_":
        faults.refuse("unsupported", "NCCL cannot receive from any source")
    if name not in _POINT_TO_POINT:
        with graphs.as_one_call(_replay_collective, op, args, kwargs):
            return _collective(comm, op, name.strip("_"), given)
    message = Message(_POINT_TO_POINT[name], tensors[0], args[2])
    if _sessions[-1].batch is None:
        return Work(_exchange(comm, [message], is_batch=False)).boxed()
    _sessions[-1].batch.append((comm, message))
    return Work().boxed()


def batch_isend_irecv(original, p2p_ops):
    if not _sessions:
        return original(p2p_ops)
    batch = _sessions[-1].batch = []
    try:
        works = original(p2p_ops)
    finally:
        _sessions[-1].batch = None
    if not batch:
        return works
    with _disable_current_modes():
        return [Work(_exchange(batch[0][0], [message for _, message in batch], is_batch=True))]


def create_subgroup(original, parent, device, name, rank, global_ranks, ctas):
    """Building a communicator blocks the host until all its members build it."""
    is_known = parent in dist.distributed_c10d._world.pg_map  # Or its ranks are not global ones.
    if _sessions and rendezvous.has_job() and is_known and parent._get_backend_name() != "fake":
        key = meeting().next_key(f"building {name} of group {parent.group_name}")
        meeting().meet(key, {key: 0}, [(member, key) for member in global_ranks])
    return original(parent, device, name, rank, global_ranks, ctas)


def _replay_collective(op, args, kwargs):
    result = op(*args, **kwargs)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def _replay_exchange(comm, messages, is_batch):
    with _disable_current_modes():
        _exchange(comm, messages, is_batch).wait()


def _collective(comm, op, name, given):
    first, *rest = given.values()
    outputs, inputs = ([], []) if name == "barrier" else (_tensors(first), _tensors(rest))
    is_root = given.get("root_rank") == comm.rank
    is_async = given.get("async_op", True)
    comm.create()
    _check_sizes(comm, name, given, outputs, inputs)
    reads, writes = (outputs, []) if name == "broadcast" and is_root else (inputs, outputs)
    stream = comm.enqueue(reads, writes, is_async)
    if name == "barrier":
        streams.host_waits(stream, "barrier")
    # An all-to-all posts its empty splits too.
    shifts = range(len(comm.ranks)) if name.startswith("alltoall") else (-1, 1)
    _record(comm, name, [(comm.rank + shift) % len(comm.ranks) for shift in shifts])

    # gloo gets copies: its threads would keep the tensors alive for a while, and hide early frees.
    copies = {name: _cloned(value) for name, value in given.items()}
    result = op(**copies)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for tensor, copy in zip(writes, _tensors(next(iter(copies.values()))), strict=False):
        tensor.copy_(copy)
    work = (Work(stream.record_event(), outputs, inputs) if is_async else Work()).boxed()
    return (first, work) if isinstance(result, tuple) else work


def _check_sizes(comm, name, given, outputs, inputs):
    if name.startswith("alltoall"):
        sent = _split_bytes(comm, inputs, given.get("input_split_sizes"))
        expected = _split_bytes(comm, outputs, given.get("output_split_sizes"))
        sizes = comm.meet(name, [sent, expected])
        sent, expected = zip(*sizes, strict=True)
        match = np.array_equal(sent, np.transpose(expected))
    else:
        # Only the root of a gather has outputs, and only that of a scatter has inputs.
        tensors = inputs if name == "gather" else outputs
        sizes = comm.meet(name, [given.get("root_rank"), [each.nbytes for each in tensors]])
        match = all(each == sizes[0] for each in sizes)
    if not match:
        where = faults.show(faults.place())
        _sessions[-1].meeting().refuse(f"{name} has roots or sizes {sizes}, at {where}")


def _split_bytes(comm, tensors, splits):
    size = len(comm.ranks)
    if len(tensors) == size:
        return [each.nbytes for each in tensors]
    splits = splits or [1] * size
    return [tensors[0].nbytes * split // max(sum(splits), 1) for split in splits]


def _exchange(comm, messages, is_batch):
    """One batch, or one message by itself. Returns the event of its end."""
    graphs.record(_replay_exchange, comm, messages, is_batch)
    if is_batch:
        comm.create()
    meeting, me = _sessions[-1].meeting(), comm.ranks[comm.rank]
    offers, needs, paths = {}, [], []
    for verb, tensor, peer in messages:
        other = comm.ranks[peer]
        route = f"{me} to {other}" if verb == "send" else f"{other} to {me}"
        key = meeting.next_key(f"{verb} {comm.name}, {route},").removeprefix(verb)
        offers[verb + key] = f"{tensor.nbytes} bytes {'in a batch' if is_batch else 'unbatched'}"
        needs.append((other, ("recv" if verb == "send" else "send") + key))
        paths.append(meeting.folder / key)
        if verb == "send":
            paths[-1].write_bytes(_as_bytes(tensor.clone()).numpy())
    title = " and ".join(f"{verb}({comm.ranks[peer]})" for verb, _, peer in messages)
    answers = meeting.meet(f"a batch of {title}" if is_batch else title, offers, needs)
    for mine, theirs in zip(offers.values(), answers, strict=True):
        # An unbatched message may use a communicator of the pair's own, which a batch never does.
        if mine != theirs:
            meeting.refuse(f"{title}: {mine} meet {theirs}, at {faults.show(faults.place())}")

    reads, writes = ([m.tensor for m in messages if m.verb == verb] for verb in ("send", "recv"))
    stream = comm.enqueue(reads, writes, True, pair=None if is_batch else messages[0].peer)
    for (verb, tensor, _), path in zip(messages, paths, strict=True):
        if not is_batch:  # From torch 2.15, a batch leaves that to its caller.
            memory.record_stream(tensor, stream)
        if verb == "recv":
            _as_bytes(tensor).copy_(torch.from_numpy(np.fromfile(path, np.uint8)))
            path.unlink()
    _record(comm, "batch" if is_batch else messages[0].verb, [each.peer for each in messages])
    return stream.record_event()


def _record(comm, name, peers):
    for seen in _recorders:
        seen.append(Operation(name, frozenset(comm.ranks[p] for p in peers if p != comm.rank)))


def _global_ranks(group):
    try:
        return dist.get_process_group_ranks(group)
    except KeyError:  # Built by hand, so torch does not know.
        store = dist.PrefixStore("stream checker", group.get_group_store())
        store.set(str(group.rank()), str(dist.get_rank()))
        return [int(store.get(str(rank))) for rank in range(group.size())]


@functools.cache
def _argument_names(op):
    return [each.name for each in op._schema.arguments]


def _tensors(nested):
    if type(nested) in (list, tuple):
        return [tensor for item in nested for tensor in _tensors(item)]
    return [nested] if issubclass(type(nested), torch.Tensor) else []


def _cloned(nested):
    if type(nested) is list:
        return [_cloned(item) for item in nested]
    return nested.clone() if issubclass(type(nested), torch.Tensor) else nested


def _is_dense(tensor):
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _as_bytes(tensor):
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
