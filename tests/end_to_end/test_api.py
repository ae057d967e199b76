"""The public names are documented and typed, and docs/api.md shows them as they are."""

import ast
import importlib
import inspect
import re

import pytest


@pytest.fixture
def api(pytestconfig, monkeypatch):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "launch")
    return importlib.import_module("api_reference")


@pytest.fixture
def functions(api):
    """Each public function, method and property by name, with the docstring that describes it."""
    found = {}
    for name, thing in api.public_names().items():
        if not inspect.isclass(thing):
            found[name] = thing, thing.__doc__
            continue
        for key, member in api.members(thing).items():
            found[f"{name}.{key}"] = member, api.function_of(member).__doc__
        if "Args:" in thing.__doc__:
            found[name] = api.constructor(thing), thing.__doc__
    return {name: (api.definition(function), text) for name, (function, text) in found.items()}


def test_the_reference_is_current(api):
    assert api.PAGE.read_text(encoding="utf-8") == api.page(), "run launch/api_reference.py"


def test_nothing_returns_any(functions):
    assert [
        name for name, (node, _) in functions.items() if ast.unparse(node.returns) == "Any"
    ] == []


def test_every_argument_of_a_function_or_constructor_is_described(functions):
    missing = [
        f"{name}({each.arg})"
        for name, (node, text) in functions.items()
        for each in (*node.args.args, *node.args.kwonlyargs)
        if "." not in name.removeprefix("functional.") or "Args:" in text
        if each.arg not in ("self", "cls")
        and not re.search(rf"^ +(\w+, )*{each.arg}(, \w+)*:", text, re.M)
    ]
    assert missing == []
