"""Finds mixture-of-experts routers, in which a small error sends a token to other experts."""

import re
from typing import Any

from torch import nn

from fp8comm.parallel.selection import parameters_of

_ROUTER = re.compile("router", re.IGNORECASE)
_GATE = re.compile(r"(\w+_)?(gate|gating)(_weight|_network)?")


def routers(model: nn.Module) -> frozenset[str]:
    """The names of routers' parameters. A `gate` counts only beside experts: MLPs have one too."""
    found: set[nn.Parameter] = set()
    for block in model.modules():
        parts: dict[str, Any] = {
            **dict(block.named_parameters(recurse=False)),
            **dict(block.named_children()),
        }
        labels = {name: f"{name} {type(part).__name__}" for name, part in parts.items()}
        has_experts = any(map(_is_experts, labels.values()))
        for name, part in parts.items():
            is_named = _ROUTER.search(labels[name]) or (has_experts and _GATE.fullmatch(name))
            if is_named and isinstance(part, nn.Parameter):
                found.add(part)
            # Some models call a whole layer a router, with its experts.
            elif is_named and not any(_is_experts(path) for path, _ in part.named_parameters()):
                found.update(part.parameters())
    return frozenset(named.name for named in parameters_of(model) if named.parameter in found)


def _is_experts(label: str) -> bool:
    return "expert" in label.lower()
