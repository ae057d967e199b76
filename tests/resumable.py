"""A pytest plugin for launch/gpu_check.sh: runs one device's tests, until the first failure.

Each rank records its progress, so that the next job can go on from there.
"""

import os
from pathlib import Path

import pytest

from tests.telling import most_telling

GPU_ONLY = ("tests/cuda/device/", "tests/distributed/cuda/")
_SKIPPED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--on", choices=("cpu", "cuda"), help="only tests that take this device")
    parser.addoption("--telling", choices=("most", "rest"), help="as tests/telling.py divides them")
    parser.addoption("--progress", type=Path, help="a folder with the files done and failed")


def pytest_configure(config):
    config.option.continue_on_collection_errors = True


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    folder = config.getoption("--progress")
    done, failed = (set((folder / name).read_text().splitlines()) for name in ("done", "failed"))
    wanted = {item.nodeid: item for item in items if _is_wanted(config, item)}
    if part := config.getoption("--telling"):
        most = {test: wanted.pop(test) for test in most_telling(list(wanted))}
        wanted = most if part == "most" else wanted
    # Every failure costs a new job, and a test's other cases are likely to fail alike.
    suspects = {test.partition("[")[0] for test in failed}
    order = sorted(wanted, key=lambda test: (test in failed, test.partition("[")[0] in suspects))
    kept = [wanted[test] for test in order if test not in done]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


@pytest.hookimpl(trylast=True)
def pytest_collection_finish(session):
    _record(session.config, "selected", len(session.items))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    session, failures = item.session, item.session.testsfailed
    _record(item.config, "started", item.nodeid)
    result = yield
    if session.testsfailed > failures:
        session.shouldfail = "the rest runs in a new job"
    else:
        _record(item.config, "skipped" if _SKIPPED in item.stash else "passed", item.nodeid)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped:
        item.stash[_SKIPPED] = True
    return report


def pytest_sessionfinish(session, exitstatus):
    """A run may have been stopped just after its last test."""
    done = (session.config.getoption("--progress") / "done").read_text()
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and done:
        session.exitstatus = pytest.ExitCode.OK


def _is_wanted(config, item):
    device = config.getoption("--on")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "device" in parameters:
        return str(parameters["device"]).startswith(device)
    return device == "cuda" and item.nodeid.startswith(GPU_ONLY)


def _record(config, event, subject):
    with (config.getoption("--progress") / f"rank{os.environ.get('RANK', 0)}").open("a") as file:
        file.write(f"{event} {subject}\n")
