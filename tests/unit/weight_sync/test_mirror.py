"""A mirror holds what a loader reads, and gives it the values of the whole tensors."""

import pytest
import torch

import fp8comm
from fp8comm.weight_sync import Mirror, from_text, list_tensors, to_text
from tests.unit.weight_sync.helpers import assert_same, normal, nudge, sync


def in_place(x):
    x[1].mul_(2)
    return [x[:2]]


# How a loader cuts a (4, 12, 10) tensor, and how many elements the mirror then needs.
CUTS = {
    "rows": (lambda x: [x.narrow(1, 3, 6)], 240),
    "columns": (lambda x: [x.transpose(1, 2)[:, 5:]], 240),
    "fused experts": (lambda x: [e[3:] for half in x.chunk(2, 1) for e in half.unbind()], 240),
    "some experts": (lambda x: [x[1].t().contiguous(), x[3].unsqueeze(0)], 240),
    "overlapping": (lambda x: [x[:2], x[1, 2:], x[1:3]], 360),
    "crossing": (lambda x: [x[0], x[:, 0]], 160),
    "flattened": (lambda x: [x.view(48, 10)[13:30]], 240),
    "unflattened": (lambda x: [x.unflatten(1, (3, 4))[:, 1].permute(2, 0, 1)], 160),
    "strided": (lambda x: [x[0, ::4, 1]], 9),
    "as bits": (lambda x: [x.view(torch.int16)[2], x[3].view(torch.uint8)[:, 1:]], 240),
    "scalars": (lambda x: [torch.tensor(x[1, 2, 3].item()), torch.tensor(x[0, 0].tolist())], 11),
    "computed": (lambda x: [torch.cat([x[0], x[2]]).float() + 1], 240),
    "empty": (lambda x: [x[:, :0]], 0),
    "unused": (lambda x: [], 0),
    "in place": (in_place, 480),
}


def loaded(weights, cut):
    return {
        f"{name} {index}": torch.empty(piece.shape, dtype=piece.dtype).copy_(piece)
        for name, x in weights
        for index, piece in enumerate(cut(x))
    }


def mirror_of(sender, cut):
    tensors = from_text(to_text(list_tensors(sender)))
    return Mirror(tensors, cut and (lambda weights: loaded(weights, cut)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", CUTS)
def test_a_loader_gets_its_shards_from_only_the_boxes_that_it_reads(kind, mode):
    (cut, elements), weight = CUTS[kind], normal(4, 12, 10)
    state = {"w": weight, "tied": weight}
    sender = fp8comm.WeightSender(state)
    with mode():
        mirror = mirror_of(sender, cut)
        assert mirror.nbytes == 2 * elements
        for step in range(2):
            nudge(weight, 0.1, step)
            sync(sender, mirror.receiver)
            expected = loaded(((name, x.clone()) for name, x in state.items()), cut)
            assert_same(loaded(mirror.checkpoint(), cut), expected)


def test_boxes_follow_messages_that_end_inside_them():
    state, cut = {"w": normal(300, 200)}, lambda x: [x[50:170, 100:], x[200:, :30]]
    sender = fp8comm.WeightSender(state, max_bytes=20000)
    mirror = mirror_of(sender, cut)
    for step in range(10):  # Enough for each span's audit.
        nudge(state["w"], 0.02, step)
        assert len(sync(sender, mirror.receiver)) > 5
        assert_same(loaded(mirror.checkpoint(), cut), loaded(state.items(), cut))
    for shard in mirror._held["w"].shards.values():
        shard.zero_()
    with pytest.raises(ValueError, match="altered"):
        sync(sender, mirror.receiver)


def test_a_loader_that_reads_more_than_its_dry_run_needs_whole_tensors():
    state = {"w": normal(8, 8), "count": torch.tensor(7)}
    sender = fp8comm.WeightSender(state)
    boxes, whole = mirror_of(sender, lambda x: [x.view(-1)[:1]]), mirror_of(sender, None)
    sync(sender, boxes.receiver, whole.receiver)
    assert dict(boxes.checkpoint())["count"].item() == 7
    with pytest.raises(RuntimeError, match=r"reads \(8, 8\) at \(0, 0\) of w.*whole tensors"):
        loaded(boxes.checkpoint(), lambda x: [x])
    with pytest.raises(RuntimeError, match="whole tensors"):
        loaded(boxes.checkpoint(), lambda x: [x.t_()])
    loaded(whole.checkpoint(), lambda x: [x.t_().zero_()])
    assert_same(dict(whole.checkpoint()), state)
