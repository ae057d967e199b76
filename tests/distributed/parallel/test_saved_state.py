"""`Hooks.save` and `Hooks.load`."""

import copy
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.parallel import saved_state
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import assert_same

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("error:fp8comm. on rank")]
FILES = ["rank_0_of_2.pt", "rank_1_of_2.pt"]


class Run:
    def __init__(self, device, weights=None, error_feedback=True):
        self.model = models.replicate(models.seeded(models.Probe, w=(8, 64)), device)
        self.hooks = fp8comm.register(self.model, grads="nvfp4", error_feedback=error_feedback)
        self.device, self.steps = device, 0
        if weights:
            self.model.load_state_dict(weights)

    def step(self, rate=0.1):
        """Returns the weights and the residual after it."""
        self.steps += 1
        gradient = oracle.values(dist.get_rank(), (8, 64), torch.float32, self.steps)
        mean = models.probe(self.model, {"w": gradient}, self.device)["w"]
        self.model.module.w.data -= rate * mean.to(self.device)
        return copy.deepcopy(self.model.state_dict()), self.residual()

    def residual(self):
        (state,) = self.hooks.state_dict().values()
        return state["residuals"]["w"]["values"]


def assert_resumes(device, folder, weights, residual):
    run = Run(device, weights)
    assert run.hooks.load(folder) and residual.any()
    assert_same(run.residual(), residual)
    return run


def names(folder):
    dist.barrier()
    found = sorted(path.name for path in folder.iterdir())
    dist.barrier()
    return found


def fail_on_rank_1(run, folder, monkeypatch):
    def fill_the_disk(record, file):
        file.write(b"half")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(torch, "save", fill_the_disk)
        with pytest.raises(fp8comm.MismatchError, match=r"rank 1.*No space left"):
            run.hooks.save(folder)


def test_a_save_replaces_the_last_and_touches_no_other_file(device, shared_path):
    folder, run = shared_path / "état [1] *", Run(device)
    for _ in range(2):
        saved = run.step()
        run.hooks.save(folder)
        names(folder)
        (folder / "rank_0_model.pt").touch()
    assert names(folder) == ["rank_0_model.pt", *FILES]
    assert_resumes(device, folder, *saved)


@pytest.mark.parametrize("rate", [0.1, 0], ids=["other weights", "the same weights"])
def test_saves_that_only_one_rank_wrote_leave_the_earlier_whole(
    rate, device, shared_path, monkeypatch
):
    run = Run(device)
    saved = run.step()
    run.hooks.save(shared_path)
    for _ in range(2):
        for _ in range(2):
            run.step(rate)
            fail_on_rank_1(run, shared_path, monkeypatch)
        run = assert_resumes(device, shared_path, *saved)
    saved = run.step(rate)
    run.hooks.save(shared_path)
    assert names(shared_path) == FILES
    assert_resumes(device, shared_path, *saved)


def test_so_do_those_of_an_adapter_in_which_no_rank_waits(device, shared_path, rank):
    run, folder = Run(device), saved_state.Folder(shared_path)
    for _ in range(2):
        saved = run.step()
        saved_state.save_without_waiting(run.hooks, folder)
    for _ in range(2):
        run.step()
        if rank == 0:
            saved_state.save_without_waiting(run.hooks, folder)
        run = assert_resumes(device, shared_path, *saved)


def test_another_world_size_goes_only_once_the_save_is_whole(device, shared_path, monkeypatch):
    (shared_path / "rank_3_of_4.pt").touch()
    run = Run(device)
    with pytest.warns(UserWarning, match="another world size, as rank_3_of_4.pt shows"):
        assert not run.hooks.load(shared_path)
    fail_on_rank_1(run, shared_path, monkeypatch)
    assert "rank_3_of_4.pt" in names(shared_path)
    run.hooks.save(shared_path)
    assert names(shared_path) == FILES


def flip_a_bit_of_the_residual(file, residual):
    data = bytearray(file.read_bytes())
    data[data.index(residual.numpy().tobytes()) + 5] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file, _: file.unlink(), "rank 1, the checkpoint has no state"),
        (lambda file, _: file.write_bytes(b""), "rank 1.* cannot be loaded"),
        (lambda file, _: torch.save([1], file), "rank 1.* holds no state"),
        (flip_a_bit_of_the_residual, "rank 1.* checksum"),
        (lambda file, _: shutil.copy(file.parent / "other" / file.name, file), "different saves"),
    ],
    ids=["missing", "empty", "foreign", "one bit", "mixed"],
)
def test_one_bad_file_is_one_warning_on_all_ranks(damage, cause, device, shared_path, rank):
    run = Run(device)
    weights, residual = run.step()
    run.hooks.save(shared_path / "other")
    run.hooks.save(shared_path)
    if rank == 1:
        damage(shared_path / FILES[1], residual)
    run = Run(device, weights)
    with pytest.warns(UserWarning, match=cause) as caught:
        assert not run.hooks.load(shared_path)
    assert len(caught) == 1 and not run.residual().any()


def test_hooks_that_keep_nothing_need_no_folder(device, shared_path):
    hooks = Run(device, error_feedback=False).hooks
    hooks.save(shared_path / "state")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert hooks.load(shared_path / "state")
    assert names(shared_path) == []


@pytest.mark.parametrize("call", ["save", "load"])
def test_a_bad_path_raises_on_all_ranks(call, device, shared_path, rank):
    with pytest.raises(fp8comm.MismatchError, match=r"rank 1.* path or a URL, but got NoneType"):
        getattr(Run(device).hooks, call)(None if rank else shared_path)
