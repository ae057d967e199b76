"""The scripts that compute the docs' tables."""

import importlib
import json

import pytest

from fp8comm.cli import main


@pytest.fixture
def script(pytestconfig, monkeypatch):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "launch")
    return importlib.import_module


@pytest.fixture
def page(pytestconfig):
    return lambda name: (pytestconfig.rootpath / "docs" / name).read_text(encoding="utf-8")


def test_the_tables_of_bytes_show_what_the_layouts_send(script, page):
    scatter, gather = script("scale").tables()
    assert scatter in page("performance.md"), "paste in the output of launch/scale.py"
    assert gather in page("performance.md"), "paste in the output of launch/scale.py"


def test_the_table_of_estimates_is_the_models(script, page, tmp_path):
    assert main(["bench", "estimate", "--json", str(tmp_path / "estimate.json")]) == 0
    tables, shown = script("helpers.figure_tables"), page("performance.md")
    assert "<!-- estimates -->" in shown
    expected = tables.fill(shown, tables.Measurements(tmp_path))
    assert shown == expected, "run launch/figures.sh estimate"


def test_new_figures_replace_their_own_table_and_nothing_else(script, page, tmp_path):
    tables, before = script("helpers.figure_tables"), page("performance.md")
    row = {"collective": "all_gather", "ranks": 77, "seconds": 0.25, "launches": 9}
    row |= {"call_seconds": 0.5, "times_stock": 0.75}
    (tmp_path / "plans.json").write_text(json.dumps({"results": [row]}))

    after = tables.fill(before, tables.Measurements(tmp_path))
    assert "| 77 | 250.00 ms, 9 launches |" in after
    assert "| 500.00 ms | 0.75× |" in after
    assert after.partition("<!-- plans -->")[0] == before.partition("<!-- plans -->")[0]
    assert tables.fill(after, tables.Measurements(tmp_path)) == after
