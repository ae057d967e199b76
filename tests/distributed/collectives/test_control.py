"""Notes, refusals and frames, as the layers above the collectives use them."""

import pytest
from torch.distributed.device_mesh import init_device_mesh

from fp8comm import MismatchError
from fp8comm.runtime import Call, agreeing, communicator, recv_frame, refusal, send_frame


@pytest.fixture
def mesh(device, size):
    rows = 2 if size % 2 == 0 else 1
    groups = init_device_mesh(device.type, (size // rows, rows)).get_all_groups()
    return list(map(communicator, groups))


@pytest.mark.ranks(2, 4)
def test_every_rank_of_a_mesh_gets_every_note(mesh, rank, size):
    with agreeing(mesh, "survey") as ranks:
        notes = ranks.share([rank, "x" * 600 * rank])
    assert list(notes.items()) == [(peer, (peer, "x" * 600 * peer)) for peer in range(size)]


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ValueError, "got a bad argument"),
        (TypeError, "got a bad argument"),
        (MemoryError, "failed"),
    ],
)
def test_one_ranks_error_reaches_the_whole_mesh(error, outcome, mesh, rank, size):
    message = f"survey {outcome} on rank {size - 1}: {error.__name__}: lost"
    with pytest.raises(MismatchError, match=message), agreeing(mesh, "survey") as ranks:
        if rank == size - 1:
            raise error("lost")
        ranks.share(None)
    with agreeing(mesh, "survey") as ranks:
        assert len(ranks.share(None)) == size


def test_a_lone_rank_keeps_its_note_and_its_error():
    with agreeing([], "survey") as ranks:
        assert ranks.share("mine") == {0: "mine"}
    with pytest.raises(KeyError), agreeing([], "survey"):
        raise KeyError


@pytest.mark.ranks(2, 3)
def test_frames_arrive_in_order_and_a_refusal_raises(rank):
    comm, long = communicator(None), Call("push", note="x" * 2000)
    if rank == 0:
        for call in (long, refusal("push", KeyError("lost")), Call("push", note=3)):
            send_frame(comm, 1, call).wait()
    elif rank == 1:
        assert recv_frame(comm, 0) == long
        with pytest.raises(MismatchError, match="push failed on rank 0: KeyError: 'lost'"):
            recv_frame(comm, 0)
        assert recv_frame(comm, 0).note == 3
