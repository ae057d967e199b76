"""Weight sync as a backend of vLLM's weight transfer, under the name "fp8comm"."""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8comm.integrations.vllm.trainer import InitInfo

__all__ = ["InitInfo"]


def register() -> None:
    """The plug-in's entry point. Every vLLM process calls it, so it loads neither side."""
    try:
        from vllm.distributed.weight_transfer import factory

        sides = {
            "trainer": (factory.WeightTransferTrainerFactory, "TrainerEngine"),
            "worker": (factory.WeightTransferEngineFactory, "WorkerEngine"),
        }
    except (ImportError, AttributeError):  # An older vLLM, which must still start.
        return
    for module, (registry, name) in sides.items():
        with contextlib.suppress(ValueError):  # It is registered already.
            registry.register_engine("fp8comm", f"{__name__}.{module}", name)


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.trainer"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
