"""Which of `fuse`'s options would help a model that does without them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import MessagePassing

from nasc_kernels.capture.indexing import GATHERS, SCATTERS
from nasc_kernels.edges.expression import NARROW
from nasc_kernels.routing.costs import pays_on_nodes
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.runtime.nested import tensors_in
from nasc_kernels.runtime.records import Explanation, Way


def for_memory(programs: Sequence[Explanation]) -> list[str]:
    kinds = (Why.NO_KERNEL, Why.OVER_ALL_EDGES, Why.COMPARED)
    names = {
        each.module: None
        for each in programs
        if Way.WHOLE in each.ways and isinstance(each.reason, Reason) and each.reason.kind in kinds
    }
    words = f"recompute=True would save memory in {', '.join(names)}, at some cost in time"
    return [words] if names else []


def for_plain_modules(model: Module, forward: Callable[[], object], known: set[str]) -> list[str]:
    """Run the stock model once, and name the modules outside `known` that gather and scatter."""
    watcher = _Watcher(known)
    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(partial(watcher.enter, name))
            module.register_forward_hook(watcher.leave)
    with watcher:
        forward()
    if not watcher.found:
        return []
    return [f"include=[{', '.join(watcher.found)}] would fuse the gathers and scatters in those"]


class _Watcher(TorchFunctionMode):
    """Finds each innermost call of a module that holds both a wide gather and a wide scatter."""

    def __init__(self, known: set[str]) -> None:
        super().__init__()
        self.found: dict[str, None] = {}
        self._known = known
        self._open: list[tuple[bool, set[bool]]] = []  # Whether a call is fused, and what it did.

    @torch.compiler.disable
    def enter(self, name: str, module: Module, *_: Any) -> None:
        is_fused = name in self._known or isinstance(module, MessagePassing)
        self._open.append((is_fused or any(outer for outer, _ in self._open), set()))

    @torch.compiler.disable
    def leave(self, module: Module, *_: Any) -> None:
        is_fused, done = self._open.pop()
        if len(done) == 2 and not is_fused:
            self.found[type(module).__name__] = None
        elif self._open and not is_fused:
            self._open[-1][1].update(done)

    @torch.compiler.disable
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        out = function(*args, **(kwargs or {}))
        is_gather = function in GATHERS
        if self._open and (is_gather or function in SCATTERS) and isinstance(out, Tensor):
            given = tensors_in((args, kwargs))
            nodes, rows = given[0], out if is_gather else given[-1]
            is_wide = rows.is_floating_point() and rows.dim() > 1 and rows.size(-1) > NARROW
            if is_wide and len(given) > 1 and pays_on_nodes(nodes.numel(), rows.numel()):
                self._open[-1][1].add(is_gather)
        return out
