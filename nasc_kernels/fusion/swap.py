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
from nasc_kernels.capture.forward import stock_class
from nasc_kernels.capture.session import EXCLUDED, RECOMPUTE
from nasc_kernels.capture.subclass import fused_class
from nasc_kernels.runtime.compat import DRIVER_NAMES, retype

Model = TypeVar("Model", bound=Module)
Choice = Module | type[Module] | str
Choices = Choice | Iterable[Choice]

# A twin's base is PyG's class, whatever PyG's names have since been patched to.
FUSED_TWIN: dict[type, type] = {
    twin.__bases__[0]: twin
    for twin in (
        *(nn.GATConv, nn.GATv2Conv, nn.GCN2Conv, nn.GCNConv, nn.SAGEConv),
        *(nn.RGCNConv, nn.FastRGCNConv),
    )
}
STOCK_TWIN = {fused: stock for stock, fused in FUSED_TWIN.items()}
OWN_LAYERS = (*STOCK_TWIN, nn.NASCConv, nn.FDGATIIConv, nn.WithNASC)


def fuse(
    model: Model, exclude: Choices = (), *, include: Choices = (), recompute: bool = False
) -> Model:
    """Make the model's work on its edges faster and smaller, with the same results.

    The modules stay the same objects with the same parameters, so optimizers, tied weights and
    hooks carry on. It warns about a parametrized one, which stays as it is, and about a model in
    which there is nothing to fuse.

    Args:
        model: Any module, or a single layer. Each `MessagePassing` layer in it is fused.
        exclude: Modules, their classes, or their names as in `named_modules`. They and the modules
            inside them are left alone.
        include: The same selectors, for other modules that gather and scatter by themselves.
        recompute: Keep nothing of size edges × channels for backward, which then computes it again.
            That may be slower than the stock model.
    """
    _check_model(model)
    if not isinstance(recompute, bool):
        raise TypeError(f"recompute must be True or False, got {recompute!r}")
    excluded = {
        inner for each in chosen_modules(model, "exclude", exclude) for inner in each.modules()
    }
    included = set(chosen_modules(model, "include", include))
    if (unfit := next(filter(_has_no_forward, included), None)) is not None:
        raise ValueError(
            f"include holds a {type(unfit).__name__}, which has no forward in Python to fuse"
        )
    wanted = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, MessagePassing) or module in included or is_fused(module)
    ]
    for name, module in wanted:
        if module in excluded:
            continue
        if parametrize.is_parametrized(module) and not is_fused(module):
            _warn_parametrized(name, module)
            continue
        if not is_fused(module):
            _change_class(module, _class_for(module))
            _warn_if_replaced(name, module)
        vars(module).pop(RECOMPUTE, None)
        vars(module).update({RECOMPUTE: True} if recompute else {})
    watched = {inner for _, module in wanted if is_fused(module) for inner in module.modules()}
    for module in watched:
        vars(module).pop(EXCLUDED, None)
        vars(module).update({EXCLUDED: True} if module in excluded else {})
    if not any(is_fused(module) for _, module in wanted):
        cause = (
            "its message-passing layers are excluded or parametrized"
            if wanted
            else "it has no MessagePassing layer; name modules that gather and scatter in include"
        )
        warnings.warn(f"fuse can speed up nothing in {type(model).__name__}: {cause}", stacklevel=2)
    return model


def unfuse(model: Model) -> Model:
    """Give each module its original class back, as for a pickle that loads without us."""
    _check_model(model)
    for name, module in model.named_modules():
        vars(module).pop(RECOMPUTE, None)
        vars(module).pop(EXCLUDED, None)
        cls = parametrize.type_before_parametrizations(module)
        if (stock := STOCK_TWIN.get(cls) or stock_class(cls)) is None:
            continue
        if parametrize.is_parametrized(module):
            _warn_parametrized(name, module)
        else:
            _change_class(module, stock)
    return model


def is_fused(layer: Module) -> bool:
    return isinstance(layer, OWN_LAYERS) or any(map(stock_class, type(layer).__mro__))


def _class_for(layer: Module) -> type:
    """A wrapper may hold on to PyG's `forward`, from which only `propagate` leads to a kernel."""
    cls: type = type(layer)
    twin = None if _is_wrapped(layer, "forward") else FUSED_TWIN.get(cls)
    return twin or fused_class(cls)


def _is_wrapped(layer: Module, name: str) -> bool:
    """Whether the instance has its own `name`, other than its class's method put back there."""
    cls = type(layer)
    versions = [getattr(cls, each, None) for each in (name, *DRIVER_NAMES)]
    return name in vars(layer) and getattr(vars(layer)[name], "__func__", cls) not in versions


def _change_class(layer: Module, cls: Any) -> None:
    """Hooks such as accelerate's store the bound `forward` on the layer. That follows the class."""
    before = MethodType(type(layer).forward, layer)
    retype(layer, cls)
    stored = vars(layer)
    for key in [k for k, value in stored.items() if type(value) is MethodType and value == before]:
        stored[key] = MethodType(cls.forward, layer)


def _check_model(model: Module) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def chosen_modules(model: Module, option: str, choices: Choices) -> list[Module]:
    is_many = isinstance(choices, Iterable) and not isinstance(choices, Module | str)
    modules, chosen = dict(model.named_modules(remove_duplicate=False)), []
    for choice in choices if is_many else [choices]:  # type: ignore[union-attr]
        if isinstance(choice, type) and issubclass(choice, Module):
            chosen += [module for module in modules.values() if isinstance(module, choice)]
        elif isinstance(choice, str):
            if choice not in modules:
                raise ValueError(f"{option} names {choice!r}, but the model has no such module")
            chosen.append(modules[choice])
        elif isinstance(choice, Module):
            if not any(module is choice for module in modules.values()):
                raise ValueError(f"{option} holds a {type(choice).__name__} from outside the model")
            chosen.append(choice)
        else:
            raise TypeError(
                f"{option} takes modules, their classes and their names, got {choice!r}"
            )
    return chosen


def _has_no_forward(module: Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or type(module).forward is Module.forward


def _warn_if_replaced(name: str, module: Module) -> None:
    entry = "propagate" if isinstance(module, MessagePassing) else "forward"
    if _is_wrapped(module, entry):
        warnings.warn(
            f"the layer {name or type(module).__name__!r} may stay on PyG's path, because its "
            f"{entry} is replaced on the instance; fuse it before replacing that",
            stacklevel=3,
        )


def _warn_parametrized(name: str, layer: Module) -> None:
    warnings.warn(
        f"the layer {name or type(layer).__name__!r} is parametrized and stays as it is; "
        "swap it before registering the parametrization",
        stacklevel=3,
    )
