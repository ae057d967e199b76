"""Carries steps through a folder on shared or object storage.

A step is a folder `NUMBER-RUN` of messages `0.fp8w`, `1.fp8w` and so on. It counts once the empty
file `NUMBER-RUN-STEP-MESSAGES.full` or `.changes` exists. Object stores cannot rename, but an empty
file appears at once everywhere.
"""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fp8comm import _text, runtime
from fp8comm.weight_sync.message import MAX_MESSAGE_BYTES
from fp8comm.weight_sync.receiver import Progress, WeightReceiver
from fp8comm.weight_sync.sender import WeightSender

_FOLDER = re.compile("([0-9]{9})-([0-9a-f]{16})")
_MARK = re.compile(_FOLDER.pattern + r"-([1-9][0-9]*)-([1-9][0-9]*)\.(full|changes)")
_MESSAGE = re.compile(r"[0-9]+\.fp8w")
_POLL_SECONDS = 0.2
_MAX_RESTARTS = 8


class _Stored(NamedTuple):
    """A step in the folder. `number` goes on counting when a new sender takes over."""

    number: int
    run: int
    step: int
    messages: int
    is_full: bool

    @property
    def folder(self) -> str:
        return f"{self.number:09}-{self.run:016x}"

    @property
    def mark(self) -> str:
        return f"{self.folder}-{self.step}-{self.messages}.{'full' if self.is_full else 'changes'}"


class WeightFolder:
    """A folder that one trainer writes its steps to, and any number of receivers read.

    Neither side waits for the other. Readers see a step whole or not at all. Other files in the
    folder are left alone.

    Args:
        path: A path that both sides can reach, or a URL for fsspec such as "s3://bucket/run".
        full_every: Every so many steps one is written in full, from which a late reader starts.
        keep: How many full steps stay, with the changes after them. With 1, a reader that is
            under way starts again whenever a full step appears.
        storage_options: For the URL's file system, such as its credentials.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        full_every: int = 100,
        keep: int = 2,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        import fsspec

        for name, count in (("full_every", full_every), ("keep", keep)):
            if type(count) is not int or count < 1:
                raise ValueError(f"{name} is a positive integer, but got {count!r}")
        if not os.fspath(path):
            raise ValueError("path is empty; name a folder")
        self._full_every, self._keep, self._url = full_every, keep, os.fspath(path)
        self._has_options = bool(storage_options)
        if "://" not in self._url:  # fsspec would take "::" in a name for a chain of file systems.
            self._url = self._root = os.path.abspath(os.path.expanduser(self._url))
            self._files = fsspec.filesystem("file")
        else:
            self._files, self._root = fsspec.url_to_fs(self._url, **(storage_options or {}))

    def push(self, sender: WeightSender, *, full: bool = False) -> None:
        """Write the sender's next step, and remove old ones. All its ranks call it.

        Args:
            sender: The trainer's sender. The step is full unless the folder ends with its last one.
            full: Write everything.

        Raises:
            OSError: If writing fails; as a `MismatchError` on all ranks, if there are several.
                Readers then see nothing of this step, and the next one is full.
        """
        run, rank = sender._position.run, sender._position.sender
        with runtime.agreeing(sender._comms, "push") as ranks:
            stored = self._steps()[::-1] if rank == 0 else []
            follows = bool(stored) and (stored[0].run, stored[0].step) == (run, sender.step)
            is_due = not any(old.is_full for old in stored[: self._full_every - 1]) or not follows
            number = stored[0].number + 1 if stored else 1
            # A sender that was restored repeats steps, which readers must not take for those held.
            if any(old.run == run and old.step > sender.step for old in stored):
                run = secrets.randbits(63)
            own = number, run, is_due, bool(full), sender._position.pieces
            notes = list(ranks.share(own).values())
        numbers, (run, *_), are_due, are_full, counts = zip(*notes, strict=True)
        sender._position = sender._position._replace(run=run)
        is_full = are_due[0] or any(are_full)
        messages = sender.update(full=is_full)
        step = _Stored(numbers[0], run, sender.step, sum(counts), is_full)
        with runtime.agreeing(sender._comms, "push") as ranks:
            failure = None
            for index, message in enumerate(messages, sum(counts[:rank])):
                try:  # After an error the rest is still made, since that may involve other ranks.
                    if failure is None:
                        self._write(step, index, message)
                except Exception as error:
                    failure = error
            if failure is not None:
                raise failure
            ranks.share(None)
        with runtime.agreeing(sender._comms, "push") as ranks:
            if rank == 0:
                self._publish(step)
                self._remove_all_but([step, *stored])
            ranks.share(None)

    def pull(self, receiver: WeightReceiver, *, timeout: float = 0.0) -> bool:
        """Bring a receiver to the newest step. All ranks of a sharded one call it.

        One that is new, or is behind the last full step, starts from that.

        Args:
            receiver: Any receiver.
            timeout: Seconds to wait if there is nothing new.

        Returns:
            Whether it has applied a step.

        Raises:
            ValueError: As `apply`, naming the file. `receiver.is_complete` then says whether it
                still holds a whole step.
            TimeoutError: If the trainer keeps removing steps before they have been read.
        """
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise ValueError(f"timeout is a number of seconds from 0 on, but got {timeout!r}")
        deadline, has_applied, restarts = time.monotonic() + timeout, False, 0
        while True:
            stored, is_late = self._agreed_steps(receiver, deadline)
            missing = _missing(stored, receiver)
            if not missing and (is_late or restarts):
                return has_applied
            if not missing:
                time.sleep(_POLL_SECONDS)
                continue
            if is_late and restarts > _MAX_RESTARTS:
                raise TimeoutError(
                    f"steps are removed from {self._url} faster than they can be read; raise the "
                    "trainer's full_every or keep"
                )
            if not receiver.is_complete:  # It would refuse steps that it has seen as repeated.
                receiver._progress = Progress({}, {})
            for step in missing:
                if not self._apply(step, receiver):
                    restarts += 1
                    break
                has_applied = True
            else:
                return True

    def _agreed_steps(
        self, receiver: WeightReceiver, deadline: float
    ) -> tuple[list[_Stored], bool]:
        """The steps as one rank sees them, and whether the time is up there."""
        with runtime.agreeing(receiver._comms, "pull") as ranks:
            is_first = all(comm.rank == 0 for comm in receiver._comms)
            own = (self._steps(), time.monotonic() >= deadline) if is_first else None
            rows, is_late = next(filter(None, ranks.share(own).values()))
        return [_Stored(*row) for row in rows], is_late

    def _apply(self, step: _Stored, receiver: WeightReceiver) -> bool:
        """Apply one step. False if the trainer has removed it meanwhile."""
        for index in range(step.messages):
            path, message = self._path(step, index), None
            with runtime.agreeing(receiver._comms, "pull") as ranks:
                try:
                    message = self._files.cat_file(path, end=MAX_MESSAGE_BYTES + 1)
                except OSError:
                    if step in self._steps():
                        raise
                have_read = ranks.share(message is not None).values()
            if message is None or not all(have_read):
                return False
            try:
                receiver.apply(message)
            except ValueError as error:
                raise type(error)(f"{path}: {error}") from error
        if (receiver._progress.run, receiver.step) != (step.run, step.step):
            raise ValueError(f"{self._root}/{step.mark} names a step that its files do not hold")
        return True

    def _path(self, step: _Stored, index: int) -> str:
        return f"{self._root}/{step.folder}/{index}.fp8w"

    def _names(self, folder: str) -> list[str]:
        self._files.invalidate_cache()
        try:
            paths = self._files.ls(folder, detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def _steps(self) -> list[_Stored]:
        marks = (x.groups() for x in map(_MARK.fullmatch, self._names(self._root)) if x)
        return sorted(
            _Stored(int(number), int(run, 16), int(step), int(messages), kind == "full")
            for number, run, step, messages, kind in marks
        )

    def _write(self, step: _Stored, index: int, message: torch.Tensor) -> None:
        self._files.makedirs(f"{self._root}/{step.folder}", exist_ok=True)
        with self._files.open(self._path(step, index), "wb") as file:
            file.write(message.cpu().numpy().data)
            # After a crash, the mark must not be there without its messages.
            if "local" in self._files.protocol:
                file.flush()
                os.fsync(file.fileno())

    def _publish(self, step: _Stored) -> None:
        written = set(self._names(f"{self._root}/{step.folder}"))
        if unseen := step.messages - sum(f"{n}.fp8w" in written for n in range(step.messages)):
            raise ValueError(
                f"the first sender cannot see {unseen} of the {step.messages} messages in "
                f"{self._root}/{step.folder}; all ranks need the same folder, on shared storage"
            )
        self._files.pipe_file(f"{self._root}/{step.mark}", b"")

    def _remove_all_but(self, newest_first: Sequence[_Stored]) -> None:
        """Remove what is older than the full steps that stay, and what failed writes have left."""
        oldest = [step for step in newest_first if step.is_full][: self._keep][-1]
        kept = {name for x in newest_first if x >= oldest for name in (x.mark, x.folder)}
        try:
            names = [name for name in self._names(self._root) if name not in kept]
            # Marks go first, so that no reader starts on a step that is being removed.
            for mark in filter(_MARK.fullmatch, names):
                self._files.rm_file(f"{self._root}/{mark}")
            for folder in (f"{self._root}/{name}" for name in filter(_FOLDER.fullmatch, names)):
                for message in filter(_MESSAGE.fullmatch, self._names(folder)):
                    self._files.rm_file(f"{folder}/{message}")
                with contextlib.suppress(OSError):  # An object store has no folders.
                    if not self._names(folder):  # Some file systems would remove what it holds.
                        self._files.rmdir(folder)
        except OSError as error:
            _text.warn(f"the step is written, but old ones stay in {self._root}: {error}")


def _missing(stored: Sequence[_Stored], receiver: WeightReceiver) -> Sequence[_Stored]:
    """The steps that take a receiver to the newest: the last full one and those after it."""
    start = max((index for index, step in enumerate(stored) if step.is_full), default=0)
    run, held = receiver._progress.run, receiver.step or 0
    return [step for step in stored[start:] if step.run != run or step.step > held]
