"""The private attributes of torchao's tensors."""

from typing import Any

# By the class's name, since importing torchao is slow.
_MASTER_WEIGHTS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "TrainingWeightWrapperBaseTensor": "_data",
}


def master_weight(x: Any) -> Any:
    """The plain tensor that the optimizer updates inside a training subclass; else `x` itself."""
    for kind in type(x).__mro__:
        if kind.__name__ in _MASTER_WEIGHTS and kind.__module__.startswith("torchao."):
            return getattr(x, _MASTER_WEIGHTS[kind.__name__])
    return x
