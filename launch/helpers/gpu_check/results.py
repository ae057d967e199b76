"""Keeps every result in the user's folder as it comes, so that a later run can go on from it."""

import json
import os
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SUMMARY, ARCHIVE, LOGS, STATE = "summary.txt", "logs.tar.gz", "stage_logs", "state.json"
PASSED, FAILED, HUNG, OUT_OF_TIME = "passed", "FAILED", "HUNG", "OUT OF TIME"
UNFINISHED, NOT_RUN = "UNFINISHED", "NOT RUN"


class Row(NamedTuple):
    result: str
    seconds: int = 0
    note: str = ""


class Results:
    """A row for each stage. A stage's files are in `logs`, with the stage's name as their stem."""

    def __init__(self, folder: Path, names: Sequence[str], chosen: Sequence[str]) -> None:
        self.folder, self.logs = folder, folder / LOGS
        self.rows = {name: Row(NOT_RUN) for name in chosen}
        self._names = names
        self._subject: dict[str, str] | None = None
        self.logs.mkdir(parents=True, exist_ok=True)

    def resume(self, subject: dict[str, str], is_afresh: bool = False) -> None:
        """Take over an earlier run's results if they are about the same subject, or delete them.

        The subject is all that results depend on, such as the sources and the GPU.
        """
        try:
            earlier = json.loads((self.logs / STATE).read_text(encoding="utf-8"))
        except (OSError, ValueError):
            earlier = None
        waiting = [name for name in self._names if self.row(name).result == NOT_RUN]
        if earlier and earlier["subject"] == subject and not is_afresh:
            print(f"Going on from the results in {self.folder}; --afresh would start over")
            rows = earlier["rows"]
            self.rows |= {name: Row(*rows[name]) for name in waiting if name in rows}
        else:
            if earlier and not is_afresh:
                other = [key for key in subject if subject[key] != earlier["subject"].get(key)]
                print(f"Starting over: the earlier results are for other {' and '.join(other)}")
            (self.logs / STATE).unlink(missing_ok=True)
            for name in waiting:
                self.delete_files(name)
        self._subject = subject

    def row(self, name: str) -> Row:
        return self.rows.get(name, Row(NOT_RUN))

    def record(self, name: str, row: Row) -> None:
        self.rows[name] = row._replace(note=row.note[:120])
        write_whole(self.folder / SUMMARY, self.summary())
        if self._subject is not None:  # Until then, an earlier run's state must stay.
            rows = {name: row for name, row in self.rows.items() if row.result != NOT_RUN}
            write_whole(self.logs / STATE, json.dumps({"subject": self._subject, "rows": rows}))

    def summary(self) -> str:
        lines = [(name, *self.rows[name]) for name in self._names if name in self.rows]
        lines.insert(0, ("stage", "result", "seconds", "note"))
        return "".join("{:22} {:12}{:>7}  {}".format(*line).rstrip() + "\n" for line in lines)

    def archive(self) -> None:
        unfinished = self.logs / ARCHIVE
        with tarfile.open(unfinished, "w:gz") as archive:
            archive.add(self.folder / SUMMARY, f"logs/{SUMMARY}")
            for name in (name for name, row in self.rows.items() if row.result != NOT_RUN):
                for path in self.logs.glob(f"{name}.*"):
                    archive.add(path, f"logs/{path.name}")
        os.replace(unfinished, self.folder / ARCHIVE)

    def delete_files(self, name: str) -> None:
        for path in list(self.logs.glob(f"{name}.*")):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def write_whole(path: Path, text: str) -> None:
    """A run that is killed leaves the old text or the new."""
    unfinished = path.with_name(f".{path.name}.new")
    unfinished.write_text(text, encoding="utf-8")
    os.replace(unfinished, path)
