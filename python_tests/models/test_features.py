import pytest
import torch

import nasc_kernels as nk
from nasc_kernels.models.features import InputLayer, SparseFeatures
from nasc_kernels.runtime.measure import saved_bytes


def bag_of_words(nodes=200, words=300):
    x = torch.rand(nodes, words) * (torch.rand(nodes, words) < 0.03)
    x[5] = 0
    return x


def copying_layer(width, dropout=0.0):
    layer = InputLayer(width, width, dropout)
    layer.load_state_dict({"weight": torch.eye(width), "bias": torch.zeros(width)})
    return layer


@pytest.mark.parametrize("form", [SparseFeatures, torch.clone])
def test_dropout_zeroes_or_scales_each_value_and_the_gradient_follows(form):
    x, layer = bag_of_words(), copying_layer(300, dropout=0.75)
    features = form(x)
    out = layer(features)
    kept = out != 0
    torch.testing.assert_close(out, 4 * x * kept)
    assert kept.sum() / x.count_nonzero() == pytest.approx(0.25, abs=0.04)
    assert not torch.equal(layer(features), out)
    upstream = torch.randn_like(out)
    out.backward(upstream)  # After another call, with another mask, on the same features.
    torch.testing.assert_close(layer.weight.grad, out.detach().t() @ upstream)
    torch.testing.assert_close(layer.eval()(features), x)


def test_the_zeros_cost_nothing():
    x, layer = bag_of_words(), InputLayer(300, 8, dropout=0.5)
    features = SparseFeatures(x)
    with nk.record_calls() as calls:
        saved = saved_bytes(lambda: layer(features))
    assert (calls.fused, calls.fallbacks) == (1, [])
    assert saved < 0.05 * x.nbytes


@pytest.mark.parametrize("rows", [[7, 5, 7, 199, -1], [], [True, False] * 100])
def test_rows_can_be_picked(rows):
    x, rows = bag_of_words(), torch.tensor(rows, dtype=None if rows else torch.long)
    torch.testing.assert_close(copying_layer(300)(SparseFeatures(x)[rows]), x[rows])


def test_features_of_all_zeros_give_the_bias():
    layer = InputLayer(4, 3, dropout=0.5)
    torch.testing.assert_close(layer(SparseFeatures(torch.zeros(2, 4))), layer.bias.expand(2, 3))


def test_bad_features_are_named():
    with pytest.raises(TypeError, match="int64"):
        SparseFeatures(torch.ones(2, 2, dtype=torch.long))
    with pytest.raises(ValueError, match=r"got \[3\]"):
        SparseFeatures(torch.ones(3))
