"""The shim's own test. It needs the source that tests/cuda/planted.py makes."""

import multiprocessing
import os
import re
import sys

import pytest

from tests.cuda.launches import CPU, case_of, dense_table
from tests.cuda.planted import BUGS
from tests.unit.kernels.cases import check


@pytest.mark.parametrize("name", BUGS)
def test_the_shim_catches(gpu, name, tmp_path):
    kernel, fmt, shape = BUGS[name].launch
    case, log = case_of(kernel, dense_table(fmt, [shape])), tmp_path / "log"
    check(case, CPU)

    def run_with_the_bug():
        sys.stderr = log.open("w")
        os.dup2(sys.stderr.fileno(), 2)
        gpu.planted_bug = list(BUGS).index(name) + 1
        check(case, CPU)

    child = multiprocessing.get_context("fork").Process(target=run_with_the_bug)
    child.start()
    child.join()
    assert child.exitcode == 1
    assert re.search(BUGS[name].symptom, log.read_text()), log.read_text()
