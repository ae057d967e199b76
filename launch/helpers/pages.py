"""Markdown for the scripts that compute the docs' tables."""

from collections.abc import Iterable, Mapping


def table(rows: Iterable[Mapping[str, object]]) -> str:
    """Columns are the first row's keys. One that holds only numbers is aligned right."""
    first, *_ = rows = list(rows)
    rules = ["---:" if all(str(row[key])[0].isdigit() for row in rows) else "---" for key in first]
    lines = [first, rules, *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
