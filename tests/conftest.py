import gc
import os

import pytest
import torch

try:
    import hypothesis
except ImportError:  # launch/gpu_check.sh runs where only pytest is installed.
    pass
else:
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--ranks", type=int, help="fail unless the job has this many ranks")
    parser.addoption("--not-at-ranks", type=int, help="only tests that leave out this world size")
    parser.addoption("--one-schedule", action="store_true", help="leave out the nccl_style group")
    parser.addoption("--device-id", action="store_true", help="start NCCL eagerly, by device_id=")
    parser.addoption(
        "--stream-checker", action="store_true", help="take the CUDA branches, under the checker"
    )


def pytest_configure(config):
    if config.getoption("--stream-checker"):
        config.pluginmanager.import_plugin("tests.cuda.checker.plugin")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here stays until exit, so the garbage collector need never look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_terminal_summary(terminalreporter, config):
    """Say what this run left out, of the tests in the folders that it was given."""
    if config.getoption("--with-mpi", default=False) or "WORLD_SIZE" in os.environ:
        return

    def was_given(folder):
        given = (config.invocation_params.dir / path for path in config.args)
        return any((config.rootpath / folder).is_relative_to(path.resolve()) for path in given)

    deselected = terminalreporter.stats.get("deselected", [])
    slow = sum(item.get_closest_marker("slow") is not None for item in deselected)
    if slow and not config.getoption("--slow"):
        terminalreporter.line(f"Left out: {slow} slow tests. --slow runs them.")
    if was_given("tests/distributed"):
        terminalreporter.line("Left out: tests/distributed needs ranks. launch/test.sh runs it.")
    if was_given("tests/cuda/device") and not torch.cuda.is_available():
        terminalreporter.line("Left out: the tests that need a GPU. launch/gpu_check.sh runs them.")


@pytest.fixture(scope="session", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
