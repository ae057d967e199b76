"""`WeightFolder`, on a local folder and on an object store in memory."""

import pickle
import threading

import fsspec
import pytest

import fp8comm
from tests.unit.weight_sync.helpers import assert_same, copied, normal, nudge, zeros_like


@pytest.fixture(params=["local", "memory"])
def path(request, tmp_path):
    """With characters that fsspec would expand."""
    if request.param == "local":
        yield str(tmp_path / "run [1] ü::*")
    else:
        yield f"memory://{tmp_path.name}/run [1]"
        fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


class Trainer:
    def __init__(self, path, seed=0, **options):
        self.state = {"w": normal(60, 90, seed=seed), "b": normal(7, seed=seed)}
        self.sender = fp8comm.WeightSender(self.state, max_bytes=4096)
        self.folder = fp8comm.WeightFolder(path, **options)
        self.files, self.root = self.folder._files, self.folder._root

    def push(self, steps=1, **options):
        for _ in range(steps):
            nudge(self.state["w"], 0.02, self.sender.step)
            self.folder.push(self.sender, **options)

    def names(self):
        return sorted(x.rpartition("/")[2] for x in self.files.ls(self.root, detail=False))

    def steps(self):
        """Such as "3f 4c": each step's number, and whether it is full or has changes."""
        marks = (name.split(".") for name in self.names() if name.endswith(("full", "changes")))
        return " ".join(f"{int(stem[:9])}{kind[0]}" for stem, kind in marks)


def fail_once(monkeypatch, owner, name, after, action):
    original, calls = getattr(owner, name), iter(range(1 << 20))

    def replacement(*args, **kwargs):
        if next(calls) == after:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, replacement)


def disk_full():
    raise OSError("disk full")


def test_readers_follow_or_start_from_the_last_full_step_and_old_steps_go(path):
    trainer, folder = Trainer(path, full_every=3), fp8comm.WeightFolder(path)
    theirs = zeros_like(trainer.state)
    steady, slow = fp8comm.WeightReceiver(theirs), fp8comm.WeightReceiver()
    assert not folder.pull(steady)
    for step in range(1, 9):
        trainer.push()
        if step == 1:
            trainer.files.pipe_file(f"{trainer.root}/notes.txt", b"mine")
        assert folder.pull(steady) and steady.step == step and not folder.pull(steady)
        assert (steady.counters.dense_share > 1) == (step % 3 == 1)
        assert_same(theirs, trainer.state)
        for receiver in [fp8comm.WeightReceiver(), *[slow] * (step in (1, 3, 8))]:
            assert folder.pull(receiver)
            assert_same(receiver.state_dict(), trainer.state)
    assert trainer.steps() == "4f 5c 6c 7f 8c"
    assert len(trainer.names()) == 11 and trainer.names()[-1] == "notes.txt"


def test_a_step_that_fails_is_never_seen_and_the_next_is_full(path, monkeypatch):
    trainer, receiver = Trainer(path), fp8comm.WeightReceiver()
    trainer.push(2)
    before = copied(trainer.state)
    fail_once(monkeypatch, trainer.files, "open", 2, disk_full)
    with pytest.raises(OSError, match="disk full"):
        trainer.push()
    assert trainer.folder.pull(receiver) and receiver.step == 2
    assert_same(receiver.state_dict(), before)
    trainer.push()
    list(trainer.sender.update())  # A step that went elsewhere.
    trainer.push(2)
    assert trainer.steps() == "3f 4f 5c" and trainer.folder.pull(receiver)
    assert_same(receiver.state_dict(), trainer.state)


def test_a_restarted_trainer_takes_over_and_clears_what_the_last_one_left(path, monkeypatch):
    first, second, receiver = Trainer(path), Trainer(path, 1, keep=1), fp8comm.WeightReceiver()
    first.push(3)
    fail_once(monkeypatch, first.files, "open", 1, disk_full)
    with pytest.raises(OSError):
        first.push()
    first.folder.pull(receiver)
    second.push(2)
    assert second.steps() == "4f 5c" and len(second.names()) == 4
    assert first.folder.pull(receiver) and receiver.step == 2
    assert_same(receiver.state_dict(), second.state)


def test_a_reader_starts_again_if_its_step_is_removed_or_unreadable(path, monkeypatch):
    trainer, receiver = Trainer(path, keep=1), fp8comm.WeightReceiver()
    trainer.push()
    fail_once(monkeypatch, trainer.files, "cat_file", 1, lambda: trainer.push(full=True))
    assert trainer.folder.pull(receiver) and receiver.step == 2

    trainer.push(2)
    fail_once(monkeypatch, trainer.files, "cat_file", 4, disk_full)
    with pytest.raises(OSError, match="disk full"):
        trainer.folder.pull(receiver)
    assert not receiver.is_complete and trainer.folder.pull(receiver)
    assert_same(receiver.state_dict(), trainer.state)


def test_a_reader_that_never_catches_up_gives_up(path, monkeypatch):
    trainer, receiver = Trainer(path, keep=1, full_every=1), fp8comm.WeightReceiver()
    trainer.push()
    read = trainer.files.cat_file
    with monkeypatch.context() as slow, pytest.raises(TimeoutError, match="removed from"):
        slow.setattr(trainer.files, "cat_file", lambda *a, **kw: trainer.push() or read(*a, **kw))
        trainer.folder.pull(receiver)
    assert trainer.folder.pull(receiver)
    assert_same(receiver.state_dict(), trainer.state)


def test_a_damaged_file_is_named_and_a_full_step_mends_it(path):
    trainer, receiver = Trainer(path), fp8comm.WeightReceiver()
    trainer.push(2)
    file = f"{trainer.root}/{trainer.names()[2]}/0.fp8w"
    trainer.files.pipe_file(file, trainer.files.cat_file(file)[:-4])
    with pytest.raises(ValueError, match=r"000000002-\w+/0.fp8w: the message is truncated"):
        trainer.folder.pull(receiver)
    assert receiver.step == 1
    trainer.push(full=True)
    assert trainer.folder.pull(receiver)
    assert_same(receiver.state_dict(), trainer.state)


def test_a_sender_that_was_restored_replaces_the_step_that_it_repeats(tmp_path):
    trainer, receiver = Trainer(tmp_path), fp8comm.WeightReceiver()
    trainer.push()
    state, sender = pickle.loads(pickle.dumps((trainer.state, trainer.sender)))
    trainer.push()
    assert trainer.folder.pull(receiver)
    trainer.folder.push(sender)
    assert trainer.folder.pull(receiver) and receiver.step == 2
    assert_same(receiver.state_dict(), state)


def test_a_reader_waits_for_a_step(tmp_path):
    trainer, receiver = Trainer(tmp_path), fp8comm.WeightReceiver()
    assert not trainer.folder.pull(receiver, timeout=0.01)
    (later := threading.Timer(0.05, trainer.push)).start()
    assert fp8comm.WeightFolder(tmp_path).pull(receiver, timeout=60) and receiver.step == 1
    later.join()


@pytest.mark.parametrize("options", [{"keep": 0}, {"full_every": 1.5}, {"path": ""}])
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fp8comm.WeightFolder(**{"path": tmp_path, **options})
