"""`StandIn`: a tensor with a row for each edge, which is computed only if something needs it.

Each has a `Node` with a recipe, the call that would make the real tensor. Replaying recipes is
exactly what PyG would have done, so whatever has no rule is right by construction.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.messages import forms
from nasc_kernels.messages.forms import Form
from nasc_kernels.messages.operations import (
    METADATA,
    TAPS,
    mapped,
    name_of,
    named,
    tensors_in,
    written_by,
)
from nasc_kernels.runtime import compat

_ADVICE = "leave this layer alone with fuse(model, exclude=...)"
NARROW = 16  # An edge tensor of up to this many columns costs little.
# The gradients of these do not depend on their operands' values.
_LINEAR = frozenset(
    named("index_select add __add__ __radd__ sub __sub__ cat concat contiguous clone __getitem__")
    + named("view reshape flatten unflatten squeeze unsqueeze")
)


class Joined(NamedTuple):
    """Matrices side by side, each one end's rows or a real tensor."""

    parts: Sequence[Form]
    widths: list[int]


@dataclass(eq=False)
class Recipe:
    """A call, with a `Node` in place of each stand-in."""

    function: Callable[..., Tensor]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    versions: list[int | None] | None = None  # Of the operands, when the call was made.

    def operands(self, real: Callable[[Any], Tensor]) -> tuple[Any, Any]:
        return mapped((self.args, self.kwargs), (Node, Tensor), real)


@dataclass(eq=False)
class Node:
    """What a stand-in stands for. Once it has a `value`, it is that tensor and nothing else.

    Attributes:
        axis: The dimension that counts the edges.
        is_hoisted: Whether its work is done on the nodes, so that a gather is all that is left.
        is_copy: Whether its rows are plain copies of one end's, which every route gives alike.
        is_bypassed: Whether it was used without being computed, so that no gradient passes it.
    """

    form: Form | Joined
    shape: tuple[int, ...]
    axis: int
    dtype: torch.dtype
    is_hoisted: bool = False
    is_bypassed: bool = False
    recipe: Recipe | None = None
    value: Tensor | None = None

    def __post_init__(self) -> None:
        self.is_copy = isinstance(self.form, Form) and self.form.side is not None

    @property
    def width(self) -> int:
        return math.prod(self.shape) // self.shape[self.axis]

    def bypass(self) -> None:
        was_bypassed, self.is_bypassed = self.is_bypassed, True
        if self.recipe is not None and not was_bypassed:
            mapped((self.recipe.args, self.recipe.kwargs), Node, Node.bypass)

    def has_rounded_ancestor(self) -> bool:
        """Whether torch has since computed a step of it, which a kernel might round otherwise."""
        waiting, seen = [self], set()
        while waiting:
            node = waiting.pop()
            if node.value is not None and not node.is_copy:
                return True
            if node.recipe is not None and node not in seen:
                seen.add(node)
                mapped((node.recipe.args, node.recipe.kwargs), Node, waiting.append)
        return False


class Scope:
    """The stand-ins of one call of a layer's `propagate` or `edge_updater`.

    Attributes:
        ends: Each edge's source and target.
        obstacle: The width of the widest tensor that had to be computed, and why.
        zeros: The last result of `new_zeros`, until anything is written.
        kernel_width: The width of the widest tensor that a kernel has taken, or 0.
        lent: The stand-ins that compiled code has seen, and their versions then.
    """

    def __init__(self, pattern: Pattern, ends: tuple[Tensor, Tensor]) -> None:
        self.pattern, self.ends, self.device = pattern, ends, ends[0].device
        self.state = _State.now(self.device)
        self.obstacle: tuple[int, str] | None = None
        self.zeros: Tensor | None = None
        self.kernel_width = 0
        self.lent = WeakIdKeyDictionary()
        self.cleaned: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._nodes: list[weakref.ref[Node]] = []
        self._stand_ins: list[weakref.ref[StandIn]] = []
        self._watched = WeakIdKeyDictionary()  # Storages that a node without a value needs.
        self._versions: list[tuple[Tensor, int | None]] = []

    def is_unchanged(self) -> bool:
        """Whether grad mode, autocast and checkpointing are as they were when the call began."""
        return _State.now(self.device) == self.state

    def gather(self, tensor: Tensor, side: int, axis: int) -> StandIn:
        index, tensor = self.ends[side], _unshared(tensor)
        shape = (*tensor.shape[:axis], index.size(0), *tensor.shape[axis + 1 :])
        node = Node(forms.of_side(forms.as_rows(tensor, axis), side), shape, axis, tensor.dtype)
        return self.stand_in(node, torch.index_select, (tensor, axis, index), {})

    def fixed(self, operand: Tensor) -> Tensor:
        """A call that runs later must read what its operand holds now. A wide one is watched."""
        tensor, edges = resolved(operand), self.ends[0].size(0)
        if isinstance(tensor, Node):
            return operand
        is_wide = edges in tensor.shape and tensor.numel() > NARROW * edges
        return _unshared(tensor) if is_wide else tensor.clone()

    def stand_in(
        self, node: Node, function: Callable[..., Tensor], args: Any, kwargs: Any
    ) -> StandIn:
        parents: list[Tensor] = []

        def note(tensor: Tensor) -> Node | Tensor:
            operand = resolved(tensor)
            parents.append(operand if isinstance(operand, Tensor) else tensor)
            if isinstance(operand, Tensor):
                self._watched[operand.untyped_storage()] = True
                self._versions.append((operand, compat.version_of(operand)))
            return operand

        node.recipe = Recipe(function, *mapped((args, kwargs), Tensor, note))
        parts = node.form.parts if isinstance(node.form, Joined) else [node.form]
        if self.state.has_grad and any(t.requires_grad for part in parts for t in part.tensors):
            made: StandIn = _Link.apply(self, node, *parents)
        else:
            made = _blank(self, node)
        self._nodes.append(weakref.ref(node))
        self._stand_ins.append(weakref.ref(made))
        return made

    def consume(self, node: Node) -> None:
        """A kernel has taken this node's form."""
        self._check_operands()
        self.kernel_width = max(self.kernel_width, node.width)
        node.bypass()

    def real(self, node: Node | Tensor, why: str, replays: bool = False) -> Tensor:
        """The tensor itself. With `replays`, autograd sees each step that the layer took."""
        if isinstance(node, Tensor):
            return node
        if node.value is not None:
            return node.value
        if not self.is_unchanged():
            with self.state.restored(self.device):
                return self._compute(node, why, True)
        return self._compute(node, why, replays)

    def flush(self, why: str) -> None:
        """Compute whatever can still be reached."""
        for node in [node for ref in self._nodes if (node := ref()) is not None]:
            self.real(node, why, replays=True)
        self._nodes.clear()
        self._watched.clear()
        self._versions.clear()
        self.cleaned.clear()

    def has_kept(self, beside: Tensor | None) -> bool:
        """Whether the layer holds on to a stand-in whose gradient it could ask for."""
        kept = (ref() for ref in self._stand_ins)
        return any(each is not None and each is not beside and each.requires_grad for each in kept)

    def is_watched(self, tensor: Tensor) -> bool:
        """Whether a change to this tensor could reach a stand-in."""
        if type(tensor) not in compat.PLAIN_TYPES or tensor.layout != torch.strided:
            return True
        return tensor.untyped_storage() in self._watched

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call that has no rule."""
        name = name_of(function)
        written = written_by(function, name, args, kwargs)
        if function in TAPS:
            self._check_tap(name, args, kwargs)
            self.flush(f"no rule for {name}")
        if any(map(self.is_watched, written)):
            self.flush(f"{name} works in place")
        if written:
            self.zeros = None
        args, kwargs = realised((args, kwargs), f"no rule for {name}")
        result = function(*args, **kwargs)
        if written:
            self.adopt_writes()
            self._relink()
        return result

    def lend(self, stand_in: StandIn) -> Tensor:
        """A stand-in's memory, for compiled code. Autograd notes its steps on the stand-in."""
        self.lent.setdefault(stand_in, stand_in.own_version())
        assert stand_in.node.value is not None
        return stand_in.node.value.detach()

    def adopt_writes(self) -> None:
        """Give each real tensor the history of what compiled code has written to it."""
        for stand_in, version in list(self.lent.items()):
            if stand_in.own_version() != version:
                self.lent[stand_in] = stand_in.own_version()
                with compat.without_function_handlers():
                    if stand_in.requires_grad:
                        with torch.enable_grad():
                            _Relink.apply(stand_in.node.value, stand_in)
                self._relink()

    def _compute(self, node: Node, why: str, replays: bool) -> Tensor:
        self._check_operands()
        recipe = node.recipe
        assert recipe is not None
        if self.obstacle is None or node.width > self.obstacle[0]:
            self.obstacle = node.width, why
        if node.is_hoisted and isinstance(node.form, Form) and not replays:
            mapped((recipe.args, recipe.kwargs), Node, Node.bypass)
            rows = forms.gathered(node.form, self.ends, node.dtype)
            value = forms.from_rows(rows, node.shape, node.axis)
        else:
            args, kwargs = recipe.operands(lambda operand: self.real(operand, why, replays))
            recipe.versions = [compat.version_of(t) for t in tensors_in((args, kwargs))]
            value = recipe.function(*args, **kwargs)
        is_same = node.is_copy and not (node.is_hoisted and replays)
        if node.is_bypassed and isinstance(node.form, Form) and not is_same:
            # A variance, or a value less its maximum, needs both routes to round alike.
            with torch.no_grad():
                rows = forms.as_on_a_kernel(node.form, self.ends, node.dtype)
            value.data.copy_(forms.from_rows(rows, node.shape, node.axis))
        node.value, node.recipe, node.form = value, None, Form()
        if self._nodes:
            self._watched[value.untyped_storage()] = True
        return value

    def _check_tap(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        asked = args[1] if name == "grad" else kwargs.get("inputs") if name == "backward" else args
        if any(isinstance(t, StandIn) and t.node.is_bypassed for t in tensors_in(asked)):
            raise RuntimeError(
                f"{name} asks for the gradient of an edge tensor that a kernel has bypassed; "
                + _ADVICE
            )

    def _check_operands(self) -> None:
        for tensor, version in self._versions:
            if compat.version_of(tensor) != version:
                raise RuntimeError(
                    f"a tensor of shape {list(tensor.shape)} was changed in place, outside "
                    "Python, while a message still depended on it; " + _ADVICE
                )

    def _relink(self) -> None:
        for ref in self._stand_ins:
            stand_in = ref()
            if stand_in is None or (value := stand_in.node.value) is None:
                continue
            history, is_changed = value.grad_fn or value, compat.version_of(value) or value.is_leaf
            if value.requires_grad and is_changed and stand_in.linked_to is not history:
                stand_in.linked_to = history
                with torch.enable_grad(), compat.without_function_handlers():
                    _Relink.apply(stand_in, value)
                if stand_in in self.lent:
                    self.lent[stand_in] = stand_in.own_version()


class StandIn(Tensor):
    """Knows its shape, dtype and device. For anything else it turns into the real tensor."""

    scope: Scope
    node: Node
    linked_to: object = None

    def own_version(self) -> int | None:
        with compat.without_function_handlers():
            return compat.version_of(self)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_own = function in METADATA and args and isinstance(resolved(args[0]), Node)
        if is_own or compat.resets_hooks(function, args):
            with compat.without_subclass_handlers():
                return function(*args, **kwargs)
        scope = next(t.scope for t in tensors_in((args, kwargs)) if isinstance(t, StandIn))
        return scope.call(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For callers in C++, which may write to what they get. Autograd has seen the call."""
        name, kwargs = name_of(function), kwargs or {}
        with compat.without_function_handlers():
            with torch.overrides.enable_reentrant_dispatch():
                for each in tensors_in((args, kwargs)):
                    if isinstance(each, StandIn):
                        each.scope.flush(f"compiled code calls {name}")
            args, kwargs = mapped((args, kwargs), StandIn, lambda each: each.scope.lend(each))
            return function(*args, **kwargs)


def resolved(tensor: Tensor) -> Node | Tensor:
    """A stand-in's node while it is not computed, and otherwise the real tensor."""
    if not isinstance(tensor, StandIn):
        return tensor
    return tensor.node if tensor.node.value is None else tensor.node.value


def realised(value: Any, why: str) -> Any:
    """The same containers, with the real tensor in place of each stand-in."""

    def real(stand_in: StandIn) -> Tensor:
        if stand_in.scope.lent:
            stand_in.scope.adopt_writes()
        return stand_in.scope.real(stand_in.node, why)

    return mapped(value, StandIn, real)


def _unshared(tensor: Tensor) -> Tensor:
    """Writes through numpy cannot be seen. Torch marks memory that it shares as not resizable."""
    return tensor if tensor.untyped_storage().resizable() else tensor.clone()


def _blank(scope: Scope, node: Node) -> StandIn:
    made = compat.tensor_without_memory(StandIn, node.shape, node.dtype, scope.device)
    made.scope, made.node = scope, node
    return made


class _State(NamedTuple):
    has_grad: bool
    in_inference: bool
    autocast: torch.dtype | None
    saver: object

    @staticmethod
    def now(device: torch.device) -> _State:
        kind = device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        inference = torch.is_inference_mode_enabled()
        return _State(torch.is_grad_enabled(), inference, autocast, compat.current_saver())

    @contextmanager
    def restored(self, device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.in_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            stack.enter_context(torch.autocast(device.type, self.autocast, bool(self.autocast)))
            if compat.current_saver() is not None:  # A checkpoint would not replay this work.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same))
            yield


def _same(tensor: Tensor) -> Tensor:
    return tensor


class _Link(torch.autograd.Function):
    """A stand-in's own place in the autograd graph.

    Only callers that Python cannot intercept use it, such as a custom Function's `apply`.
    """

    @staticmethod
    def forward(ctx: Any, scope: Scope, node: Node, *parents: Tensor) -> StandIn:
        ctx.scope, ctx.recipe = scope, node.recipe
        ctx.set_materialize_grads(False)
        return _blank(scope, node)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        scope, recipe, needs = ctx.scope, ctx.recipe, ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)

        def apart(operand: Node | Tensor) -> Tensor:  # One operand may derive from another.
            tensor: Tensor = scope.real(operand, "", replays=True)
            return tensor.view_as(tensor)

        with scope.state.restored(scope.device):
            args, kwargs = recipe.operands(apart)
            out = recipe.function(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        is_changed = recipe.versions not in (None, [compat.version_of(t) for t in inputs])
        if is_changed and recipe.function not in _LINEAR:
            raise RuntimeError(
                f"an operand of {name_of(recipe.function)} in a message was changed in place "
                "before backward; " + _ADVICE
            )
        wanted = [tensor for tensor, need in zip(inputs, needs[2:], strict=True) if need]
        again = torch.is_grad_enabled()
        grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=again, allow_unused=True))
        return tuple(next(grads) if need else None for need in needs)


class _Relink(torch.autograd.Function):
    """After a change in place to one of a stand-in and its tensor, the other follows it."""

    @staticmethod
    def forward(ctx: Any, follower: Tensor, changed: Tensor) -> Tensor:
        ctx.mark_dirty(follower)
        return follower

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
