"""`Run`: a private copy of a user's model and inputs, which can take a training step."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch_geometric.nn import MessagePassing

from nasc_kernels.capture.session import RECOMPUTE, wants_recompute
from nasc_kernels.fusion.replica import reachable, replica
from nasc_kernels.fusion.swap import fuse, is_fused, unfuse
from nasc_kernels.graph import Graph
from nasc_kernels.runtime.compat import version_of

Kind = Literal["fused", "stock", "fp64"]


class Call(NamedTuple):
    """The model's arguments, and `fuse`'s. Modules are included by their names."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    include: tuple[str, ...] = ()
    recompute: bool = False


_NUMBERS = (int, float, np.number, np.ndarray)


class Results(NamedTuple):
    """What a step gave.

    Attributes:
        differentiated: How many of the outputs the gradients come from.
        no_backward: Why there are no gradients, if backward failed.
    """

    outputs: list[Tensor]
    gradients: list[Tensor]
    differentiated: int = 0
    no_backward: str | None = None


class Run:
    """The model fused, stock, or stock in fp64. The user's own objects are only read."""

    def __init__(self, model: Module, call: Call, kind: Kind) -> None:
        self.call, self.kind = call, kind
        self.graphs: dict[int, Graph | Tensor] = {}
        self.copies: dict[int, tuple[Tensor, int | None]] = {}
        self.upstream: list[Tensor] = []
        self.is_closed: bool | None = None  # Whether backward reaches nothing but the copies.
        self.model = replica(model, self._own_tensor, self._own_graph)
        if kind == "fused":
            # A model that comes fused keeps its own choice, unless this asks for more.
            own = [each for each in self.model.modules() if wants_recompute(each)]
            fuse(self.model, include=call.include, recompute=call.recompute)
            for module in own:
                vars(module)[RECOMPUTE] = True
            return
        graphs = [each for each in reachable((model, call)) if isinstance(each, Graph)]
        # A tensor has no room for two sizes, so our layers must pass those on to PyG.
        if all(graph.num_sources == graph.num_targets for graph in graphs):
            unfuse(self.model)
        for layer in self.model.modules():
            if isinstance(layer, MessagePassing) and is_fused(layer):
                layer.register_propagate_forward_pre_hook(lambda *_: None)  # That means PyG's path.
        if kind == "fp64":
            self.model.double()

    def prepared(self, backward: bool = True) -> Callable[[], Results]:
        """A step on inputs that no earlier step has changed."""
        torch.clear_autocast_cache()
        for module in self.model.modules():  # A state must not lead into an earlier step's graph.
            for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
                if (detached := _detached(value)) is not value:
                    setattr(module, name, detached)
        leaves: list[Tensor] = []
        args, kwargs = replica(self.call[:2], lambda t: self._input(t, leaves), self._own_graph)

        def step() -> Results:
            returned = self.model(*args, **kwargs)
            # A model that returns nothing leaves its results in its arguments.
            outputs = _numbers_in(returned) or _numbers_in((args, kwargs))
            return self._differentiate(outputs, leaves) if backward else Results(outputs, [])

        return step

    def _differentiate(self, outputs: list[Tensor], inputs: list[Tensor]) -> Results:
        roots = [output for output in outputs if output.requires_grad]
        leaves = [t for t in (*self.model.parameters(), *inputs) if t.requires_grad and t.is_leaf]
        leaves = [t for t in leaves if not torch.nn.parameter.is_lazy(t)]
        outputs = [output.detach() for output in outputs]
        if not roots or not leaves:
            return Results(outputs, [])
        if [t.shape for t in self.upstream] != [t.shape for t in roots]:
            generator = torch.Generator().manual_seed(0)
            drawn = [torch.randn(t.shape, generator=generator, dtype=torch.float32) for t in roots]
            # Multiples of 1/32 are the same in every precision.
            self.upstream = [
                (32 * d).round_().div_(32).to(t) for d, t in zip(drawn, roots, strict=True)
            ]
        if self.is_closed is None:
            self.is_closed = _leaves_of(roots) <= set(map(id, leaves))
        try:
            with without_autocast():
                if self.is_closed:  # A reentrant checkpoint allows only this way.
                    torch.autograd.backward(roots, self.upstream)
                    found = [leaf.grad for leaf in leaves]
                else:  # That would leave gradients on a tensor of the user's, such as a global one.
                    found = list(
                        torch.autograd.grad(roots, leaves, self.upstream, allow_unused=True)
                    )
        except RuntimeError as error:
            if self.kind != "stock" or isinstance(error, torch.OutOfMemoryError):
                raise
            return Results(outputs, [], no_backward=first_words(error))
        finally:
            for leaf in leaves:
                leaf.grad = None
        pairs = zip(leaves, found, strict=True)
        gradients = [t.new_zeros(()).expand(t.shape) if grad is None else grad for t, grad in pairs]
        return Results(outputs, gradients, len(roots))

    def _widened(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach() if tensor.requires_grad else tensor
        return tensor.double() if self.kind == "fp64" and tensor.is_floating_point() else tensor

    def _own_tensor(self, tensor: Tensor) -> Tensor | None:
        if isinstance(tensor, Parameter) or torch.nn.parameter.is_lazy(tensor):
            return None
        return self._widened(tensor).clone().requires_grad_(tensor.requires_grad and tensor.is_leaf)

    def _own_graph(self, graph: Graph) -> Graph | Tensor:
        if id(graph) not in self.graphs:
            is_kept = self.kind == "fused" or graph.num_sources != graph.num_targets
            self.graphs[id(graph)] = graph if is_kept else graph.edge_index
        return self.graphs[id(graph)]

    def _input(self, tensor: Tensor, leaves: list[Tensor]) -> Tensor:
        """The last step's copy if it is unchanged, since edges keep their preparation."""
        wanted, (own, version) = self._widened(tensor), self.copies.get(id(tensor), (None, None))
        if (
            own is None
            or (version_of(own), own.requires_grad) != (version, tensor.requires_grad)
            or (own.layout == torch.strided and not own.is_meta and not torch.equal(own, wanted))
        ):
            own = wanted.clone().requires_grad_(tensor.requires_grad)
            self.copies[id(tensor)] = own, version_of(own)
        leaves.append(own)
        return own if tensor.is_leaf else own.clone()  # Only a leaf may not be changed in place.


def _leaves_of(roots: list[Tensor]) -> set[int]:
    """The ids of the tensors on which backward would leave a gradient."""
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
    nodes = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad and not value.is_leaf else value
    if type(value) in (tuple, list):
        items = [_detached(item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(items)
    return value


def _numbers_in(value: Any) -> list[Tensor]:
    """Its real numbers, or else its whole ones, which rounding can move by a whole step."""
    found: list[Tensor] = []
    for each in reachable(value, skipped=(Module,)):
        if isinstance(each, Tensor):
            each = each if each.layout == torch.strided else each.to_dense()
            found.append(torch.view_as_real(each.resolve_conj()) if each.is_complex() else each)
        elif isinstance(each, _NUMBERS) and (array := np.array(each)).dtype.kind in "fiub":
            found.append(torch.from_numpy(array))
    return [each for each in found if each.is_floating_point()] or found


def first_words(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0][:160] or type(error).__name__


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def forked_generators(gpus: list[torch.device]) -> Iterator[None]:
    """Put torch's, NumPy's and Python's random generators back afterwards."""
    states = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


def generator_states(gpus: list[torch.device]) -> bytes:
    """Equal for two runs that began alike and have drawn as much."""
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
    return pickle.dumps([[s.tolist() for s in states], np.random.get_state(), random.getstate()])
