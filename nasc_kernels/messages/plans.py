"""`Plan`: what can be read from a layer's class before any call."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch_geometric.nn import MessagePassing

from nasc_kernels.runtime.compat import COLLECTORS

MISSING = inspect.Parameter.empty
STEPS = ("message", "aggregate", "update", "edge_update")

_TAPS = frozenset(["register_hook", "retain_grad", "requires_grad_", "grad", "backward"])


class Plan(NamedTuple):
    """How PyG calls a class's steps, and whether its message is a weighted row.

    Attributes:
        parameters: For each step, the names that PyG fills in and their defaults.
        sources: For each step, the first keyword that it reads at the sources, such as `x`, or "".
        message: The method that `factor` was read from.
        factor: The gathered argument, if `message` does nothing with it but multiply and return.
        reason: Why no call of this class can leave PyG's path.
    """

    parameters: dict[str, dict[str, Any]]
    sources: dict[str, str]
    message: Callable[..., Any]
    factor: str | None
    reason: str | None


@functools.cache
def plan_for(cls: Any) -> Plan:
    parameters, reason = {}, None
    for step in STEPS:
        bound = inspect.getattr_static(cls, step)
        bound = bound.__get__(cls, cls) if hasattr(bound, "__get__") else bound
        found = list(inspect.signature(bound).parameters.values())
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in found):
            reason = f"{step} takes variable arguments"
        code = getattr(bound, "__code__", None)
        if code is not None and step != "update" and (taps := _TAPS.intersection(code.co_names)):
            reason = f"{step} uses {min(taps)}"
        found = found[1:] if step in ("aggregate", "update") else found
        parameters[step] = {
            p.name: p.default for p in found if (step, p.name) != ("aggregate", "aggr")
        }
    for name in COLLECTORS:
        if getattr(cls, name, None) is not getattr(MessagePassing, name, None):
            reason = f"{name} is overridden"
    gathered = [name for name in parameters["message"] if is_gathered(name)]
    is_product = (
        len(gathered) == 1 and gathered[0][-1] == "j" and _only_scales(cls.message, gathered[0])
    )
    sources = {
        step: next((name[:-2] for name in names if is_gathered(name) and name[-1] == "j"), "")
        for step, names in parameters.items()
    }
    return Plan(parameters, sources, cls.message, gathered[0] if is_product else None, reason)


def is_gathered(name: str) -> bool:
    return name[-2:] in ("_i", "_j") and name not in MessagePassing.special_args


def _only_scales(function: object, name: str) -> bool:
    """Whether every `return` gives `name` times one other thing, and nothing else mentions it."""
    if not isinstance(function, FunctionType):
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
        compiled = compile(tree, "", "exec")
    except (OSError, SyntaxError):
        return False
    # The file may have been edited since it was imported.
    own = function.__code__
    codes = [
        (c.co_code, c.co_names, c.co_varnames)
        for c in compiled.co_consts
        if isinstance(c, CodeType)
    ]
    if codes != [(own.co_code, own.co_names, own.co_varnames)] or "locals" in own.co_names:
        return False
    unexplained = {n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id == name}

    def scales(value: ast.expr | None) -> bool:
        if isinstance(value, ast.IfExp):
            return scales(value.body) and scales(value.orelse)
        if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult):
            # Several factors must each meet the rows, in whose dtype and range they multiply.
            value = value.left if value.left in unexplained else value.right
        found = value in unexplained
        unexplained.discard(value)
        return found

    returns = [node.value for node in ast.walk(tree) if isinstance(node, ast.Return)]
    return bool(returns) and all(map(scales, returns)) and not unexplained
