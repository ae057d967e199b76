"""What pytest's `--stream-checker` turns on: every test and its fixtures run under the checker."""

import functools

import pytest
from torch.utils._python_dispatch import _disable_current_modes

from fp8comm.formats import FORMAT_NAMES
from tests.cuda import checker
from tests.cuda.checker import faults, host, memory, streams
from tests.distributed import oracle

# To save time. Streams see only whether a format has scales, and whether it needs an amax first.
_LEFT_OUT_FORMATS = [name for name in FORMAT_NAMES if name not in ("exact", "mxfp8", "nvfp4")]


def pytest_configure():
    checker.install()
    oracle.decoded = _checked_once(oracle.decoded)


def _checked_once(decoded):
    """The reference is dozens of operators. With arguments of a kind seen before, it is one."""
    seen = set()

    @functools.wraps(decoded)
    def decode(x, *args, **options):
        if options or not memory.is_tracked(x) or host.holds(x) or streams.is_capturing():
            return decoded(x, *args, **options)
        if (kind := (x.shape, x.dtype, *args)) not in seen:
            seen.add(kind)
            return decoded(x, *args)
        with _disable_current_modes():
            result = decoded(x, *args)
        here, storage = faults.place(), result.untyped_storage()
        memory.touch(x, "read", here)
        if not memory.is_known(storage):
            memory.block_of(storage).allocate(storage.nbytes(), here)
            memory.touch(result, "write", here)
        return result

    return decode


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with checker.checking():
        return (yield)


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _runs(item)])
    items[:] = filter(_runs, items)


def _runs(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return not (
        item.get_closest_marker("unchecked")
        or parameters.get("group") == "nccl_style"  # Here every group takes NCCL's schedule.
        or parameters.get("fmt") in _LEFT_OUT_FORMATS
    )
