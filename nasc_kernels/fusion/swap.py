"""`fuse` and `unfuse`: change the classes of a model's message-passing layers, in place."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize
from torch_geometric.nn import MessagePassing

from nasc_kernels import nn
from nasc_kernels.messages.plans import plan_for
from nasc_kernels.messages.subclass import fused_class, stock_class
from nasc_kernels.routing.decision import is_pygs
from nasc_kernels.runtime.compat import DRIVER_NAMES, retype

Model = TypeVar("Model", bound=Module)
Choice = Module | type[Module] | str

# A twin's base is PyG's class, whatever PyG's names have since been patched to.
FUSED_TWIN: dict[type, type] = {
    twin.__bases__[0]: twin
    for twin in (nn.GATConv, nn.GATv2Conv, nn.GCN2Conv, nn.GCNConv, nn.SAGEConv)
}
STOCK_TWIN = {fused: stock for stock, fused in FUSED_TWIN.items()}
OWN_LAYERS = (*STOCK_TWIN, nn.NASCConv, nn.FDGATIIConv, nn.WithNASC)


def fuse(model: Model, exclude: Choice | Iterable[Choice] = ()) -> Model:
    """Put every message-passing layer of the model on the kernels, as far as its messages allow.

    The layers stay the same objects with the same parameters, so optimizers, tied weights and
    hooks carry on. It warns about a parametrized layer, which stays as it is, and about a model in
    which nothing can run on a kernel.

    Args:
        model: Any module, or a single layer.
        exclude: Modules, their classes, or their names as in `named_modules`. They and the layers
            inside them are left alone.
    """
    layers, excluded = _layers(model), _excluded(model, exclude)
    for name, layer in layers:
        if layer in excluded or is_fused(layer):
            continue
        if parametrize.is_parametrized(layer):
            _warn_parametrized(name, layer)
        else:
            _change_class(layer, _class_for(layer))
            if _is_wrapped(layer, "propagate"):
                warnings.warn(
                    f"the layer {name or type(layer).__name__!r} stays on PyG's path, because its "
                    "propagate is replaced on the instance; fuse it before replacing that",
                    stacklevel=2,
                )
    if not any(is_fused(layer) and _may_gain(layer) for _, layer in layers):
        cause = (
            "its message-passing layers are excluded, parametrized, or gather in their own way"
            if layers
            else "it has no MessagePassing layer"
        )
        warnings.warn(f"fuse can speed up nothing in {type(model).__name__}: {cause}", stacklevel=2)
    return model


def unfuse(model: Model) -> Model:
    """Give each layer its original class back, as for a pickle that loads without us."""
    for name, layer in _layers(model):
        cls = parametrize.type_before_parametrizations(layer)
        if (stock := STOCK_TWIN.get(cls) or stock_class(cls)) is None:
            continue
        if cls is type(layer):
            _change_class(layer, stock)
        else:
            _warn_parametrized(name, layer)
    return model


def is_fused(layer: Module) -> bool:
    return isinstance(layer, OWN_LAYERS) or any(map(stock_class, type(layer).__mro__))


def _class_for(layer: MessagePassing) -> type:
    """A wrapper may hold on to PyG's `forward`, from which only `propagate` leads to a kernel."""
    cls: type = type(layer)
    twin = None if _is_wrapped(layer, "forward") else FUSED_TWIN.get(cls)
    return twin or fused_class(cls)


def _is_wrapped(layer: Module, name: str) -> bool:
    """Whether the instance has its own `name`, other than its class's method put back there."""
    cls = type(layer)
    versions = [getattr(cls, each, None) for each in (name, *DRIVER_NAMES)]
    return name in vars(layer) and getattr(vars(layer)[name], "__func__", cls) not in versions


def _change_class(layer: MessagePassing, cls: Any) -> None:
    """Hooks such as accelerate's store the bound `forward` on the layer. That follows the class."""
    before = MethodType(type(layer).forward, layer)
    retype(layer, cls)
    stored = vars(layer)
    for key in [k for k, value in stored.items() if type(value) is MethodType and value == before]:
        stored[key] = MethodType(cls.forward, layer)


def _layers(model: Module) -> list[tuple[str, MessagePassing]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return [each for each in model.named_modules() if isinstance(each[1], MessagePassing)]


def _excluded(model: Module, exclude: Choice | Iterable[Choice]) -> set[Module]:
    is_many = isinstance(exclude, Iterable) and not isinstance(exclude, Module | str)
    modules, chosen = dict(model.named_modules(remove_duplicate=False)), []
    for choice in exclude if is_many else [exclude]:  # type: ignore[union-attr]
        if isinstance(choice, type) and issubclass(choice, Module):
            chosen += [module for module in modules.values() if isinstance(module, choice)]
        elif isinstance(choice, str):
            if choice not in modules:
                raise ValueError(f"exclude names {choice!r}, but the model has no such module")
            chosen.append(modules[choice])
        elif isinstance(choice, Module):
            if not any(module is choice for module in modules.values()):
                raise ValueError(f"exclude holds a {type(choice).__name__} from outside the model")
            chosen.append(choice)
        else:
            raise TypeError(f"exclude takes modules, their classes and their names, got {choice!r}")
    return {inner for module in chosen for inner in module.modules()}


def _may_gain(layer: MessagePassing) -> bool:
    if (base := stock_class(type(layer))) is None:
        return True
    plan = plan_for(base)
    is_driven = plan.reason is None and is_pygs(base.propagate, "propagate")  # type: ignore[attr-defined]
    return is_driven and any(plan.sources.values())


def _warn_parametrized(name: str, layer: Module) -> None:
    warnings.warn(
        f"the layer {name or type(layer).__name__!r} is parametrized and stays as it is; "
        "swap it before registering the parametrization",
        stacklevel=3,
    )
