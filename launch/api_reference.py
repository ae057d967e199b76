"""Rewrite docs/api.md from the public names' signatures and docstrings."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fp8comm

PAGE = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION = """\
# API reference

Every public name. `python launch/api_reference.py` writes this page from the docstrings.

In signatures, `FormatLike` is a format's name or a `Format`. `Value` is a tensor, a storage or a
`QuantizedTensor`, and `Values` a list of them. With `async_op=True`, a call returns a `Handle` of
its result. The adapters in `fp8comm.integrations` are in [Recipes](recipes.md#training-frameworks).
"""
SECTIONS = {
    "Hooks and styles": ("parallel", "weight_sync"),
    "Collectives": ("collectives", "functional"),
    "Handles, error feedback and counters": ("runtime",),
    "Overlap": ("overlap",),
    "Formats and quantized tensors": ("formats", "storage", "serialization", "kernels"),
}


def public_names() -> dict[str, Any]:
    names = {name: getattr(fp8comm, name) for name in fp8comm.__all__}
    for name in fp8comm.functional.__all__:
        names[f"functional.{name}"] = getattr(fp8comm.functional, name)
    return {name: member for name, member in names.items() if callable(member)}


def members(cls: type) -> dict[str, Any]:
    """Its methods and properties, less those of torch's classes and of other public ones."""
    public, found = public_names().values(), {}
    extends_torch = any(base.__module__.partition(".")[0] == "torch" for base in cls.__mro__)
    for owner in cls.__mro__:
        if owner.__module__.startswith("fp8comm") and (owner is cls or owner not in public):
            for name, member in vars(owner).items():
                is_public = name == "__call__" or not name.startswith("_")
                if is_public and inspect.isfunction(function_of(member)):
                    is_torchs = extends_torch and not function_of(member).__doc__
                    found.setdefault(name, None if is_torchs else member)
    return {name: member for name, member in found.items() if member}


def function_of(member: Any) -> Any:
    """The plain function behind a property or a decorator."""
    for attribute in ("fget", "func", "__func__"):
        member = getattr(member, attribute, member)
    return inspect.unwrap(member)


def definition(function: Any) -> ast.FunctionDef:
    """From the source, since evaluated annotations are long and differ between versions."""
    return ast.parse(textwrap.dedent(inspect.getsource(function_of(function)))).body[0]


def constructor(cls: type) -> Any:
    """The function that takes its arguments; None if users only receive objects of the class."""
    if "Args:" in cls.__doc__ or "__call__" in vars(cls):
        methods = (getattr(cls, name) for name in ("__init__", "__new__"))
        return next(filter(inspect.isfunction, methods))
    return None


def signature(name: str, function: Any) -> str:
    node = definition(function)
    node.args.args = [arg for arg in node.args.args if arg.arg not in ("self", "cls")]
    arguments = re.sub(r"(?<=[\w\]])=", " = ", ast.unparse(node.args)).replace("'", '"')
    result = "" if node.name in ("__init__", "__new__") else ast.unparse(node.returns).strip("'")
    if any("contextmanager" in ast.unparse(decorator) for decorator in node.decorator_list):
        result = result.replace("Iterator", "ContextManager")
    arrow = result and f" -> {result}"
    if len(line := f"{name}({arguments}){arrow}") > 96:
        listed = re.split(r", (?=\*|\w+: )", arguments)
        line = "\n".join([f"{name}(", *(f"    {argument}," for argument in listed), f"){arrow}"])
    return f"```py\n{line}\n```"


def markdown(docstring: str) -> Iterator[str]:
    """Its paragraphs, with sections such as `Args:` as lists."""
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title == "Returns":
            yield f"**Returns:** {' '.join(body.split())}"
        elif title in ("Args", "Attributes", "Raises"):
            entries = (
                entry.partition(":") for entry in re.split(r"\n(?=\S)", textwrap.dedent(body))
            )
            items = (
                f"- `{names.replace(', ', '`, `')}`: {' '.join(text.split())}"
                for names, _, text in entries
            )
            yield f"**{title}:**\n\n" + "\n".join(items)
        else:
            yield paragraph


def describe(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    if function := constructor(thing) if inspect.isclass(thing) else thing:
        yield signature(name, function)
    yield from markdown(thing.__doc__)
    properties, methods = [], []
    for key, member in members(thing).items() if inspect.isclass(thing) else ():
        function = function_of(member)
        if isinstance(member, property | functools.cached_property):
            kind = ast.unparse(definition(function).returns)
            properties.append(f"- `{key}: {kind}`: {' '.join(function.__doc__.split())}")
        else:
            methods += [f"#### `{name}.{key}`", signature(key, function)]
            methods += markdown(function.__doc__)
    if properties:
        yield "**Properties:**\n\n" + "\n".join(properties)
    yield from methods


def package_of(thing: Any) -> str:
    """Where it is defined, which `__module__` may hide."""
    if inspect.isclass(thing) and thing.__module__ == "fp8comm":
        packages = (name for names in SECTIONS.values() for name in names)
        homes = (name for name in packages if vars(getattr(fp8comm, name)).get(thing.__name__))
        return next(homes, "parallel")
    return thing.__module__.split(".")[1]


def page() -> str:
    titles = {package: title for title, packages in SECTIONS.items() for package in packages}
    sections: dict[str, list[str]] = {title: [f"## {title}"] for title in SECTIONS}
    for name, thing in sorted(public_names().items(), key=lambda item: inspect.isclass(item[1])):
        sections[titles[package_of(thing)]] += describe(name, thing)
    return "\n".join([INTRODUCTION, *("\n\n".join(parts) + "\n" for parts in sections.values())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
