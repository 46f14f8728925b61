"""The subclass that `fuse` gives a module without a twin. It passes for its base where it can."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.nn import Module
from torch_geometric.nn import MessagePassing

from nasc_kernels.capture.arguments import signatures_of
from nasc_kernels.capture.forward import BASE, run_forward
from nasc_kernels.capture.propagate import pass_messages
from nasc_kernels.capture.session import wants_recompute
from nasc_kernels.capture.weighted import weighted_message
from nasc_kernels.graph.lending import as_tensors
from nasc_kernels.routing.costs import is_toy
from nasc_kernels.runtime import compat

Method = Callable[..., Any]


@functools.cache
def fused_class(base: Any) -> Any:
    def __reduce_ex__(self: Module, protocol: int) -> Any:
        _, _, *state = base.__reduce_ex__(self, max(protocol, 2))
        return (new_layer, (base,), *state)

    def generate_code(self: MessagePassing, *args: Any, **kwargs: Any) -> None:
        compat.generate_code_as(self, base, *args, **kwargs)
        _wrap_methods(cls, base)

    @functools.wraps(base.__init__)
    def __init__(self: Module, /, *args: Any, **kwargs: Any) -> None:
        # A search of `__subclasses__()` by name may find this class. It still builds stock layers.
        if type(self) is cls:
            self.__class__ = base
        base.__init__(self, *args, **kwargs)

    # TorchScript files a class's overloads under these names.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {"__doc__": base.__doc__, "__init__": __init__, "__reduce_ex__": __reduce_ex__}
    if issubclass(base, MessagePassing):
        members[compat.CODE_GENERATOR] = generate_code
    cls = _unannounced(base, names | members | {BASE: base})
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


def new_layer(base: type) -> Any:
    """An empty fused module."""
    cls = fused_class(base)
    return cls.__new__(cls)


new_layer.__module__ = "nasc_kernels.messages.subclass"  # The name that pickles give it.


def _wrap_methods(cls: type, base: Any) -> None:
    """PyG replaces a class's `propagate` when its first instance is built or unpickled."""
    drivers = compat.DRIVER_NAMES if issubclass(base, MessagePassing) else {}
    for name, driver in {"forward": None, **drivers}.items():
        stock = getattr(base, name, None)
        if driver == "edge_updater" and base.edge_update is MessagePassing.edge_update:
            continue
        if stock is not None and getattr(vars(cls).get(name), "__wrapped__", None) is not stock:
            type.__setattr__(cls, name, _disguised(_method(cls, base, name, driver), stock))


def _method(cls: type, base: Any, name: str, driver: str | None) -> Method:
    is_layer = issubclass(base, MessagePassing)
    plan, weighted = (signatures_of(base), weighted_message(base)) if is_layer else (None, None)

    def forward(self: Module, args: Any, kwargs: Any) -> Any:
        if not isinstance(self, cls):  # A wrapper kept this method through `unfuse`.
            return base.forward(self, *args, **kwargs)
        if (
            is_layer
            and not kwargs
            and len(args) == 2
            and is_toy(args[1])
            and not wants_recompute(self)
        ):
            return base.forward(self, *args)
        args, kwargs = as_tensors(args, kwargs)
        return run_forward(self, base.forward, args, kwargs, weighted is not None)

    def drive(self: MessagePassing, args: Any, kwargs: Any) -> Any:
        if driver is None or plan is None or not isinstance(self, cls):
            return getattr(base, name)(self, *args, **kwargs)
        return pass_messages(self, plan, weighted, driver, getattr(base, name), args, kwargs)

    return forward if driver is None else drive


def _disguised(run: Method, stock: Method) -> Method:
    """TorchScript reads the source of `__wrapped__`, but looks names up in the wrapper's module."""

    def method(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(self, args, kwargs)

    # torch.compile counts recompilations for each code object.
    code, names = method.__code__.replace(), getattr(stock, "__globals__", method.__globals__)
    return functools.update_wrapper(FunctionType(code, names, closure=method.__closure__), stock)
