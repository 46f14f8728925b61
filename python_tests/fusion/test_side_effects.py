"""`fuse` changes the layers that it is given and nothing else, also when others wrap them."""

import abc
import copy
import functools
import inspect
import pickle

import pytest
import torch
import torch_geometric.nn as pyg

import nasc_kernels as nk
from nasc_kernels.capture.subclass import fused_class
from python_tests.support import assert_accurate, results, running, small_graph

HEARD = []


class Sum(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)


class Registering(Sum):
    def __init_subclass__(cls, *, key):
        HEARD.append(cls)


class Meta(type):
    def __new__(cls, *args):
        HEARD.append(made := super().__new__(cls, *args))
        return made

    def __init__(cls, *args):
        HEARD.append(cls)


class AbstractMeta(abc.ABCMeta, Meta):
    pass


class ByHook(Registering, key="hook"):
    pass


class ByMetaclass(Sum, metaclass=Meta):
    pass


class ByAbstractMetaclass(Sum, metaclass=AbstractMeta):
    __slots__ = ("extra",)


def assert_same(layer, stock):
    x, index = torch.randn(12, 8), small_graph()
    assert_accurate(*(results(lambda x, f=f: f(x, index), [x]) for f in (layer, stock)))


@pytest.mark.parametrize("cls", [ByHook, ByMetaclass, ByAbstractMetaclass])
def test_registries_hear_nothing_of_fusing_or_unpickling(cls):
    before, stock = list(HEARD), cls()
    stored = pickle.dumps(fused := nk.fuse(cls()))
    fused_class.cache_clear()  # As in a new process.
    for layer in (fused, pickle.loads(stored)):
        assert isinstance(layer, cls) and isinstance(stock, cls)
        assert not issubclass(cls, type(layer)) and type(type(layer)) is type(cls)
        with running("cpu"):
            assert_same(layer, stock)
    assert before == HEARD and type(nk.unfuse(fused)) is cls


def test_a_class_that_is_found_by_name_builds_stock_layers():
    def descendants(cls):
        return [each for sub in cls.__subclasses__() for each in (sub, *descendants(sub))]

    nk.fuse(pyg.GraphConv(2, 2))
    found = [cls for cls in descendants(pyg.MessagePassing) if cls.__name__ == "GraphConv"]
    assert len(found) > 1 and {type(cls(8, 8)) for cls in found} == {pyg.GraphConv}
    assert all(inspect.signature(cls) == inspect.signature(pyg.GraphConv) for cls in found)


def _hooked(layer, *args):
    return 2 * layer._old_forward(*args)


def as_accelerate(layer):
    layer._old_forward = layer.forward
    layer.forward = functools.update_wrapper(functools.partial(_hooked, layer), layer.forward)


def by_closure(layer):
    inner = layer.forward
    layer.forward = functools.wraps(inner)(lambda *args: 2 * inner(*args))


def by_partial(layer):
    layer.forward = functools.partial(lambda inner, *args: 2 * inner(*args), layer.forward)


LAYERS = ["GCNConv", "SAGEConv", "GATConv", "GATv2Conv", "GraphConv", "TransformerConv"]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("wrap", [as_accelerate, by_closure, by_partial])
@pytest.mark.parametrize("wraps_first", [False, True])
def test_a_forward_that_is_wrapped_on_the_instance(name, wrap, wraps_first):
    stock = getattr(pyg, name)(8, 8)
    layer = copy.deepcopy(stock)
    for step in (wrap, nk.fuse) if wraps_first else (nk.fuse, wrap):
        step(layer)
    wrap(stock)
    for swap in (nk.fuse, nk.unfuse, nk.fuse):
        with nk.use_backend("cpu"), nk.record_calls() as record:
            assert_same(swap(layer), stock)
        assert bool(record.fused) == (swap is nk.fuse)
        assert swap is nk.fuse or (type(layer) is type(stock) and not record.fallbacks)


def test_a_hook_that_was_removed_again_leaves_the_layer_its_twin():
    layer = pyg.GATv2Conv(8, 8)
    layer.forward, stock = layer.forward, copy.deepcopy(layer)
    with running("cpu"):
        assert_same(nk.fuse(layer), stock)
    assert type(layer) is nk.nn.GATv2Conv


def test_a_layer_under_accelerates_hook_takes_a_graph():
    layer, x, index = pyg.GCNConv(8, 8), torch.randn(12, 8), small_graph()
    as_accelerate(layer)
    expected = layer(x, index)
    torch.testing.assert_close(nk.fuse(layer)(x, nk.Graph(index, 12)), expected)


@pytest.mark.parametrize("name", ["SAGEConv", "GATConv", "GraphConv"])
@pytest.mark.parametrize("is_disguised", [False, True])
def test_a_propagate_that_is_wrapped_on_the_instance_is_kept_and_named(name, is_disguised):
    layer = getattr(pyg, name)(8, 8)
    inner, x, index = layer.propagate, torch.randn(12, 8), small_graph()
    layer.propagate = lambda *args, **kwargs: 2 * inner(*args, **kwargs)
    if is_disguised:
        functools.update_wrapper(layer.propagate, inner)
    outer = nk.nn.WithNASC(layer, 8, neighbors="own")
    expected = layer(x, index), outer(x, index)
    with pytest.warns(UserWarning, match="propagate is replaced on the instance"):
        nk.fuse(layer)
    with nk.use_backend("cpu"):
        torch.testing.assert_close((layer(x, index), outer(x, index)), expected)
