"""Quantized collectives for distributed PyTorch training."""

import importlib
from typing import TYPE_CHECKING, Any

from fp8comm import functional
from fp8comm._version import __version__
from fp8comm.collectives import (
    AllGatherPlan,
    AllReducePlan,
    GatheredStorage,
    ReduceScatterPlan,
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    recv,
    reduce_scatter,
    send,
    send_recv,
)
from fp8comm.formats import Format, get_format
from fp8comm.kernels import use_backend
from fp8comm.overlap import OverlapConfig, Userbuffers, all_gather_matmul, matmul_reduce_scatter
from fp8comm.parallel import (
    Hooks,
    QuantizedGroup,
    Trial,
    compare_formats,
    register,
    register_ddp,
    register_fsdp,
)
from fp8comm.runtime import (
    Counters,
    ErrorFeedback,
    Handle,
    MismatchError,
    count,
    counters,
    detect_topology,
)
from fp8comm.serialization import deserialize, serialize
from fp8comm.storage import (
    CubicTensorStorage,
    DelayedScaling,
    ExactTensorStorage,
    Float8BlockwiseQTensorStorage,
    Float8TensorStorage,
    HadamardTensorStorage,
    Int8TensorStorage,
    MXFP4TensorStorage,
    MXFP8TensorStorage,
    NVFP4TensorStorage,
    QuantizedTensor,
    QuantizedTensorStorage,
    SeamError,
    StochasticRounding,
    from_torchao,
    from_transformer_engine,
    quantize,
    quantize_linear_weights,
    to_torchao,
    to_transformer_engine,
)
from fp8comm.weight_sync import (
    Meeting,
    SyncCounters,
    WeightFolder,
    WeightReceiver,
    WeightSender,
    meet,
)

if TYPE_CHECKING:
    from fp8comm.parallel.pipeline import PipelineStage
    from fp8comm.parallel.tp import (
        ColwiseParallel,
        PrepareModuleInput,
        RowwiseParallel,
        register_tp,
    )

__all__ = [
    "AllGatherPlan",
    "AllReducePlan",
    "ColwiseParallel",
    "Counters",
    "CubicTensorStorage",
    "DelayedScaling",
    "ErrorFeedback",
    "ExactTensorStorage",
    "Float8BlockwiseQTensorStorage",
    "Float8TensorStorage",
    "Format",
    "GatheredStorage",
    "HadamardTensorStorage",
    "Handle",
    "Hooks",
    "Int8TensorStorage",
    "MXFP4TensorStorage",
    "MXFP8TensorStorage",
    "Meeting",
    "MismatchError",
    "NVFP4TensorStorage",
    "OverlapConfig",
    "PipelineStage",
    "PrepareModuleInput",
    "QuantizedGroup",
    "QuantizedTensor",
    "QuantizedTensorStorage",
    "ReduceScatterPlan",
    "RowwiseParallel",
    "SeamError",
    "StochasticRounding",
    "SyncCounters",
    "Trial",
    "Userbuffers",
    "WeightFolder",
    "WeightReceiver",
    "WeightSender",
    "__version__",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "compare_formats",
    "count",
    "counters",
    "deserialize",
    "detect_topology",
    "from_torchao",
    "from_transformer_engine",
    "functional",
    "get_format",
    "matmul_reduce_scatter",
    "meet",
    "quantize",
    "quantize_linear_weights",
    "recv",
    "reduce_scatter",
    "register",
    "register_ddp",
    "register_fsdp",
    "register_tp",
    "send",
    "send_recv",
    "serialize",
    "to_torchao",
    "to_transformer_engine",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    # Importing DTensor takes as long as importing torch, so what needs it loads on first use.
    if name in __all__:
        module = "pipeline" if name == "PipelineStage" else "tp"
        return getattr(importlib.import_module(f"fp8comm.parallel.{module}"), name)
    raise AttributeError(f"module 'fp8comm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
