import pytest


@pytest.fixture(autouse=True)
def _toy_graphs_take_the_kernels(request):
    if "left_to_pyg" not in request.node.name and "meta" not in request.node.name:
        request.getfixturevalue("any_size")
