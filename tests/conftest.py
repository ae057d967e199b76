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
    parser.addoption("--device-id", action="store_true", help="start NCCL eagerly, by device_id=")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
