"""`register_tp`: a plan of torch's styles, applied with quantized collectives."""

import dataclasses
import fnmatch
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, parallel

from fp8comm.collectives.communicator import communicator
from fp8comm.formats import FormatLike
from fp8comm.overlap import Userbuffers
from fp8comm.overlap.entries import check_spelling
from fp8comm.parallel import registration
from fp8comm.parallel.handle import Hooks, Row
from fp8comm.parallel.selection import Names
from fp8comm.parallel.tp import styles
from fp8comm.parallel.tp.site import Overlap, Settings, Site

Style = parallel.ParallelStyle
Plan = Style | Mapping[str, Style | str]

_TORCH_STYLES = (parallel.ColwiseParallel, parallel.RowwiseParallel, parallel.PrepareModuleInput)
_OUR_STYLES = (styles.ColwiseParallel, styles.RowwiseParallel, styles.PrepareModuleInput)
# As Hugging Face models spell their plans.
_BY_NAME = {
    "colwise": parallel.ColwiseParallel,
    "rowwise": parallel.RowwiseParallel,
    "colwise_gather_output": lambda: parallel.ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: parallel.RowwiseParallel(input_layouts=Replicate()),
}
_ATTENTION = re.compile(r"attn|attention|qkv|^(w?[qkv]|[qkvo]_proj|query|key|value)$", re.I)
_MLP = re.compile(r"mlp|ffn|feed_?forward|expert", re.I)
_REGISTERED = "_fp8comm_tp"


class _Match(NamedTuple):
    name: str
    module: nn.Module
    style: Style
    settings: Settings | None
    """None where torch's style runs."""


class TensorParallelHooks(Hooks):
    """Its table counts the bytes that each module has sent so far."""

    _subject = "module"

    def __init__(self, max_tokens: int | None) -> None:
        super().__init__()
        self.buffers = None if max_tokens is None else Userbuffers(max_tokens)
        self._sites: list[tuple[str, Site | None]] = []
        self._positions: dict[str, int] = {}

    @property
    def layers(self) -> dict[str, str | None]:
        """For each module, whose entries of an overlap configuration it follows, as "qkv"."""
        return {name: site.settings.layer for name, site in self._sites if site}

    def rows(self) -> list[Row]:
        rows = []
        for name, site in sorted(self._sites, key=lambda pair: self._positions[pair[0]]):
            if site is None:
                rows += [Row(name, side, None) for side in ("activations", "grads")]
                continue
            for side, route in zip(("activations", "grads", "wgrad"), site.routes, strict=True):
                sent = route.counters[0]
                rows.append(Row(name, side, route.format, sent.plain_bytes, sent.bytes_sent))
        return rows

    def _uninstall(self) -> None:
        if self.buffers:
            self.buffers.close()


def register_tp(
    model: nn.Module,
    mesh: DeviceMesh,
    plan: Plan,
    *,
    activations: FormatLike | None = "mxfp8",
    grads: FormatLike | None = "mxfp8",
    overlap: Overlap = None,
    layers: Mapping[str, str] | None = None,
    max_tokens: int | None = None,
    agree: bool = True,
    src_data_rank: int | None = 0,
) -> TensorParallelHooks:
    """`parallelize_module(model, mesh, plan)`, with fp8comm's styles in place of torch's.

    Other styles, embeddings and gathered logits stay stock; fp8comm's own styles in `plan` keep
    their arguments. `layers` maps name patterns to "qkv", "proj", "fc1" or "fc2" where the names
    do not say. With `max_tokens`, all modules share `Userbuffers`. All ranks call this together.
    """
    styles.check_mesh(mesh)
    comms = [communicator(mesh.get_group())]
    try:
        registration.check_model(model, "register_tp")
        hooks = TensorParallelHooks(max_tokens)
        settings = Settings.checked(activations, grads, overlap, hooks.buffers, agree)
        settings = dataclasses.replace(settings, spares_logits=True, hooks=hooks)
        matches = _match(model, mesh, plan, settings, layers or {})
        earlier = _earlier_sites(model, matches)
    except (TypeError, ValueError, OSError) as error:
        raise registration.refuse("register_tp", comms, error) from error
    compared = {"max_tokens": max_tokens, "agree": bool(agree), "src_data_rank": src_data_rank}
    details = {f"{each.name} ({type(each.style).__name__})": _spelled(each) for each in matches}
    registration.agree("register_tp", comms, compared, [details])

    positions = {module: position for position, module in enumerate(model.modules())}
    for index, (name, module, style, own) in enumerate(matches):
        site = earlier[index] if earlier else None
        if own and site:
            site.configure(own)
        elif own:
            site = styles.install(style, module, mesh, own, src_data_rank)
        elif not earlier:
            parallel.parallelize_module(module, mesh, style, src_data_rank=src_data_rank)
        hooks._sites.append((name, site))
        hooks._positions[name] = positions[module]
    setattr(model, _REGISTERED, (hooks, list(map(_layout, matches))))
    return hooks


class _Probe(Style):
    """Lets `parallelize_module` resolve a plan's patterns, and changes nothing."""

    def __init__(self, style: Style, found: list[tuple[nn.Module, Style]]) -> None:
        self._style, self._found = style, found

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._found.append((module, self._style))
        return module


def _match(
    model: nn.Module, mesh: DeviceMesh, plan: Plan, settings: Settings, layers: Mapping[str, str]
) -> list[_Match]:
    found: list[tuple[nn.Module, Style]] = []
    entries = plan if isinstance(plan, Mapping) else {"": plan}
    probes: dict[str, Style] = {path: _Probe(_style(each), found) for path, each in entries.items()}
    parallel.parallelize_module(model, mesh, probes)

    names, unused, matches = Names(model), dict(layers), []
    for module, style in found:
        name, own = names.path(module), None
        # A subclass of the user's may do anything, so only torch's very classes are replaced.
        if type(style) in _TORCH_STYLES + _OUR_STYLES and not styles.why_stock(style, module):
            if isinstance(style, _OUR_STYLES):
                own = dataclasses.replace(style.settings, hooks=settings.hooks)
            else:
                patterns = [each for each in layers if fnmatch.fnmatchcase(name, each)]
                layer = layers[patterns[0]] if patterns else _guess(model, name, style)
                styles.check_layer(layer, style)
                own = dataclasses.replace(settings, layer=layer)
                for pattern in patterns:
                    unused.pop(pattern, None)
        matches.append(_Match(name or type(model).__name__, module, style, own))
    if not any(each.settings for each in matches):
        raise ValueError(
            "the plan gives no nn.Linear a ColwiseParallel or RowwiseParallel, so nothing would "
            f"be quantized; its keys must be paths below {type(model).__name__}"
        )
    if unused:
        example = next(each.name for each in matches if each.settings)
        raise ValueError(
            f"the pattern {next(iter(unused))!r} in layers matches no module of the plan; "
            f"it must match a whole name, such as {example!r}"
        )
    return matches


def _style(given: Any) -> Style:
    if isinstance(given, str):
        check_spelling("style", given, _BY_NAME)
        return _BY_NAME[given]()  # type: ignore[operator]
    if not isinstance(given, Style):
        raise TypeError(f"a plan holds ParallelStyle objects or their names, but has {given!r:.80}")
    return given


def _guess(model: nn.Module, name: str, style: Style) -> str:
    """The innermost module whose name or class says attention or MLP decides."""
    in_attention, in_mlp = styles.layers_for(style)
    parts = name.split(".") if name else []
    for depth in range(len(parts), -1, -1):
        module = model.get_submodule(".".join(parts[:depth]))
        for word in (*parts[depth - 1 : depth], type(module).__name__):
            if _MLP.search(word):
                return in_mlp
            if _ATTENTION.search(word):
                return in_attention
    return in_mlp


def _earlier_sites(model: nn.Module, matches: list[_Match]) -> list[Site | None]:
    """A model whose hooks were removed is still sharded: its sites only get new settings."""
    if not hasattr(model, _REGISTERED):
        linear = [m for m in matches if m.settings and isinstance(m.style, styles.LinearStyle)]
        for index, each in enumerate(linear):
            styles.check_is_new(each.style, each.module)
            if any(each.module is other.module for other in linear[:index]):
                raise ValueError(f"the plan gives {each.name!r} two styles; keep one")
        return []
    hooks, layouts = getattr(model, _REGISTERED)
    if not hooks._removed:
        raise ValueError("this model is already registered; remove() its hooks first")
    if layouts != list(map(_layout, matches)):
        raise ValueError("this model is already sharded by another plan; register it with that one")
    return [site for _, site in hooks._sites]


def _layout(match: _Match) -> tuple[object, ...]:
    keys = ("input_layouts", "input_kwarg_layouts", "output_layouts", "use_local_output")
    return (match.name, match.settings is None, *(getattr(match.style, key, None) for key in keys))


def _spelled(match: _Match) -> str:
    if match.settings is None:
        return "stock"
    is_column = not isinstance(match.style, parallel.RowwiseParallel)
    return ", ".join(map(str, match.settings.routes(is_column)))
