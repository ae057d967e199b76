"""What keeping weights in step costs the host on a GPU."""

import pytest

from tests.cuda import checker
from tests.unit.weight_sync.helpers import assert_same, normal, nudge, pair


@pytest.mark.parametrize("tensors", [1, 40])
def test_the_host_waits_for_each_piece_and_not_for_each_tensor(tensors):
    state = {f"w{index}": normal(40_000 // tensors, seed=index) for index in range(tensors)}
    sender, receiver, theirs = pair(state, max_bytes=50_000)
    for x in state.values():
        nudge(x, 0.01)
    with checker.host_syncs() as syncs:
        messages = list(sender.update())
    assert len(syncs) == len(messages) == 2
    with checker.host_syncs() as syncs:
        receiver.apply(messages[0])
    assert len(syncs) == 2  # For the head, and for the verdict.
    in_host_memory = messages[1].cpu().numpy().tobytes()
    receiver.apply(in_host_memory)
    assert_same(theirs, state)
    assert receiver.step == 2
