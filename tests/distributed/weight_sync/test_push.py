"""`push` and `pull`, between the first ranks and the last."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import fp8comm
from fp8comm.kernels import changes
from tests.distributed import groups
from tests.unit.weight_sync.helpers import assert_same, normal, nudge, zeros_like

pytestmark = pytest.mark.ranks(2, 3)


@pytest.fixture
def state(device):
    return {"w": normal(100, 90, device=device), "count": torch.tensor(7, device=device)}


def follow(state, rank, size, group):
    theirs = zeros_like(state)
    sender, receiver = fp8comm.WeightSender(state, max_bytes=8192), fp8comm.WeightReceiver(theirs)
    for step, full_ones in enumerate([size - 1, 0, 1, 0], start=1):
        nudge(state["w"], 0.005, step)
        if step == 3 and rank == size - 1:  # It starts anew, and joins late.
            receiver = fp8comm.WeightReceiver(theirs := zeros_like(state))
        if rank:
            receiver.pull(src=0, group=group)
            assert_same(theirs, state)
            assert receiver.step == step
        else:
            with fp8comm.count() as sent:
                sender.push(dst=range(1, size), group=group)
            assert sent.bytes_sent // 18_000 == full_ones
            assert sender.counters.dense_bytes == 18_008
            assert (sender.counters.changed_share < 0.01) == (full_ones < size - 1)


def test_only_a_receiver_that_joins_late_gets_everything(state, group, rank, size):
    follow(state, rank, size, group)


@pytest.mark.unchecked
def test_a_group_built_by_hand_works(state, rank, size):
    follow(state, size - 1 - rank, size, groups.by_hand(size - 1 - rank, size))


@pytest.mark.ranks(3, 4)
def test_sharded_senders_reach_sharded_receivers(state, device, rank, size):
    sides = [0, 1], list(range(2, size))
    mesh = [DeviceMesh(device.type, each) for each in sides][rank >= 2]

    def spread(x):
        return distribute_tensor(x.clone(), mesh, [Shard(int(rank >= 2))], src_data_rank=None)

    own = {"w": spread(state["w"] * 0)}
    end = fp8comm.WeightReceiver(own) if rank >= 2 else fp8comm.WeightSender(own, max_bytes=4096)
    for step in range(3):
        nudge(state["w"], 0.02, step)
        if rank < 2:
            own["w"] = spread(state["w"])
            end.push(dst=sides[1])
        else:
            end.pull(src=sides[0])
            assert_same({"w": own["w"].to_local()}, {"w": spread(state["w"]).to_local()})


def test_a_refusal_reaches_the_other_side_and_the_next_step_mends_it(state, rank, size):
    theirs = zeros_like(state)
    sender, receiver = fp8comm.WeightSender(state, max_bytes=4096), fp8comm.WeightReceiver(theirs)
    move = (lambda: receiver.pull([0])) if rank else (lambda: sender.push(list(range(1, size))))
    move()
    state["w"][0, 0] += 1
    theirs["w"][0, 0] -= 1
    with pytest.raises(ValueError, match="w does not hold the values"):
        move()
    move()
    assert_same(theirs if rank else state, state)

    state["extra"] = state["count"] + 1
    with pytest.raises(ValueError, match="make a new WeightSender"):
        move()
    del state["extra"]
    move()
    assert (receiver if rank else sender).step == 4


@pytest.mark.parametrize("max_bytes", [5000, 1 << 20])
def test_few_changes_are_pushed_in_fewer_messages_where_those_fit(
    max_bytes, rank, size, device, monkeypatch
):
    monkeypatch.setattr("fp8comm.weight_sync.encoding._SMALL_BYTES", 5000)
    state = {"w": normal(90, 301).to(device), "bias": normal(77, seed=1).to(device)}
    sender = fp8comm.WeightSender(state, max_bytes=max_bytes)
    receiver, counts = fp8comm.WeightReceiver(device=device), []
    for step, share in enumerate([1, 0.01, 0.01, 0.01, 1, 1, 0.01, 0.01]):
        nudge(state["w"], share, step)
        if (step, rank) == (3, 2):  # It gets a full step, beside the others' changes.
            receiver = fp8comm.WeightReceiver(device=device)
        if rank:
            receiver.pull(0)
            assert_same(receiver.state_dict(), state)
            counts.append(receiver.counters.messages)
        else:
            sender.push(range(1, size))
    if rank == 1:
        many, few = counts[0], (counts[0] + 1) // 2 if max_bytes > 5000 else counts[0]
        assert many > 4 and counts == [many, many, few, few, few, many, many, few]


@pytest.mark.ranks(2)
@pytest.mark.unchecked  # Only messages in host memory are deflated.
@pytest.mark.parametrize("link_is_slow", [False, True])
def test_only_a_full_step_on_a_slow_link_is_deflated(link_is_slow, rank, monkeypatch):
    monkeypatch.setattr("fp8comm.weight_sync.deflating._SLOW_LINK", 1e30 * link_is_slow)
    monkeypatch.setattr("fp8comm.weight_sync.deflating._MIN_BYTES", 100)
    monkeypatch.setattr(fp8comm.Handle, "is_completed", lambda _: False)
    monkeypatch.setattr("fp8comm.weight_sync.deflating._SLICE_BYTES", 1000)
    noise = torch.randint(256, (30_001,), dtype=torch.uint8, generator=torch.manual_seed(0))
    state = {"w": normal(500, 301), "noise": noise}
    sender, receiver = fp8comm.WeightSender(state, max_bytes=10_000), fp8comm.WeightReceiver()
    for is_full in (True, False):
        nudge(state["w"], 0.1)
        if rank:
            receiver.pull(0)
            assert_same(receiver.state_dict(), state)
            assert ("inflate" in receiver.counters.seconds) == (is_full and link_is_slow)
        else:
            with fp8comm.count() as sent:
                sender.push(1)
            share = sent.bytes_sent / sender.counters.nbytes
            assert share < 0.8 if is_full and link_is_slow else share >= 1
            assert {"meet", "transfer"} < sender.counters.seconds.keys()


@pytest.mark.ranks(2)
def test_a_write_that_fails_in_the_background_fails_the_step(state, rank, monkeypatch):
    def fail_once(_):
        monkeypatch.setattr(changes, "write", write)
        raise RuntimeError("the write failed")

    write, theirs = changes.write, zeros_like(state)
    monkeypatch.setattr(changes, "write", fail_once)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    sender, receiver = fp8comm.WeightSender(state, max_bytes=8192), fp8comm.WeightReceiver(theirs)
    move = (lambda: receiver.pull(0)) if rank else (lambda: sender.push(1))
    with pytest.raises((RuntimeError, fp8comm.MismatchError), match="the write failed"):
        move()
    assert receiver.step is None
    move()
    assert_same(theirs if rank else state, state)


@pytest.mark.ranks(2)
def test_senders_take_turns(device, rank):
    states = [{"w": normal(50, seed=seed, device=device)} for seed in range(2)]
    senders, theirs = list(map(fp8comm.WeightSender, states)), zeros_like(states[0])
    receiver = fp8comm.WeightReceiver(theirs)
    for turn in (0, 1, 0, 0, 1):
        states[turn]["w"][turn] += 1
        if rank:
            receiver.pull(0)
            assert_same(theirs, states[turn])
        else:
            senders[turn].push(1)


def test_bad_ranks_are_refused_before_anything_is_sent(state, rank, size):
    other = (rank + 1) % size
    for ranks in ([], [rank], [other, other], size, "0"):
        with pytest.raises(ValueError, match="dst must"):
            fp8comm.WeightSender(state).push(ranks)
    dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.unchecked
def test_an_interrupted_pull_breaks_the_group_and_frees_the_sender(rank, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    group, receiver = dist.new_group(backend="gloo"), fp8comm.WeightReceiver()
    monkeypatch.setattr(receiver, "_apply", interrupt)
    if rank:
        with pytest.raises(KeyboardInterrupt):
            receiver.pull(0, group=group)
        with pytest.raises(RuntimeError, match="abandoned"):
            receiver.pull(0, group=group)
    else:
        with pytest.raises(RuntimeError):
            fp8comm.WeightSender({"w": normal(9)}).push(1, group=group)


@pytest.mark.unchecked
@pytest.mark.parametrize("receiver_rank", [0, -1])
def test_the_group_of_both_sides_given_to_a_sender_is_an_error(receiver_rank, state, rank, size):
    both, receiver_rank = dist.new_group(backend="gloo"), receiver_rank % size
    is_at_an_end = rank in (0, size - 1)  # A rank in between only sees the connections close.
    cause = "group= of WeightSender holds the senders alone" if is_at_an_end else None
    with pytest.raises(ValueError if is_at_an_end else RuntimeError, match=cause):
        if rank == receiver_rank:
            fp8comm.WeightReceiver().pull(set(range(size)) - {rank}, group=both)
        else:
            fp8comm.WeightSender(state, group=both)


def test_the_senders_group_given_to_push_is_an_error(state, rank, size):
    other, alone = (rank + 1) % size, [dist.new_group([member]) for member in range(size)][rank]
    with pytest.raises(ValueError, match="group= of push and pull holds both sides"):
        fp8comm.WeightSender(state, group=alone).push(other, group=alone)


def test_a_rank_that_shares_the_model_is_not_the_other_side(state, device, rank, size):
    mesh = DeviceMesh(device.type, list(range(size)))
    own = {"w": distribute_tensor(state["w"], mesh, [Shard(0)], src_data_rank=None)}
    for call in (fp8comm.WeightSender(own).push, fp8comm.WeightReceiver(own).pull):
        with pytest.raises(ValueError, match="must list the other side"):
            call((rank + 1) % size)


@pytest.mark.ranks(2)
def test_two_pushes_or_two_pulls_are_an_error_and_leave_the_group_usable(state, rank):
    sender, receiver = fp8comm.WeightSender(state), fp8comm.WeightReceiver()
    for call in (sender.push, receiver.pull):
        with pytest.raises(fp8comm.MismatchError, match="one side must push and the other pull"):
            call(1 - rank)
    if rank:
        receiver.pull(0)
        assert_same({name: x.cpu() for name, x in state.items()}, receiver.state_dict())
    else:
        sender.push(1)


@pytest.mark.ranks(4)
def test_senders_that_each_push_to_a_receiver_of_their_own_are_refused(state, rank):
    senders = dist.new_group([0, 1])
    with pytest.raises(fp8comm.MismatchError, match="must push to the same dst"):
        if rank < 2:
            fp8comm.WeightSender(state, group=senders).push(rank + 2)
        else:
            fp8comm.WeightReceiver().pull(rank - 2)
