"""Tests that make sense only under `--stream-checker`."""

import pytest
import torch.distributed as dist


def pytest_ignore_collect(config):
    return None if config.getoption("--stream-checker") else True


@pytest.fixture
def fresh_group():
    """A group that has run nothing yet, and that a test may leave broken."""
    group = dist.new_group()
    yield group
    dist.destroy_process_group(group)
