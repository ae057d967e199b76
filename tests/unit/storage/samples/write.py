"""Save what this release writes into a new folder: `python -m tests.unit.storage.samples.write v2`.

Every later release must open every folder, so an existing one is never rewritten.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch

import fp8comm
from tests.unit.storage.helpers import DTYPES, FORMATS, values


def continuation(scaling, rounding):
    """The next two steps of these states."""
    x = torch.arange(64.0) / 7
    steps = (fp8comm.quantize(x, "fp8", scale=scaling, rounding=rounding) for _ in range(2))
    return torch.stack([q.dequantize() for q in steps])


def write(folder):
    folder.mkdir()
    expected, storages = {}, {}
    for index, (fmt, dtype) in enumerate(zip(FORMATS, itertools.cycle(DTYPES))):
        name = "-".join([fmt.name, *(f"{key}={value}" for key, value in fmt.options.items())])
        # Tall and wide enough for two blocks each way, the second one short.
        rows = fmt.block_rows + 1 + (fmt.block_rows == 0)
        x = values(rows, max(fmt.block_cols, 32) + 3, dtype=dtype, seed=index).round()
        x[-1, -1] = torch.nan
        q = fp8comm.quantize(x, fmt, columnwise=index % 3 == 1 or name == "nvfp4")
        storages[name] = q = q.t() if index % 3 == 2 and name != "nvfp4" else q
        if q.columnwise:
            expected[f"{name}.columnwise"] = q.columnwise.dequantize(torch.float32).numpy()
        (folder / f"{name}.fp8c").write_bytes(fp8comm.serialize(q).numpy())
        expected[name] = q.dequantize(torch.float32).numpy()
        expected[f"{name}.kind"] = f"{fmt} {dtype}"

    scaling, rounding = fp8comm.DelayedScaling(history_len=2), fp8comm.StochasticRounding(7)
    for amax in (40.0, 20.0):
        fp8comm.quantize(torch.tensor(amax), "fp8", scale=scaling, rounding=rounding)
    weight = fp8comm.QuantizedTensor(storages["nvfp4"])
    checkpoint = {
        "storages": storages,
        "parameter": torch.nn.Parameter(weight, requires_grad=False),
        "scaling": scaling.state_dict(),
        "rounding": rounding.state_dict(),
    }
    torch.save(checkpoint, folder / "checkpoint.pt")
    expected["continuation"] = continuation(scaling, rounding).numpy()
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    write(Path(__file__).parent / sys.argv[1])
