import argparse
from importlib.util import find_spec

import pytest
import torch

from fp8comm.cli.bench import kernels, timing

# launch/gpu_check.sh runs this folder where only pytest is installed.
_NEEDS = {
    "test_properties.py": ["hypothesis"],
    "test_against_ml_dtypes.py": ["ml_dtypes"],
    "test_against_torchao.py": ["torchao"],
    "test_bench_baselines.py": ["torchao", "matplotlib"],
}
collect_ignore = [file for file, names in _NEEDS.items() if not all(map(find_spec, names))]


@pytest.fixture
def bench(monkeypatch, device):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-9)
    parser = argparse.ArgumentParser()
    kernels.add_arguments(parser)
    quick = f"--device {device.type} --shape 128 256 --seconds 0 --baselines".split()
    threads = torch.get_num_threads()
    yield lambda *arguments: kernels.run(parser.parse_args([*quick, *map(str, arguments)]))
    torch.set_num_threads(threads)
