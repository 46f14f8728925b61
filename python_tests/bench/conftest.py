from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def no_full_collections():
    """The harness collects garbage before each measurement, which is most of a tiny one's time."""
    with mock.patch("gc.collect"):
        yield
