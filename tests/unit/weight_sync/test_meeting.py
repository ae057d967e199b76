"""`meet`, with a thread for each process, and no world."""

import concurrent.futures
import socket

import pytest

import fp8comm
from tests.unit.weight_sync.helpers import assert_same, normal, nudge


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def address():
    return free_address()


def together(*calls):
    """Each call's result, or its error."""
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as threads:
        futures = [threads.submit(call) for call in calls]
    return [future.exception() or future.result() for future in futures]


def member(address, side, rank=0, timeout=60, **counts):
    return lambda: fp8comm.meet(address, side, rank, timeout=timeout, **counts)


def test_they_meet_again_after_a_restart_and_only_the_newcomer_gets_everything(
    address, monkeypatch
):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)  # The address chooses the interface.
    state = {"w": normal(100, 90)}
    sender, receivers = fp8comm.WeightSender(state), [fp8comm.WeightReceiver()]

    def step(count):
        nudge(state["w"], 0.01, count)
        *theirs, ours = together(
            *(member(address, "receiver", rank, receivers=count) for rank in range(count)),
            member(address, "sender", receivers=count),
        )
        assert (ours.senders, ours.receivers) == ([0], list(range(1, count + 1)))
        pulls = [
            lambda x=x, at=at: x.pull(at.senders, group=at.group)
            for x, at in zip(receivers, theirs, strict=True)
        ]
        assert not any(together(lambda: sender.push(ours.receivers, group=ours.group), *pulls))
        for receiver in receivers:
            assert_same(receiver.state_dict(), state)
        return ours, theirs

    ours, (theirs,) = step(1)
    theirs.close()
    with ours, pytest.raises(RuntimeError):
        sender.push(ours.receivers, group=ours.group)
    receivers.append(fp8comm.WeightReceiver())
    step(2)
    assert receivers[1].counters.dense_share > 1


def test_a_wrong_count_is_named_on_both_sides(address):
    errors = together(member(address, "sender"), member(address, "receiver", receivers=2))
    for error in errors:
        assert isinstance(error, fp8comm.MismatchError)
        assert "sender 0 has senders=1 and receivers=1" in str(error)
        assert "receiver 0 has senders=1 and receivers=2" in str(error)


def test_a_rank_that_two_processes_have_is_named(address):
    sides = "sender", "receiver", "receiver"
    for error in together(*(member(address, side, receivers=2) for side in sides)):
        assert isinstance(error, fp8comm.MismatchError)
        assert "two processes are receiver 0" in str(error)


def test_those_that_do_not_come_are_named(address):
    with pytest.raises(TimeoutError, match="sender 0 did not answer"):
        member(address, "receiver", timeout=0.05)()
    counts = {"senders": 2, "receivers": 2}
    errors = together(
        member(address, "sender", **counts), member(address, "receiver", 1, 0.5, **counts)
    )
    for error in errors:
        assert isinstance(error, TimeoutError) and "receiver 0 did not come" in str(error)
        assert str(error).startswith("sender 1, ")
    with pytest.raises(TimeoutError, match="its last meeting failed: sender 1, receiver 0"):
        member(address, "receiver", timeout=0.05)()


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"address": "127.0.0.1"}, "host:port"),
        ({"address": "127.0.0.1:99999"}, "host:port"),
        ({"side": "trainer"}, "side is"),
        ({"rank": 1}, "rank counts from 0"),
        ({"receivers": 0}, "each side has a process"),
        ({"timeout": float("nan")}, "timeout is"),
        ({"device": "meta"}, "no NCCL"),
    ],
)
def test_bad_arguments_are_refused_at_once(address, wrong, cause):
    with pytest.raises(ValueError, match=cause):
        fp8comm.meet(**{"address": address, "side": "sender", **wrong})


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(OSError, match="free port"):
        fp8comm.meet(f"127.0.0.1:{other.getsockname()[1]}", "sender")
