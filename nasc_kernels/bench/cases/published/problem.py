"""`Problem`: a stock model with its inputs, and how to take a training step with it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Problem:
    """A model that computes on each edge, as its authors would write it.

    Attributes:
        inputs: The arguments of `module`, which are tensors or pairs of them.
        include, recompute: What to pass to `fuse`.
        pos: The input by which energies are differentiated, if the model is trained on forces.
        fixed_shapes: Whether a function always meets the same shapes, unlike in a loop over masks.
    """

    module: nn.Module
    inputs: tuple[Any, ...]
    num_edges: int
    include: tuple[type[nn.Module], ...] = ()
    recompute: bool = False
    pos: int | None = None
    fixed_shapes: bool = True

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> "Problem":
        """A copy that shares no parameter, buffer or input with this one."""

        def move(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(move, value))
            moved = value.detach().to(device, dtype if value.is_floating_point() else None)
            return moved.clone().requires_grad_(value.requires_grad)

        module = copy.deepcopy(self.module).to(device, dtype)
        return replace(self, module=module, inputs=move(self.inputs))

    def repeated(self, copies: int) -> "Problem":
        """The same model on a batch of this many copies of the graph."""
        pair = next((each for each in self.inputs if isinstance(each, tuple)), self.inputs[:1] * 2)
        nodes = torch.tensor([[each.size(-min(each.dim(), 2))] for each in pair])

        def repeat(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(repeat, value))
            if value.dim() == 2 and not value.is_floating_point():
                return torch.cat([value + place * nodes for place in range(copies)], dim=1)
            rows = torch.cat([value.detach()] * copies, dim=-min(value.dim(), 2))
            return rows.requires_grad_(value.requires_grad)

        return replace(self, inputs=repeat(self.inputs), num_edges=copies * self.num_edges)

    def forward(self, call: Callable[..., Any] | None = None) -> tuple[Tensor, ...]:
        """All that a loss would read, forces included. `call` stands in for the module."""
        out = (self.module if call is None else call)(*self.inputs)
        if self.pos is not None:
            return out, -torch.autograd.grad(out.sum(), self.inputs[self.pos], create_graph=True)[0]
        return out if isinstance(out, tuple) else (out,)

    def leaves(self) -> list[Tensor]:
        """The inputs and parameters that training needs a gradient for."""
        inputs = [each for place, each in enumerate(self.inputs) if place != self.pos]
        flat = [t for each in inputs for t in (each if isinstance(each, tuple) else (each,))]
        return [t for t in (*flat, *self.module.parameters()) if t.requires_grad]

    def step(
        self, grad_outputs: Sequence[Tensor], call: Callable[..., Any] | None = None
    ) -> tuple[Tensor, ...]:
        """Forward and backward: the outputs, then the gradient of each leaf."""
        outputs = self.forward(call)
        grads = torch.autograd.grad(outputs, self.leaves(), grad_outputs)
        return *(out.detach() for out in outputs), *grads
