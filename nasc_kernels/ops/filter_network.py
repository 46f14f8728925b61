"""`Σ x[j] filter[e] weight[e]`, where the filter is a network of two layers, as in SchNet.

    z = basis firstᵀ + bias        filter = act(z) secondᵀ + bias

Torch makes the products, each as often as it would have. Of the edges' wide tensors, forward keeps
z and the filter. The forces, which are the gradient by `basis` alone, keep one more for their own
gradient, where torch's operations would keep a dozen in all. The rest are made again in one pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels import backends
from nasc_kernels.backends.interface.filters import Smooth
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.ops.filtered import Form, are_readable, backend_for, derivatives, room_for_sums
from nasc_kernels.ops.products import product
from nasc_kernels.runtime.compat import awaited

Grads = dict[str, Tensor]


class Network(NamedTuple):
    """Tensors of one wide dtype. The matrices are those of `nn.Linear`."""

    basis: Tensor
    first: Tensor
    first_bias: Tensor | None
    second: Tensor
    second_bias: Tensor | None


class Setting(NamedTuple):
    pattern: Pattern
    function: Smooth
    backend: str

    def smooth(
        self,
        z: Tensor,
        order: int,
        first: Tensor | None = None,
        second: Tensor | None = None,
        spare: Tensor | None = None,
    ) -> Tensor:
        """The activation or a derivative, times the factors. Torch makes a third derivative.

        `spare` is a tensor that nothing will read again, as new memory costs as much as the pass.
        """
        if not _is_last_pass(z, first, second):
            return backends.plain().smooth(z, self.function, order, first, second)
        spare, backend = _fitting(spare, z.shape), backend_for(z, self.backend)
        return backend.smooth(z, self.function, order, first, second, spare)

    def derivatives(self, form: Form, wanted: list[str]) -> Grads:
        return derivatives(form, self.pattern, wanted, self.backend)


def network_sum(src: Tensor, weight: Tensor | None, net: Network, setting: Setting) -> Tensor:
    """As `filtered_heads`, on tensors of the network's dtype and outside autocast."""
    filters, z = _Filter.apply(setting, *net)
    out: Tensor = _Sum.apply(setting, z, filters, src, weight, *net)
    return out


class _Filter(torch.autograd.Function):
    """The filter, and z for `_Sum` to keep."""

    @staticmethod
    def forward(ctx: Any, setting: Setting, *tensors: Any) -> tuple[Tensor, Tensor]:
        net = Network._make(tensors)
        z = _linear(*net[:3])
        ctx.setting, ctx.names = setting, _present(Network._fields, net)
        ctx.mark_non_differentiable(z)
        ctx.save_for_backward(z, *net)
        ctx.set_materialize_grads(False)
        return _linear(setting.smooth(z, 0), net.second, net.second_bias), z

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        found = Grads()
        if grad is not None:
            (z, *tensors), setting, needs = ctx.saved_tensors, ctx.setting, awaited(ctx, ctx.names)
            net = Network._make(tensors)
            z = _linear(*net[:3]) if torch.is_grad_enabled() else z
            to_z = None
            if any(name in needs for name in Network._fields[:3]):
                to_hidden = _linear(grad, net.second.T)
                to_z = setting.smooth(z, 1, to_hidden, spare=to_hidden)
                found = _first_layer(to_z, net, needs)
            if "second" in needs:
                found["second"] = _linear(grad.T, setting.smooth(z, 0, spare=to_z).T)
            if "second_bias" in needs:
                found["second_bias"] = grad.sum(0)
        return None, *map(found.get, Network._fields)


class _Sum(torch.autograd.Function):
    """It takes the network too, so that the forces can go round the filter's gradient."""

    NAMES = ("z", "filters", "src", "weight", *Network._fields)

    @staticmethod
    def forward(ctx: Any, setting: Setting, *tensors: Any) -> Tensor:
        ctx.setting, ctx.names = setting, _present(_Sum.NAMES, tensors)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        _, filters, src, weight = tensors[:4]
        form = Form(room_for_sums(src, weight, setting.pattern), src, filters, None, weight)
        return setting.derivatives(form, ["dst"])["dst"]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + len(_Sum.NAMES))
        (z, filters, src, weight, *net), needs = ctx.saved_tensors, awaited(ctx, ctx.names)
        is_force = torch.is_grad_enabled() and are_readable([grad])
        is_force = is_force and [name for name in Network._fields if name in needs] == ["basis"]
        wanted = [name for name in needs if name in ("src", "weight")]
        wanted += ["basis"] * ("filters" in needs and not is_force)
        found = ctx.setting.derivatives(Form(grad, src, filters, None, weight), wanted)
        to_filters = found.pop("basis", None)
        if is_force:
            found["basis"] = _Force.apply(ctx.setting, z, grad, src, weight, *net[:4])
        return None, None, to_filters, *map(found.get, _Sum.NAMES[2:])


class _Force(torch.autograd.Function):
    """The gradient by the basis, `(act'(z) (t second)) first`, where t is that by the filter."""

    NAMES = ("z", "dst", "src", "weight", *Network._fields[:4])

    @staticmethod
    def forward(ctx: Any, setting: Setting, *tensors: Any) -> Tensor:
        z, dst, src, weight, _, first, _, second = tensors
        to_filters = _to_filters(setting, Form(dst, src, None, None, weight), len(z))
        to_hidden = _linear(to_filters, second.T)
        ctx.setting, ctx.names = setting, _present(_Force.NAMES, tensors)
        ctx.save_for_backward(to_hidden, *tensors)
        ctx.set_materialize_grads(False)
        return _linear(setting.smooth(z, 1, to_hidden, spare=to_filters), first.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + len(_Force.NAMES))
        (to_hidden, z, dst, src, weight, *layers), setting = ctx.saved_tensors, ctx.setting
        net, needs = Network._make([*layers, None]), awaited(ctx, ctx.names)
        form = Form(dst, src, None, None, weight)
        if torch.is_grad_enabled():
            z = _linear(*net[:3])
            to_hidden = _linear(_to_filters(setting, form, len(z)), net.second.T)
        # How z, the hidden layer and the filter change as the basis moves along `grad`.
        of_z = _linear(grad, net.first)
        found = _first_layer(spare := setting.smooth(z, 2, of_z, to_hidden), net, needs)
        if "first" in needs:
            to_z = setting.smooth(z, 1, to_hidden, spare=spare)
            found["first"] = found["first"] + _linear(grad.T, to_z.T).T
        of_hidden = setting.smooth(z, 1, of_z, spare=of_z)
        of_filters = _linear(of_hidden, net.second, spare=spare)
        wanted = [name for name in needs if name in ("dst", "src", "weight")]
        wanted += ["basis"] * ("second" in needs)
        of_form = setting.derivatives(form._replace(basis=of_filters), wanted)
        if "second" in needs:
            found["second"] = _linear(of_form.pop("basis").T, of_hidden.T)
        return None, *map((found | of_form).get, _Force.NAMES)


def _to_filters(setting: Setting, form: Form, edges: int) -> Tensor:
    filters = form.src.new_empty(()).expand(edges, form.src.size(2))
    return setting.derivatives(form._replace(basis=filters), ["basis"])["basis"]


def _first_layer(to_z: Tensor, net: Network, needs: list[str]) -> Grads:
    found = Grads()
    if "basis" in needs:
        found["basis"] = _linear(to_z, net.first.T)
    if "first" in needs:
        found["first"] = _linear(net.basis.T, to_z.T).T
    if "first_bias" in needs:
        found["first_bias"] = to_z.sum(0)
    return found


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, spare: Tensor | None = None
) -> Tensor:
    """A contiguous result in the operands' dtype, though backward may be called under autocast."""
    with torch.autocast(x.device.type, enabled=False):
        if not _is_last_pass(x, weight):
            return functional.linear(x, weight, bias)
        spare, backend = _fitting(spare, (len(x), len(weight))), backend_for(x, backends.AUTO)
        return product(backend, x, weight.T, bias, out=spare)


def _is_last_pass(*tensors: Tensor | None) -> bool:
    """Whether nothing will differentiate what is made of these, and kernels can read them."""
    return not torch.is_grad_enabled() and are_readable(tensors)


def _fitting(spare: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    return spare if spare is not None and spare.shape == shape and are_readable([spare]) else None


def _present(names: tuple[str, ...], tensors: tuple[Tensor | None, ...]) -> list[str]:
    return [name for name, tensor in zip(names, tensors, strict=True) if tensor is not None]
