"""Errors for calls that are written as torch's collectives, or as a sibling of ours, would be."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

F = TypeVar("F", bound=Callable[..., Any])


def check_is_no_torch_argument(fmt: Any) -> None:
    """Raise if what stands in the format's place is what torch's collectives take there."""
    first = fmt[0] if isinstance(fmt, list | tuple) and fmt else fmt
    if isinstance(first, torch.Tensor):
        found = "a tensor. The input comes first, and the result is returned or goes to out="
    elif first is not fmt and isinstance(first, int):
        found = "a list of sizes. Those come after it"
    elif isinstance(fmt, dist.ProcessGroup):
        found = "a process group. Pass that as group="
    elif isinstance(fmt, dist.ReduceOp | dist.ReduceOp.RedOpType) or first in ("sum", "avg"):
        found = "a reduce op. Pass that as op="
    else:
        return
    raise TypeError(f"unlike torch's, this call takes a format such as 'mxfp8', but fmt is {found}")


def explaining(positional: int, **keywords: str) -> Callable[[F], F]:
    """Explain more than `positional` arguments, and give advice for each of these `keywords`."""

    def decorate(function: F) -> F:
        name = function.__name__

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if len(args) > positional:
                check_is_no_torch_argument(args[1])
                raise TypeError(f"{name} takes {positional} arguments by position; name the others")
            for keyword in kwargs:
                if keyword in keywords:
                    raise TypeError(f"this {name} has no {keyword}=; {keywords[keyword]}")
            return function(*args, **kwargs)

        return cast(F, checked)

    return decorate
