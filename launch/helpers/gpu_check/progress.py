"""Which tests of a stage have passed, over all its jobs and runs.

tests/resumable.py is the other end: it reads `done` and `failed`, and appends to `rank0` and so on.
"""

from pathlib import Path

from results import write_whole

OUTCOMES = ("passed", "failed", "skipped")


class Progress:
    def __init__(self, folder: Path, ranks: int) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._records = [folder / f"rank{rank}" for rank in range(ranks)]
        self._outcomes = {test: kind for kind in OUTCOMES for test in _whole_lines(folder / kind)}
        self._failed_in_this_run: list[str] = []  # Earlier runs' failures get another try.
        self._done_before_job = self._total = 0
        self.running: str | None = None
        """The test that the slowest rank is in."""
        self.update()  # A run that was killed has left its last results only in the ranks' records.
        self._total = 0

    def start_job(self) -> None:
        done = [*self.tests("passed"), *self.tests("skipped"), *self._failed_in_this_run]
        self._done_before_job, self.running = len(done), None
        write_whole(self._folder / "done", "\n".join(done))
        for record in self._records:
            record.write_text("")

    def update(self) -> None:
        """Take in what all ranks have got through."""
        self.running = None
        for line in min(map(_whole_lines, self._records), key=len):
            event, subject = line.split(" ", 1)
            self.running = subject if event == "started" else None
            if event == "selected":
                self._total = self._total or self._done_before_job + int(subject)
            elif event in OUTCOMES:
                self._outcomes[subject] = event
        self._save()

    def fail(self, test: str) -> None:
        self._outcomes[test] = "failed"
        self._failed_in_this_run.append(test)
        self._save()

    def tests(self, outcome: str) -> list[str]:
        return [test for test, kind in self._outcomes.items() if kind == outcome]

    def is_complete(self) -> bool:
        good = len(self.tests("passed")) + len(self.tests("skipped"))
        return good + len(self._failed_in_this_run) >= self._total

    def __str__(self) -> str:
        passed, failed, skipped = map(self.tests, OUTCOMES)
        text = f"{len(passed)} of {self._total or '?'} passed"
        if skipped:
            text += f", {len(skipped)} skipped"
        if failed:
            text += f", {len(failed)} failed, first {failed[0].rpartition('/')[2]}"
        return text

    def _save(self) -> None:
        for kind in OUTCOMES:
            write_whole(self._folder / kind, "".join(f"{test}\n" for test in self.tests(kind)))


def _whole_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
