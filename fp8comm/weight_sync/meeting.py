"""Joins a trainer and an engine that share no world, in a group of their own.

The first sender hosts a store. Each member adds itself to a list there. Whoever completes the list,
finds a fault in it or tires of waiting writes the *verdict*, and the first verdict holds for all.
"""

import contextlib
import json
import os
import secrets
import socket
import time
import urllib.parse
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import runtime
from fp8comm._torch_private import subgroups
from fp8comm.runtime import MismatchError

_PRESENT, _VERDICT, _MEETINGS = "present", "verdict", "meetings"
_ERRORS = {kind.__name__: kind for kind in (MismatchError, TimeoutError, RuntimeError)}
_MAX_PAUSE, _CONNECT_SECONDS = 0.05, 30
_MAX_MEMBERS = 1 << 16

_hosted: dict[tuple[int, str, int], tuple[dist.TCPStore, str]] = {}
"""Stores by process, host and port. They stay, so that receivers can wait for the next meeting."""

Side = Literal["sender", "receiver"]


class Member(NamedTuple):
    """What one process says of itself and of the meeting."""

    side: str
    rank: int
    senders: int
    receivers: int
    backend: str = "gloo"


class Meeting:
    """What `meet` returns: the arguments of `push` and `pull`. A `with` block closes it.

    Attributes:
        group: A process group of all senders and receivers.
        senders: The senders' ranks in it, for `pull`.
        receivers: The receivers' ranks in it, for `push`.
    """

    def __init__(self, group: dist.ProcessGroup, senders: int) -> None:
        self.group = group
        self.senders, self.receivers = list(range(senders)), list(range(senders, group.size()))

    def close(self) -> None:
        """Hang up, so that peers which wait for this process fail at once."""
        runtime.communicator(self.group).health.abandon(RuntimeError("its meeting was closed"))
        self.group.abort()

    def __enter__(self) -> "Meeting":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Venue:
    """A connection to the store at `address`, where meetings are held under different names."""

    def __init__(self, address: str, timeout: float, hosts: bool = False) -> None:
        host, port = _split(address, hosts)
        check_timeout(timeout)
        self.timeout, self.hosts = timeout, hosts
        if hosts:
            self.store, self._own_host = _listen(host, port)
        else:
            self._own_host, patience = _reach(host, port, timeout), timedelta(seconds=timeout)
            self.store = dist.TCPStore(host, port, timeout=patience)
        self.address = f"[{host}]:{self.store.port}" if ":" in host else f"{host}:{self.store.port}"

    @classmethod
    def already_at(cls, address: str, timeout: float) -> "Venue":
        """Connect to a store that is known to be open, so that a wrong address fails soon."""
        venue = cls(address, min(timeout, _CONNECT_SECONDS))
        venue.timeout = timeout
        return venue

    def attend(self, name: str, member: Member) -> None:
        """Wait for all members. Either all of them return, or all raise."""
        store, token = dist.PrefixStore(name, self.store), secrets.token_hex(8)
        try:
            store.append(_PRESENT, json.dumps([token, member]) + "\n")  # type: ignore[attr-defined]
            present = self._present(store)
            earlier = list(present.values())[: list(present).index(token) + 1]
            if fault := _fault(earlier):
                self.call_off(name, MismatchError(fault))
                raise MismatchError(fault)  # Even if the others have met without this one.
            if len(earlier) == member.senders + member.receivers:
                store.compare_set(_VERDICT, "", "null")
            if not _wait_for(lambda: store.check([_VERDICT]), self.timeout):
                self.call_off(name, self._absent(member, list(self._present(store).values())))
            verdict = json.loads(store.get(_VERDICT))
        except dist.DistError as error:
            raise ConnectionError(f"sender 0 has left the meeting at {self.address}") from error
        except KeyboardInterrupt:
            self.call_off(name, RuntimeError(f"{member.side} {member.rank} was interrupted"))
            raise
        if verdict:
            raise _ERRORS.get(verdict[0], RuntimeError)(verdict[1])

    def call_off(self, name: str, error: BaseException) -> None:
        """Make all who attend raise, unless they have met already."""
        with contextlib.suppress(dist.DistError):
            verdict = json.dumps([type(error).__name__, str(error)])
            self.store.compare_set(f"{name}/{_VERDICT}", "", verdict)

    def forget(self, name: str) -> None:
        for key in (_PRESENT, _VERDICT):
            self.store.delete_key(f"{name}/{key}")

    def connect(self, name: str, member: Member, device: torch.device | None = None) -> Meeting:
        """Build the group of those who have attended. They all call this."""
        rank = member.rank + (member.senders if member.side == "receiver" else 0)
        group = subgroups.create_alone(
            dist.PrefixStore(f"{name}/group", self.store),
            rank,
            member.senders + member.receivers,
            self._own_host,
            device,
            timedelta(seconds=self.timeout),
        )
        return Meeting(group, member.senders)

    def _present(self, store: dist.Store) -> dict[str, Member]:
        rows = map(json.loads, store.get(_PRESENT).splitlines())
        return {token: Member(*fields) for token, fields in rows}

    def _absent(self, member: Member, present: Sequence[Member]) -> TimeoutError:
        seen, counts = {x[:2] for x in present}, (member.senders, member.receivers)
        absent = [
            f"{side} {rank}"
            for side, count in zip(("sender", "receiver"), counts, strict=True)
            for rank in range(count)
            if (side, rank) not in seen
        ]
        more = f" and {len(absent) - 8} more" if len(absent) > 8 else ""
        return TimeoutError(
            f"{', '.join(absent[:8])}{more} did not come to {self.address} within "
            f"{self.timeout:g} s; check {_counts(member)}, or raise timeout="
        )


def meet(
    address: str,
    side: Side,
    rank: int = 0,
    *,
    senders: int = 1,
    receivers: int = 1,
    device: torch.device | str | None = None,
    timeout: float = 1800.0,
) -> Meeting:
    """Join a trainer and an engine for `push` and `pull`. They need no common world.

    Every sender and receiver calls it, in any order. After one has failed or restarted, all call it
    again. Nothing is authenticated or encrypted, so the address must be on a trusted network.

    Args:
        address: "host:port" on the machine of sender 0, which listens there until it exits.
        side: "sender" or "receiver".
        rank: This process's number on its side, from 0.
        senders, receivers: How many processes each side has, up to 65,536 together.
        device: This process's GPU, to send by NCCL; no two may share one. By default gloo sends,
            through the host.
        timeout: Seconds to wait for the others, here and in each `push` and `pull`.

    Raises:
        MismatchError: If two processes disagree on the counts or the backend, or have one rank.
        TimeoutError: Naming those that did not come.
    """
    gpu = None if device is None or torch.device(device).type == "cpu" else torch.device(device)
    member = Member(side, rank, senders, receivers, "nccl" if gpu else "gloo")
    _check_member(member, gpu)
    _split(address, False)
    if member[:2] == ("sender", 0):
        venue = Venue(address, timeout, hosts=True)
        name = str(venue.store.add(_MEETINGS, 1))
    else:
        venue, name = _next_meeting(address, timeout)
    try:
        venue.attend(name, member)
    except Exception:
        if venue.hosts:  # The others need this process to read the verdict.
            time.sleep(4 * _MAX_PAUSE)
        raise
    return venue.connect(name, member, gpu)


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout <= 1e9:
        raise ValueError(f"timeout is a positive number of seconds, but got {timeout!r}")


def _check_member(member: Member, gpu: torch.device | None) -> None:
    side, rank, senders, receivers, _ = member
    if side not in ("sender", "receiver"):
        raise ValueError(f'side is "sender" or "receiver", but got {side!r}')
    if any(type(n) is not int or n < 1 for n in member[2:4]) or senders + receivers > _MAX_MEMBERS:
        raise ValueError(
            f"each side has a process, and both at most {_MAX_MEMBERS}, but got {_counts(member)}"
        )
    if type(rank) is not int or not 0 <= rank < (senders if side == "sender" else receivers):
        raise ValueError(
            f"rank counts from 0 on each side, but got {side} {rank!r} with {_counts(member)}"
        )
    if gpu and not (gpu.type == "cuda" and dist.is_nccl_available()):
        raise ValueError(f"this torch has no NCCL for {gpu}; leave device= out to send by gloo")


def _next_meeting(address: str, timeout: float) -> tuple[Venue, str]:
    """Wait until sender 0 holds a meeting that is still open. It may restart meanwhile."""
    start, venue, name = time.monotonic(), Venue(address, timeout), "0"

    def is_open() -> bool:
        nonlocal venue, name
        try:
            name = str(venue.store.add(_MEETINGS, 0))
            return name != "0" and not venue.store.check([f"{name}/{_VERDICT}"])
        except dist.DistError:
            venue, name = Venue(address, max(start + timeout - time.monotonic(), 0.1)), "0"
            return False

    if not _wait_for(is_open, start + timeout - time.monotonic()):
        verdict = name != "0" and json.loads(venue.store.get(f"{name}/{_VERDICT}"))
        last = f"failed: {verdict[1]}" if verdict else "was complete without this process"
        raise TimeoutError(
            f"sender 0 did not call meet at {address} within {timeout:g} s, and its last meeting "
            f"{last}; check senders= and receivers=, and have all processes call meet again"
        )
    venue.timeout = timeout
    return venue, name


def _fault(present: Sequence[Member]) -> str | None:
    """Why these members cannot all belong to one meeting."""
    seen, first = set(), present[0]
    for member in present:
        for said in (_counts, lambda x: f"a device for {x.backend}"):
            if said(member) != said(first):
                return (
                    f"{first.side} {first.rank} has {said(first)}, but {member.side} {member.rank} "
                    f"has {said(member)}; give all processes the same"
                )
        if member[:2] in seen:
            return f"two processes are {member.side} {member.rank}; give each its own rank"
        seen.add(member[:2])
    return None


def _counts(member: Member) -> str:
    return f"senders={member.senders!r} and receivers={member.receivers!r}"


def _split(address: str, allows_any_port: bool) -> tuple[str, int]:
    with contextlib.suppress(ValueError, AttributeError):
        parts = urllib.parse.urlsplit(f"//{address.removeprefix('tcp://')}")
        host, port = parts.hostname, parts.port or 0
        if host and host not in ("0.0.0.0", "::") and not parts.path and (port or allows_any_port):
            return host, port
    raise ValueError(
        'address is "host:port" as the others reach it, such as "10.0.0.1:29600", but got '
        f"{address!r}"
    )


def _listen(host: str, port: int) -> tuple[dist.TCPStore, str]:
    """This process's store at an address, and the host as a number. Port 0 is any free one."""
    if (key := (os.getpid(), host, port)) not in _hosted:
        try:  # By itself, torch's store would listen on every interface.
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            raise OSError(
                f"sender 0 cannot listen at {host}:{port}: {error}; pass an address of its "
                "machine, with a free port"
            ) from None
        own_host, port = listener.getsockname()[:2]
        store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        _hosted[key] = _hosted[os.getpid(), host, port] = store, own_host
    return _hosted[key]


def _reach(host: str, port: int, timeout: float) -> str:
    """Wait until something listens there. Returns this machine's address on the way to it."""
    found: list[str | OSError] = [""]

    def answers() -> bool:
        try:
            with socket.create_connection((host, port), min(timeout, 5)) as probe:
                found[0] = probe.getsockname()[0]
        except OSError as error:
            found[0] = error
        return isinstance(found[0], str)

    if not _wait_for(answers, timeout):
        raise TimeoutError(
            f"sender 0 did not answer at {host}:{port} within {timeout:g} s ({found[0]}); check "
            "the address, and that it is running"
        )
    return str(found[0])


def _wait_for(is_ready: Callable[[], bool], timeout: float) -> bool:
    """Polls, since the store's own wait logs warnings and cannot be interrupted."""
    start = time.monotonic()
    while not is_ready():
        if (waited := time.monotonic() - start) >= timeout:
            return False
        time.sleep(min(0.001 + waited / 10, _MAX_PAUSE))
    return True
