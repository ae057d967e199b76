"""`quantize`, for torchtitan's `--override`."""

import contextlib
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torchtitan
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torchtitan.config.override import override
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

from fp8comm import _text
from fp8comm.formats import Format, FormatLike, get_format
from fp8comm.integrations._adapter import Adapter
from fp8comm.parallel import Hooks, QuantizedGroup, saved_state
from fp8comm.parallel.pipeline import PipelineStage
from fp8comm.parallel.selection import matches_any, parameters_of
from fp8comm.runtime import agreeing, communicator, count

__all__ = ["quantize"]

_DEGREES = {"tensor_parallel": "tp", "pipeline": "pp", "experts": "ep"}
"""For each setting, what torchtitan's `ParallelismContext` calls its number of ranks."""
_STATEFUL = ("error_feedback", "rounding", "weight_differences")


@override(target=MetricsProcessor.Config, description="Quantized communication")
def quantize(
    config: Any,
    *,
    tensor_parallel: FormatLike | None = None,
    pipeline: FormatLike | None = None,
    experts: FormatLike | None = None,
    measure_every: int | None = 500,
    trial: bool | int = False,
    **options: Any,
) -> Any:
    """Quantize what a `Trainer` sends: `--override fp8comm.integrations.torchtitan.quantize`.

    Args:
        config: torchtitan passes it. The other arguments follow the name as `=JSON`.
        tensor_parallel: The format of the column- and row-parallel layers' activations and
            gradients. With None, as for the next two, torchtitan sends them itself.
        pipeline: The format between pipeline stages.
        experts: The format of `AllToAllTokenDispatcher`'s dispatch and combine.
        measure_every: Measure and log FSDP's error in one of this many steps; None for never.
        trial: True, or a number of steps, to time FSDP's stock against its quantized steps as
            `Hooks.trial` does, and print the result. It needs `training.disable_cuda_graphs`.
        options: As for `fp8comm.register`, which covers FSDP and HSDP.
    """
    given = {"tensor_parallel": tensor_parallel, "pipeline": pipeline, "experts": experts}
    formats = {link: get_format(fmt) for link, fmt in given.items() if fmt is not None}
    new_adapter = functools.partial(Adapter, measure_every, use_fsdp2="drop FSDP1", trial=trial)
    new_adapter(options)  # A bad option should not wait for the model.
    trainer = _trainer_being_built()
    stock = _need(trainer, "engine_cls")
    _need(stock, "_forward_backward_body")
    engine = type(f"Quantized{stock.__name__}", (_Engine, stock), {})
    trainer.engine_cls = functools.partial(engine, trainer, formats, new_adapter, options)
    return config


class _Engine:
    """Goes before the trainer's own `TrainingEngine` in a class's bases."""

    def __init__(
        self: Any,
        trainer: Any,
        formats: dict[str, Format],
        new_adapter: Callable[[dict[str, Any]], Adapter],
        options: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._trainer, self._formats, self._options = trainer, formats, options
        self._new_adapter, self._adapter = new_adapter, new_adapter(options)
        self._until_closed = contextlib.ExitStack()
        self._per_group: tuple[float, float] | None = None
        """The bytes that a microbatch group sends, and that it would send unquantized."""
        self._sent = self._plain = 0.0
        super().__init__(*args, **kwargs)

    @property
    def hooks(self) -> Hooks | None:
        """Those of FSDP and HSDP, if this job has either."""
        return self._adapter.hooks

    def initialize(self: Any, **kwargs: Any) -> None:
        stock = functools.partial(super().initialize, **kwargs)  # type: ignore[misc]
        if kwargs.get("create_seed_checkpoint"):
            stock()
            return
        context, formats = self.parallelism_context, dict(self._formats)
        for link in [link for link in formats if getattr(context, _DEGREES[link]) == 1]:
            _text.warn(f"fp8comm: {link}={formats.pop(link)} does nothing at a degree of 1")
        with _quantized_stages(self, formats.get("pipeline")):
            stock()
        self._check_replays()
        if context.dp_cp_enabled:
            model, options = _joined(self.model_parts, self._options, context.pp_enabled)
            self._adapter = self._new_adapter(options)
            hooks = self._adapter.attach(model, context.world_size)
            if context.pp_enabled:
                _infer_shapes_exactly(self.pp_schedule, hooks)
        elif not formats:
            _text.warn(
                "fp8comm: this job has no data parallelism, so nothing is quantized; give a "
                f"format as one of {', '.join(_DEGREES)}"
            )
        if fmt := formats.get("tensor_parallel"):
            self._until_closed.enter_context(_quantized_linears(self, fmt))
        if fmt := formats.get("experts"):
            _quantize_dispatch(self, fmt)
        metrics = self._trainer.metrics_processor
        metrics.log = functools.partial(self._log, metrics.log)
        if self.hooks and hasattr(self, "checkpointer"):
            load = _need(self.checkpointer, "_load_checkpoint")
            self.checkpointer._load_checkpoint = functools.partial(self._load, load)

    def _check_replays(self: Any) -> None:
        if _has_graphs(self) and self._options.get("weight_differences"):
            raise ValueError(
                "weight_differences makes the host wait, which a CUDA graph cannot hold; drop it, "
                "or set training.disable_cuda_graphs"
            )
        if _has_graphs(self) and self._adapter._trial_steps:
            raise ValueError(
                "a trial switches between stock and quantized steps, but a CUDA graph replays one "
                "kind; drop trial, or set training.disable_cuda_graphs"
            )
        if self.sdc_replayer and (kept := [name for name in _STATEFUL if self._options.get(name)]):
            raise ValueError(
                f"with {kept[0]} a replayed step gives other bits, which sdc_replayer would report "
                "as corruption; drop one of the two"
            )

    def forward_backward(self: Any, *, microbatch_groups: list[Any], **kwargs: Any) -> Any:
        stock = super().forward_backward  # type: ignore[misc]
        result = stock(microbatch_groups=microbatch_groups, **kwargs)
        sent, plain = self._per_group
        self._sent += sent * len(microbatch_groups)
        self._plain += plain * len(microbatch_groups)
        return result

    def _forward_backward_body(self: Any, groups: list[Any], *args: Any, **kwargs: Any) -> Any:
        """What a CUDA graph captures. A replay skips this, and sends what the capture counted."""
        if not _has_graphs(self):
            self._adapter.begin_step(self.num_completed_steps)
        elif self._per_group is None:
            # Measuring makes the host wait, and the last warm-up must run just what is captured.
            self._adapter.begin_step(0)
        with count() as step, _head_prefetched(self):
            result = super()._forward_backward_body(groups, *args, **kwargs)  # type: ignore[misc]
        self._adapter.end_step()
        sizes = step.bytes_sent, step.plain_bytes
        self._per_group = tuple((size + step.stock_bytes) / len(groups) for size in sizes)
        return result

    def _log(self, log: Any, *args: Any, extra_metrics: Any = None, **kwargs: Any) -> None:
        ours = self._adapter.metrics()
        if self._plain:  # The adapter's own count lacks the other links, and a graph's replays.
            ours["fp8comm/bytes_saved"] = round(self._plain - self._sent)
            ours["fp8comm/bytes_ratio"] = self._sent / self._plain
        log(*args, extra_metrics=ours | (extra_metrics or {}), **kwargs)

    def save_checkpoint(self: Any, *, last_step: bool = False) -> bool:
        # Not through `extra_states`: a checkpoint that lacks one of those cannot be loaded.
        is_saved = super().save_checkpoint(last_step=last_step)  # type: ignore[misc]
        if is_saved and self.hooks and not (last_step and self.checkpointer.last_save_model_only):
            if not hasattr(self.checkpointer, "dcp_save"):
                self.checkpointer.maybe_wait_for_saving()  # It renames a finished folder.
            checkpoint = _need(self.checkpointer, "_create_checkpoint_id")(self.num_completed_steps)
            self.hooks.save(f"{checkpoint}/{saved_state.FOLDER}")
        return is_saved

    def load_checkpoint(self: Any) -> bool:
        is_loaded = super().load_checkpoint()  # type: ignore[misc]
        self._adapter.begin_trial(self.optim.optimizers)
        return is_loaded

    def _load(self, load: Any, states: dict[str, Any], checkpoint: str, **kwargs: Any) -> None:
        load(states, checkpoint, **kwargs)
        if self.hooks and "optimizer" in states:  # With the weights alone, a new run begins.
            self.hooks.load(f"{checkpoint}/{saved_state.FOLDER}")

    def close(self) -> None:
        self._adapter.end_trial()
        self._until_closed.close()
        super().close()  # type: ignore[misc]


def _trainer_being_built() -> Any:
    """An override is given one part of the configuration, and may not replace the whole."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
    raise RuntimeError(
        "fp8comm's override works in torchtitan's Trainer and its subclasses; in another trainer, "
        "call fp8comm.register on each of its model_parts"
    )


def _need(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        place = getattr(owner, "__name__", type(owner).__name__)
        raise RuntimeError(
            f"torchtitan {torchtitan.__version__} has no {place}.{name}, which fp8comm needs; "
            "upgrade fp8comm, or use torchtitan 0.4"
        )
    return getattr(owner, name)


def _has_graphs(engine: Any) -> bool:
    return _need(engine, "_forward_backward_cuda_graph_enabled")


@contextlib.contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    stock = _need(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, stock)


def _head_prefetched(engine: Any) -> contextlib.AbstractContextManager[None]:
    """The chunked loss calls `lm_head.unshard()`, which would ask the hooks for exact weights.

    They would gather twice more, and leave an event behind that a CUDA graph cannot wait for. An
    asynchronous `unshard` is a training step's prefetch, and keeps the weights that are there.
    """
    head = getattr(engine.loss_fn, "lm_head", None)
    if not (engine.hooks and engine.hooks.choices()["weights"] and isinstance(head, FSDPModule)):
        return contextlib.nullcontext()
    stock = head.unshard

    def unshard(async_op: bool = False) -> Any:
        handle: Any = stock(async_op=True)
        return handle if async_op else handle.wait()

    return _replaced(head, "unshard", unshard)


@contextlib.contextmanager
def _quantized_stages(engine: Any, fmt: Format | None) -> Iterator[None]:
    """In the block, torchtitan builds our pipeline stages in place of torch's."""
    if fmt is None:
        yield
        return
    build = functools.partial(PipelineStage, activations=fmt, grads=fmt)
    module = importlib.import_module("torchtitan.distributed.pipeline_parallel")
    with _replaced(module, "PipelineStage", build):
        yield
    if not all(isinstance(stage, PipelineStage) for stage in _stages(engine.pp_schedule)):
        raise ValueError(f"this model builds pipeline stages of its own; drop pipeline={fmt}")


def _stages(schedule: Any) -> list[Any]:
    return getattr(schedule, "_stages", None) or [_need(schedule, "_stage")]


def _infer_shapes_exactly(schedule: Any, hooks: Hooks) -> None:
    """A stage learns its shapes from a pass that is thrown away. It must leave no residual."""

    def suspended(infer: Any, *args: Any, **kwargs: Any) -> Any:
        with hooks.suspended():
            return infer(*args, **kwargs)

    for stage in _stages(schedule):
        for name in ("_forward_metadata_inference", "_backward_metadata_inference"):
            setattr(stage, name, functools.partial(suspended, _need(stage, name)))


def _quantized_linears(engine: Any, fmt: Format) -> contextlib.AbstractContextManager[None]:
    """Give only the linear layers our group. The loss and the routers use the same mesh."""
    module = importlib.import_module("torchtitan.models.common.linear.linear")
    overlapped = importlib.import_module("torchtitan.models.common.linear.async_linear")
    for name, *_ in engine.model_config.traverse(overlapped.AsyncRowParallelLinear.Config):
        raise ValueError(
            f"{name} sends within its own matmul; drop async tensor parallelism, or "
            f"tensor_parallel={fmt}"
        )
    group_of = _need(module, "spmd_mesh_group")
    group = QuantizedGroup(
        engine.parallelism_context.get_mesh("tp").get_group(),
        all_gather=fmt,
        reduce_scatter=fmt,
        all_reduce=fmt,
        during="always",
    )

    def ours(axis: str) -> Any:
        stock = group_of(axis)
        return group if stock is not None and axis == "tp" else stock

    return _replaced(module, "spmd_mesh_group", ours)


def _quantize_dispatch(engine: Any, fmt: Format) -> None:
    """Give the two exchanges of tokens our group. That of their counts keeps torchtitan's."""
    module = importlib.import_module("torchtitan.models.common.moe.token_dispatcher")
    covered = _need(module, "AllToAllTokenDispatcher")
    if not (configs := [*engine.model_config.traverse(module.LocalTokenDispatcher.Config)]):
        raise ValueError(
            f"experts={fmt} needs AllToAllTokenDispatcher, but this model has no dispatcher, as "
            "under Dist-MoE; drop one of the two"
        )
    for name, config, *_ in configs:
        if not isinstance(config, covered.Config):
            raise ValueError(
                f"experts={fmt} needs AllToAllTokenDispatcher, but {name} is a "
                f"{type(config).__qualname__}; drop one of the two"
            )
    modules = nn.ModuleList(engine.model_parts).modules()
    if not (dispatchers := [found for found in modules if isinstance(found, covered)]):
        return  # This pipeline stage has no experts.
    group = QuantizedGroup(engine.parallelism_context.get_mesh("ep").get_group(), all_to_all=fmt)

    def exchange(stock: Any, tokens: Any, _: Any, *splits: list[int]) -> Any:
        return stock(tokens, group, *splits)

    for dispatcher in dispatchers:
        for name in ("_dispatch_token_exchange", "_combine_token_exchange"):
            setattr(dispatcher, name, functools.partial(exchange, _need(dispatcher, name)))


def _joined(
    parts: list[nn.Module], options: dict[str, Any], is_pipelined: bool
) -> tuple[nn.Module, dict[str, Any]]:
    """This rank's stages as one module, and `options` with overrides that fit its names."""
    if not is_pipelined:
        return parts[0], options
    names = [named.name for part in parts for named in parameters_of(part)]
    options = dict(options)
    for option in ("weight_overrides", "grad_overrides"):
        if isinstance(overrides := options.get(option), Mapping):
            # A pattern may match in any stage, but a typo matches in none.
            with agreeing(communicator(None), option) as ranks:
                matched = ranks.share([key for key in overrides if matches_any(key, names)])
            if unused := set(overrides).difference(*matched.values()):
                raise ValueError(f"{option} has {min(unused)!r}, which matches no parameter")
        if overrides is not None:
            options[option] = functools.partial(_override_in_stage, overrides)
    return nn.ModuleList(parts), options


def _override_in_stage(overrides: Any, path: str, parameter: nn.Parameter) -> FormatLike | None:
    _, name = path.split(".", 1)
    if not isinstance(overrides, Mapping):
        return overrides(name, parameter)
    return next((fmt for key, fmt in overrides.items() if matches_any(key, [name])), None)
