"""Derivatives of higher order, and the proof that the reference back end had no part in them."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from nasc_kernels.backends import reference
from python_tests.support import leaves_of


def up_to(order, outputs, inputs):
    """The outputs, the gradients of a function of them, those of a function of these, and so on."""
    found = last = leaves_of(outputs)
    for done in range(1, order + 1):
        loss = sum((each * (0.5 / each.numel() ** 0.5) + 1).sin().sum() for each in last)
        last = torch.autograd.grad(loss, inputs, create_graph=done < order, materialize_grads=True)
        found = [*found, *last]
    return [each.detach().cpu().double() for each in found]


@contextmanager
def without_reference():
    names = ["propagate", "edge_dot", "messages", "messages_backward", "filter_pass"]
    with ExitStack() as stack:
        for name in names:
            refusal = AssertionError(f"the reference's {name} ran")
            stack.enter_context(mock.patch.object(reference, name, side_effect=refusal))
        yield
