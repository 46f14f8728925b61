"""The subclass that `fuse` gives a layer without a twin. It passes for its base wherever it can."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch_geometric.nn import MessagePassing

from nasc_kernels.graph.lending import as_tensors
from nasc_kernels.messages.dense import with_own_products
from nasc_kernels.messages.passing import pass_messages
from nasc_kernels.messages.plans import plan_for
from nasc_kernels.runtime import compat

Method = Callable[..., Any]

_BASE = "nasc_kernels_base"


def stock_class(cls: type) -> type | None:
    """The class that `cls` was generated from, if it was."""
    base: type | None = vars(cls).get(_BASE)
    return base


@functools.cache
def fused_class(base: Any) -> Any:
    def __reduce_ex__(self: MessagePassing, protocol: int) -> Any:
        _, _, *state = base.__reduce_ex__(self, max(protocol, 2))
        return (new_layer, (base,), *state)

    def generate_code(self: MessagePassing, *args: Any, **kwargs: Any) -> None:
        compat.generate_code_as(self, base, *args, **kwargs)
        _wrap_methods(cls, base)

    @functools.wraps(base.__init__)
    def __init__(self: MessagePassing, /, *args: Any, **kwargs: Any) -> None:
        # A search of `__subclasses__()` by name may find this class. It still builds stock layers.
        if type(self) is cls:
            self.__class__ = base
        base.__init__(self, *args, **kwargs)

    # TorchScript files a class's overloads under these names.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {"__doc__": base.__doc__, "__init__": __init__, "__reduce_ex__": __reduce_ex__}
    cls = _unannounced(base, names | members | {_BASE: base, compat.CODE_GENERATOR: generate_code})
    _wrap_methods(cls, base)
    return cls


class _Silent:
    def __init_subclass__(cls) -> None:
        """As the first base, this keeps the call from the others."""


def _unannounced(base: type, members: dict[str, Any]) -> type:
    """A subclass that stays out of registries: no `__init_subclass__` or metaclass hears of it."""
    if isinstance(base, abc.ABCMeta):  # Or it would share its base's cache of `isinstance`.
        members["_abc_impl"] = vars(abc.ABCMeta("Blank", (), {}))["_abc_impl"]
    cls: type = type.__new__(type(base), base.__name__, (_Silent, base), members)
    type.__setattr__(cls, "__bases__", (base,))
    return cls


def new_layer(base: type) -> MessagePassing:
    """An empty fused layer. Pickles name this function, so it must stay here."""
    cls = fused_class(base)
    return cls.__new__(cls)


def _wrap_methods(cls: type, base: type[MessagePassing]) -> None:
    """PyG replaces a class's `propagate` when its first instance is built or unpickled."""
    for name, driver in {"forward": None, **compat.DRIVER_NAMES}.items():
        stock = getattr(base, name, None)
        if driver == "edge_updater" and base.edge_update is MessagePassing.edge_update:
            continue
        if stock is not None and getattr(vars(cls).get(name), "__wrapped__", None) is not stock:
            type.__setattr__(cls, name, _disguised(_method(cls, base, name, driver), stock))


def _method(cls: type, base: Any, name: str, driver: str | None) -> Method:
    plan = plan_for(base)

    def forward(self: MessagePassing, args: Any, kwargs: Any) -> Any:
        if not isinstance(self, cls):  # A wrapper kept this method through `unfuse`.
            return base.forward(self, *args, **kwargs)
        args, kwargs = as_tensors(args, kwargs)
        return with_own_products(base.forward, (self, *args), kwargs)

    def drive(self: MessagePassing, args: Any, kwargs: Any) -> Any:
        if driver is None or not isinstance(self, cls):
            return getattr(base, name)(self, *args, **kwargs)
        return pass_messages(self, plan, driver, getattr(base, name), args, kwargs)

    return forward if driver is None else drive


def _disguised(run: Method, stock: Method) -> Method:
    """TorchScript reads the source of `__wrapped__`, but looks names up in the wrapper's module."""

    def method(self: MessagePassing, /, *args: Any, **kwargs: Any) -> Any:
        return run(self, args, kwargs)

    # torch.compile counts recompilations for each code object.
    code, names = method.__code__.replace(), getattr(stock, "__globals__", method.__globals__)
    return functools.update_wrapper(FunctionType(code, names, closure=method.__closure__), stock)
