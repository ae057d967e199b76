import warnings

import pytest


@pytest.fixture(autouse=True)
def _views_are_not_written_to():
    warnings.filterwarnings("ignore", ".*returned a view tensor")
