"""Finds the tensors of a model that a cast or a format would harm."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from fp8comm import _torch_private
from fp8comm.parallel.routers import routers
from fp8comm.parallel.selection import Names
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync.model import Local, Model

_EMBEDDING = re.compile("embed|^(emb|tok_emb|pos_emb|wte|wpe)$", re.IGNORECASE)


class Roles(NamedTuple):
    """Sets of tensors, each by its first name."""

    delicate: frozenset[str]
    """Neither cast nor quantized by default: buffers, scales, and the biases that pick experts."""
    unquantized: frozenset[str]
    """Those, and what `register` spares: routers and embeddings."""


def find(model: Model, tensors: Sequence[Local]) -> Roles:
    module = models.module_of(model)
    if module is None:
        module = _outline(name for local in tensors for name in local.names)
    of_routers, buffers = routers(module), set(map(id, module.buffers()))
    embeddings = {named.name for named in Names(module).all_of(module) if named.is_embedding}

    def is_delicate(local: Local) -> bool:
        attribute = local.names[0].rpartition(".")[2]
        picks_experts = "expert" in attribute or not of_routers.isdisjoint(local.names)
        is_buffer = id(local.value) in buffers and not local.is_statistic
        return is_buffer or "scale" in attribute or (local.is_vector and picks_experts)

    delicate = frozenset(local.names[0] for local in tensors if is_delicate(local))
    names = of_routers | embeddings
    spared = {local.names[0] for local in tensors if not names.isdisjoint(local.names)}
    return Roles(delicate, delicate | spared)


def _outline(names: Iterable[str]) -> nn.Module:
    """A module with these parameters, all empty, so that rules for modules apply to a dict."""
    root = nn.Module()
    for name in names:
        module, (*path, attribute) = root, name.split(".")
        for part in path:
            children = _torch_private.own_modules(module)
            if part not in children:
                children[part] = _embedding() if _EMBEDDING.search(part) else nn.Module()
            module = children[part]
        _torch_private.own_parameters(module)[attribute] = nn.Parameter(torch.empty(0))
    return root


def _embedding() -> nn.Module:
    return nn.Embedding.from_pretrained(torch.empty(0, 0))
