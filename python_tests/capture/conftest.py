import pytest

from nasc_kernels.routing import costs


@pytest.fixture(autouse=True)
def _toy_graphs_take_the_kernels(request):
    if "left_to_pyg" not in request.node.name and "meta" not in request.node.name:
        request.getfixturevalue("any_size")


@pytest.fixture
def small_blocks(monkeypatch):
    """A few hundred edges make several blocks."""
    monkeypatch.setattr(costs, "CPU_BLOCK_ELEMENTS", 1)
