"""What pytest's `--stream-checker` turns on: every test and its fixtures run under the checker."""

import pytest

from fp8comm.formats import FORMAT_NAMES
from tests.cuda import checker

# To save time. Streams see only whether a format has scales, and whether it needs an amax first.
_LEFT_OUT_FORMATS = [name for name in FORMAT_NAMES if name not in ("exact", "mxfp8", "nvfp4")]


def pytest_configure():
    checker.install()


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
