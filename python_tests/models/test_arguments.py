"""Every model takes the same arguments in the same order."""

import inspect

import pytest
import torch

from nasc_kernels import models

MODELS = [name for name in models.__all__ if name != "SparseFeatures"]
ORDER = ["self", "x", "edge_index", "edge_weight", "edge_attr", "batch", "batch_size"]


@pytest.mark.parametrize("name", MODELS)
def test_the_order(name):
    for method in (getattr(models, name).forward, getattr(models, name).embed):
        assert list(inspect.signature(method).parameters) == ORDER


def test_sgformer_refuses_arguments_in_each_others_places():
    """With as many edges as nodes, `batch` would pass for an edge feature."""
    model = models.SGFormerNASC(4, 8, 1, 3, backbone="gat", edge_dim=1)
    given = torch.randn(6, 4), torch.randint(6, (2, 6)), None
    batch, attr = torch.arange(6) // 3, torch.rand(6, 1)
    by_name = model(*given, edge_attr=attr, batch=batch, batch_size=2)
    assert model(*given, attr, batch, 2).equal(by_name)
    for wrong in ((batch,), (batch, 2), (None, 2), (None, None, attr), (batch, 2, attr)):
        with pytest.raises(TypeError, match="after edge_weight come edge_attr, batch and"):
            model(*given, *wrong)
