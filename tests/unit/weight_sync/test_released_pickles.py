"""Senders and receivers that b79f0fc pickled go on from their step. Run this file to store one."""

import pickle
import sys
from pathlib import Path

import pytest
import torch

import fp8comm
from tests.unit.weight_sync.helpers import assert_same, normal, sync, zeros_like

SAMPLE = Path(__file__).parent / "samples" / "b79f0fc.pkl"


def make():
    state = {"w": normal(4, 32), "bias": normal(40, seed=1)}
    theirs, sender = zeros_like(state), fp8comm.WeightSender(state, fmt="mxfp8")
    receivers = fp8comm.WeightReceiver(theirs), fp8comm.WeightReceiver()
    sync(sender, *receivers)
    return state, theirs, sender, receivers


@pytest.mark.parametrize("stored", [SAMPLE.read_bytes, lambda: pickle.dumps(make())])
def test_a_pickled_sender_and_its_receivers_go_on_with_changes_only(stored):
    state, theirs, sender, (into_model, into_copy) = pickle.loads(stored())
    assert (type(sender), type(into_copy)) == (fp8comm.WeightSender, fp8comm.WeightReceiver)
    assert into_model.step == 1 and dict(into_copy.changed()).keys() == state.keys()
    for step in (2, 3):
        state["w"][step] *= 2
        sync(sender, into_model, into_copy)
        assert into_model.step == step and dict(into_copy.changed()).keys() == {"w"}
        assert_same(theirs, state | {"w": fp8comm.quantize(state["w"], "mxfp8").dequantize()})
    assert torch.equal(into_copy.state_dict()["w"].dequantize(), theirs["w"])
    theirs["bias"][0] += 1
    with pytest.raises(ValueError, match="altered"):
        sync(sender, into_model)


if __name__ == "__main__":
    objects = make()
    objects[2]._host_scratch.zero_()  # It is uninitialized memory.
    Path(sys.argv[1]).write_bytes(pickle.dumps(objects))
