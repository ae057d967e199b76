"""`register_tp`: a plan of torch's styles, applied with quantized collectives."""

import dataclasses
import fnmatch
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import parallel

from fp8comm import _text
from fp8comm.formats import FormatLike
from fp8comm.overlap import Userbuffers
from fp8comm.parallel import registration
from fp8comm.parallel.handle import Hooks, Row
from fp8comm.parallel.routers import routers
from fp8comm.parallel.selection import Names, exact_like
from fp8comm.parallel.tp import hugging_face, styles, ties
from fp8comm.parallel.tp.communication import SIDES, Communication, Options, Overlap
from fp8comm.runtime import agreeing, communicator
from fp8comm.storage import StochasticRounding

Style = parallel.ParallelStyle
Plan = Style | Mapping[str, Style | str]

_TORCH_STYLES = (parallel.ColwiseParallel, parallel.RowwiseParallel, parallel.PrepareModuleInput)
_OUR_STYLES = (styles.ColwiseParallel, styles.RowwiseParallel, styles.PrepareModuleInput)
_ATTENTION = re.compile(r"attn|attention|qkv|^(w?[qkv]|[qkvo]_proj|query|key|value)$", re.I)
_MLP = re.compile(r"mlp|ffn|feed_?forward|expert", re.I)
_REGISTERED = "_fp8comm_tp"


class _Match(NamedTuple):
    name: str
    module: nn.Module
    style: Style
    communication: Communication | None
    """None where torch's style runs."""


class TensorParallelHooks(Hooks):
    """The handle of `register_tp`. Its table counts the bytes that each module has sent so far.

    Attributes:
        buffers: The `Userbuffers` that `max_tokens` asked for, or None.
    """

    _subject = "module"

    def __init__(self, mesh: DeviceMesh, options: Options) -> None:
        super().__init__(mesh.get_group())
        self.buffers, self._gradients = options.buffers, options.gradients
        self._installed: dict[int, Any] = {}
        self._matches: list[_Match] = []

    @property
    def layers(self) -> dict[str, str | None]:
        """For each module, whose entries of an overlap configuration it follows, as "qkv"."""
        return {name: ours.options.layer for name, _, _, ours in self._matches if ours}

    def rows(self) -> list[Row]:
        rows = []
        for name, _, _, communication in self._matches:
            if communication is None:
                rows += [Row(name, side, None) for side in ("activations", "grads")]
                continue
            for side, route in zip(SIDES, communication.routes, strict=True):
                sent = route.counters[0]
                sizes = (sent.stock_bytes + part for part in (sent.plain_bytes, sent.bytes_sent))
                rows.append(Row(name, side, route.format, *sizes))
        return rows

    def _uninstall(self) -> None:
        for installed in self._installed.values():
            installed.uninstall()
        if self.buffers:
            self.buffers.close()

    def _state(self) -> dict[str, Any]:
        return self._gradients.state({}, "")

    def _load(self, state: Mapping[str, Any]) -> None:
        self._gradients.loader(state, {}, "")()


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
    rounding: StochasticRounding | None = None,
    within_nodes: FormatLike | None = None,
    ranks_per_node: int | None = None,
    src_data_rank: int | None = 0,
    scaled_matmul: bool = False,
) -> TensorParallelHooks:
    """`parallelize_module(model, mesh, plan)`, with fp8comm's styles in place of torch's.

    Other styles, embeddings and gathered logits stay stock, and a module that is or holds a
    mixture-of-experts router is exact. fp8comm's own styles in `plan` keep their arguments. All
    ranks call this together, before `fully_shard`.

    Args:
        model: The module to shard, in place.
        mesh: A one-dimensional `DeviceMesh`.
        plan: A style, or a mapping from paths to styles or to Hugging Face's names for them.
        activations: The format of the forward collectives. None leaves them to torch.
        grads: The format of the backward collectives. None leaves them to torch.
        overlap: An `OverlapConfig`, its file or its mapping. `{}` is the defaults, None no overlap.
        layers: Name patterns to "qkv", "proj", "fc1" or "fc2", where the names do not say.
        max_tokens: Gives all modules one set of `Userbuffers` for this many tokens.
        agree: Whether ranks exchange the lengths of a sharded input at every call. False promises
            that local shards are even, and that DTensors have their true shape.
        rounding: A `StochasticRounding` for the gradients. The handle's `state_dict` holds it.
        within_nodes: In a group that spans nodes, a format for the hop of each sum within a node.
        ranks_per_node: Takes this many consecutive ranks for a node, in place of what is detected.
        src_data_rank: The rank whose parameters are sharded, or None for each rank's own.
        scaled_matmul: Quantize the weights of layers that gather their input, too, and multiply
            the arriving bytes with torch's scaled matmul. The backward pass is unchanged.

    Returns:
        A handle with counters, a table, `suspended()` and `remove()`.

    Raises:
        MismatchError: On every rank, if an argument is wrong on one or differs between them. The
            model is then unchanged.
    """
    styles.check_mesh(mesh)
    comm = communicator(mesh.get_group())
    with agreeing(comm, "register_tp") as ranks:
        registration.check_model(model, "register_tp")
        for parameter in model.parameters():
            comm.adopt(parameter.device)
        buffers = None if max_tokens is None else Userbuffers(max_tokens)
        given = (activations, grads, overlap, buffers, agree, rounding, ranks_per_node)
        options = Options(*given, scaled_matmul=scaled_matmul, within_nodes=within_nodes)
        options.hooks = hooks = TensorParallelHooks(mesh, options)
        entries = plan if isinstance(plan, Mapping) else {"": plan}
        matches = _match(model, mesh, entries, options, layers or {})
        earlier = _installed_earlier(model, matches)
        ties.check(model, {match.module: match.style for match in matches})
        routes = {
            f"{name} ({type(style).__name__})": communication.spelled if communication else "stock"
            for name, _, style, communication in matches
        }
        registration.agree(ranks, {**options.compared, "src_data_rank": src_data_rank}, [routes])

    positions = {module: position for position, module in enumerate(model.modules())}
    hooks._matches = sorted(matches, key=lambda match: positions[match.module])
    before = dict(model.named_parameters(remove_duplicate=False))
    for index, (_, module, style, communication) in enumerate(matches):
        if communication:
            ours = earlier[index] if earlier else None
            ours = ours or styles.parallelize(style, module, mesh, src_data_rank)
            hooks._installed[index] = ours
            ours.install(communication)
        elif earlier is None:
            parallel.parallelize_module(module, mesh, style, src_data_rank=src_data_rank)
    ties.restore(model, before)
    if not hooks._installed:
        _text.warn(
            "register_tp: the plan gives no nn.Linear a ColwiseParallel or RowwiseParallel, so the "
            "model is sharded, but nothing is quantized"
        )
    setattr(model, _REGISTERED, (hooks, list(map(_layout, matches))))
    return hooks


def _match(model: nn.Module, mesh: Any, plan: Any, options: Options, layers: Any) -> list[_Match]:
    # These probes let torch resolve the plan's patterns, and change nothing.
    found: list[Any] = []
    for path, style in hugging_face.resolve(plan, model):
        probe = hugging_face.FunctionStyle(lambda *call: found.append(call[:2]), style)
        parallel.parallelize_module(model, mesh, {path: probe})

    names, unused, matches, spared = Names(model), set(layers), [], routers(model)
    for style, module in found:
        name, own = names.path(module), None
        # A subclass of the user's may do anything, so only torch's very classes are replaced.
        if type(style) in _TORCH_STYLES + _OUR_STYLES and not styles.why_stock(style, module):
            if isinstance(style, _OUR_STYLES):
                own = dataclasses.replace(style.options, hooks=options.hooks)
            else:
                patterns = [pattern for pattern in layers if fnmatch.fnmatchcase(name, pattern)]
                layer = layers[patterns[0]] if patterns else _guess_layer(model, name, style)
                styles.check_layer(layer, style)
                own = dataclasses.replace(options, layer=layer, exact_logits=True)
                if any(router.startswith(f"{name}." if name else "") for router in spared):
                    own = _exactly(own)
                unused -= set(patterns)
        name = name or type(model).__name__
        communication = Communication(mesh, own, style, name) if own else None
        matches.append(_Match(name, module, style, communication))
    if not matches:
        raise ValueError(
            "the plan matches no module, so nothing would be sharded or quantized; its keys must "
            f"be paths below {type(model).__name__}"
        )
    # A pipeline's first stage may hold only an embedding, and get the arguments of all stages.
    if unused and (example := next((match.name for match in matches if match.communication), "")):
        raise ValueError(
            f"the pattern {min(unused)!r} in layers matches no module of the plan; "
            f"it must match a whole name, such as {example!r}"
        )
    return matches


def _exactly(options: Options) -> Options:
    """Exact options, for a router or its block. Overlap is off, since it may name formats too."""
    activations, grads = (fmt and exact_like(fmt) for fmt in options.formats)
    return dataclasses.replace(
        options, activations=activations, grads=grads, overlap=None, scaled_matmul=False
    )


def _guess_layer(model: nn.Module, name: str, style: Style) -> str:
    """A layer name such as "qkv", from the innermost module that is named as attention or MLP."""
    in_attention, in_mlp = styles.layers_for(style)
    parts = name.split(".") if name else []
    for depth in range(len(parts), -1, -1):
        module = model.get_submodule(".".join(parts[:depth]))
        for word in (*parts[depth - 1 : depth], type(module).__name__):
            if _MLP.search(word) or _ATTENTION.search(word):
                return in_mlp if _MLP.search(word) else in_attention
    return in_mlp


def _installed_earlier(model: nn.Module, matches: list[_Match]) -> dict[int, Any] | None:
    """What a removed registration installed, by match, for reuse; None for an unsharded model."""
    if not hasattr(model, _REGISTERED):
        ours = (match for match in matches if match.communication)
        linear = [match for match in ours if isinstance(match.style, styles.LinearStyle)]
        for index, match in enumerate(linear):
            styles.check_is_new(match.style, match.module)
            if any(match.module is other.module for other in linear[:index]):
                raise ValueError(f"the plan gives {match.name!r} two styles; keep one")
        return None
    hooks, layouts = getattr(model, _REGISTERED)
    if not hooks._removed:
        raise ValueError("this model is already registered; remove() its hooks first")
    if layouts != list(map(_layout, matches)):
        raise ValueError("this model is already sharded by another plan; register it with that one")
    return hooks._installed


def _layout(match: _Match) -> tuple[object, ...]:
    keys = ("input_layouts", "input_kwarg_layouts", "output_layouts", "use_local_output")
    return (match.name, not match.communication, *(getattr(match.style, key, None) for key in keys))
