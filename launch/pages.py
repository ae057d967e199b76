"""Markdown for the scripts that compute the docs' tables."""

from collections.abc import Iterable, Mapping


def table(rows: Iterable[Mapping[str, object]]) -> str:
    """Columns are the first row's keys. One that starts with a number is aligned right."""
    first, *_ = rows = list(rows)
    rules = ["---:" if str(cell)[0].isdigit() else "---" for cell in first.values()]
    lines = [first, rules, *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
