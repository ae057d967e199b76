"""Transformer Engine: the real one where it can be imported, and else its Python classes alone.

Those come from its wheel, with a stand-in for the compiled half, which needs a GPU. So they check
constructors, attributes and shapes, and decode the formats that they decode in Python.
"""

import contextlib
import enum
import importlib
import importlib.util
import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch

from tests.cuda.toolkit import lacking

IS_REAL = bool(importlib.util.find_spec("transformer_engine")) and torch.cuda.is_available()
_DTYPES = "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2"
_DTYPES += " kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3"


@contextlib.contextmanager
def loaded(folder, version):
    if IS_REAL:
        yield importlib.import_module("transformer_engine.pytorch")
        return
    if os.environ.get("FP8COMM_TEST_OFFLINE"):
        pytest.skip("needs Transformer Engine and a GPU, or a package index")
    # Apart from the tests' packages, some of which import it if they find it.
    install = f"-m pip install -q --no-deps --retries 0 transformer-engine=={version} --target"
    if subprocess.run([sys.executable, *install.split(), folder], capture_output=True).returncode:
        lacking("the wheel of transformer-engine")
    modules = {"transformer_engine_torch": mock.MagicMock(DType=enum.IntEnum("DType", _DTYPES))}
    for name in ("transformer_engine", "transformer_engine.common", "transformer_engine.pytorch"):
        modules[name] = types.ModuleType(name)  # Without their __init__, which loads libraries.
        modules[name].__path__ = [str(folder / name.replace(".", "/"))]
    for name in (
        "common.recipe",
        "pytorch.dynamo",
        "debug",
        "debug.pytorch",
        "debug.pytorch.debug_quantization",
    ):
        modules[f"transformer_engine.{name}"] = mock.MagicMock()
    modules["transformer_engine.common"].decode_cudnn_version = None
    modules["transformer_engine"].pytorch = te = modules["transformer_engine.pytorch"]
    sys.modules.update(modules)
    try:
        vars(te).update(
            {
                k: v
                for k, v in vars(
                    importlib.import_module("transformer_engine.pytorch.tensor")
                ).items()
                if k[0].isupper()
            }
        )
        constants = importlib.import_module("transformer_engine.pytorch.constants")
        if hasattr(constants, "DType"):
            te.DType = constants.DType
        nvfp4 = sys.modules["transformer_engine.pytorch.tensor.nvfp4_tensor"]
        nvfp4.get_random_sign_mask_for_rht = nvfp4.get_rht_matrix = lambda *_: 0
        with mock.patch("torch.cuda.current_device", lambda: "cpu"):
            yield te
    finally:
        for name in [each for each in sys.modules if each.startswith("transformer_engine")]:
            del sys.modules[name]
