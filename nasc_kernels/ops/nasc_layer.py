"""A whole NASC layer, `dropout(relu(h Wᵀ + x W_rootᵀ + bias)) + α x + (1 − α) h`, as one op.

Because it owns every intermediate, it works in place and never stores the skip term. It saves x,
h, the gate's logits and one bit an element. Without a gate and a root weight, `nasc_fixed_layer`
does not save x, and second derivatives reach x through h.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Backend, Layer, Mix, cast, wide_dtype
from nasc_kernels.backends.memory import empty
from nasc_kernels.graph.matrix import prepare
from nasc_kernels.ops.epilogue import bits_output, masked_grad
from nasc_kernels.ops.products import product
from nasc_kernels.ops.skip import (
    RowGrads,
    SkipArgs,
    check_skip_args,
    grad_buffers,
    h_output,
    logits_output,
    mix_backward,
    propagate_and_gate,
    propagate_back,
    targets_of,
)
from nasc_kernels.ops.spmm import transposed_form
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.compat import in_export
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors
from nasc_kernels.runtime.registration import register
from nasc_kernels.runtime.seeds import check_seed, draw_seed, dropout_of

# Backward takes the targets in blocks, so that its temporaries stay small and, on a CPU, in cache.
_BLOCK_BYTES = {True: 2 << 20, False: 128 << 20}  # By `is_cpu`.
_MIN_ROWS = 4096

_PARAMETERS_OF_Y = frozenset({"weight", "root_weight", "bias"})


class _Args(NamedTuple):
    skip: SkipArgs
    weight: Tensor
    root_weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    p: float
    relu: bool


def nasc_layer(
    skip: SkipArgs,
    weight: Tensor,
    *,
    root_weight: Tensor | None = None,
    bias: Tensor | None = None,
    relu: bool = False,
    dropout: float = 0.0,
) -> Tensor:
    """Run the layer. With a skip term the weights must be square."""
    x = skip.x
    _check_weights(skip, weight, root_weight)
    if bias is not None:
        checks.check_beside("lin.bias", bias, x, weight.shape[:1])
        bias = cast(bias, wide_dtype(x.dtype))
    seed = draw_seed(dropout, x.device)
    args = _Args(skip, weight, root_weight, bias, seed, float(dropout), relu)
    # An exported program may later be given edge weights that are learned.
    learns_edges = (given := skip.matrix.edge_weight) is not None and given.requires_grad
    is_fixed = _passes_through(args) and not learns_edges and not in_export()
    out = (_fixed_op if is_fixed else _op)(args)[0]
    assert out is not None
    return out


def _check_weights(skip: SkipArgs, weight: Tensor, root_weight: Tensor | None) -> None:
    x, width = skip.x, skip.x.size(1)
    shape = (width if _has_skip(skip) else None, width)
    checks.check_beside("lin.weight", weight, x, shape, (x.dtype,))
    checks.check_optional("lin_root.weight", root_weight, x, weight.shape, (x.dtype,))


def _check(a: _Args) -> None:
    x = a.skip.x
    check_skip_args(a.skip)
    _check_weights(a.skip, a.weight, a.root_weight)
    checks.check_width("the rows of weight", a.weight.size(0))
    checks.check_optional("bias", a.bias, x, a.weight.shape[:1], (wide_dtype(x.dtype),))
    check_seed(a.p, a.seed, x)


def _has_skip(skip: SkipArgs) -> bool:
    return skip.gate is not None or skip.x_share != 0 or skip.h_share != 0


def _has_bits(a: _Args) -> bool:
    return a.relu or a.seed is not None


def _as_one_kernel(backend: Backend, a: _Args) -> Layer | None:
    """The layer as a kernel for all its steps takes it, if that kernel is to run."""
    skip = a.skip
    if not backend.layer_pays(skip.matrix.pattern.num_targets, a.weight):
        return None
    mixing = skip.gate, skip.x_share, skip.h_share
    return Layer(a.weight, a.root_weight, a.bias, *mixing, a.relu, dropout_of(a.p, a.seed))


def _forward(backend: Backend, a: _Args) -> Tensors:
    skip, x_dst, mix = a.skip, targets_of(a.skip), None
    if layer := _as_one_kernel(backend, a):
        return backend.layer(*prepare(backend, skip.matrix, skip.x.dtype), skip.x, x_dst, layer)
    h, _, logits = propagate_and_gate(backend, skip, with_skip=False)
    # Where the bias is all that the epilogue would do, the product adds it.
    is_affine = not (_has_bits(a) or _has_skip(skip)) and h.dtype == wide_dtype(h.dtype)
    y = product(backend, h, a.weight.T, a.bias if is_affine else None)
    if a.root_weight is not None:
        y = product(backend, x_dst, a.root_weight.T, y, out=y)
    if is_affine:
        return y, h, None, None
    if _has_skip(skip):
        uses_h = skip.gate is not None or skip.h_share != 0
        mix = Mix(x_dst, h if uses_h else None, logits, skip.x_share, skip.h_share)
    out, bits = backend.epilogue(y, a.bias, a.relu, dropout_of(a.p, a.seed), mix, y.dtype, y)
    return out, h, logits, bits


def _outputs(a: _Args) -> list[Output | None]:
    shape = (a.skip.matrix.pattern.num_targets, a.weight.size(0))
    bits = bits_output(*shape) if _has_bits(a) else None
    return [Output(shape, a.skip.x.dtype), h_output(a.skip), logits_output(a.skip), bits]


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (grad,), (h, logits, bits) = grads, outputs
    assert grad is not None and h is not None
    skip, to_h, to_x = a.skip, None, None
    x_dst = (
        h if _passes_through(a) else targets_of(skip)
    )  # Then it is not read, and maybe not kept.
    logits, bits = None if skip.gate is None else logits, bits if _has_bits(a) else None
    if not _PARAMETERS_OF_Y.issuperset(needs):
        to_h, (grad_x, to_x) = empty(h.shape, h), grad_buffers(skip)
    if layer := _as_one_kernel(backend, a):
        mix = Mix(x_dst, h, logits, skip.x_share, skip.h_share)
        result: Grads = {**backend.layer_backward(layer, grad, bits, mix, to_h, to_x, needs)}
    else:
        result = _by_blocks(backend, a, _Block(grad, bits, x_dst, h, logits, to_h, to_x), needs)
    if to_h is None or to_x is None:
        return result
    direct, share = (grad, skip.x_share) if _passes_through(a) else (to_x, 1.0)
    rows = RowGrads(to_h, direct if share else None, share, result.get("gate"))
    return propagate_back(backend, skip, needs, rows, (grad_x, to_x)) | result


def _by_blocks(backend: Backend, a: _Args, whole: _Block, needs: Collection[str]) -> Grads:
    h = whole.h
    rows, width = h.shape
    size = max(_BLOCK_BYTES[h.is_cpu] // (max(width, whole.grad.size(1)) * h.itemsize), _MIN_ROWS)
    if rows <= size and h.dtype == wide_dtype(h.dtype):  # Each term has its parameter's dtype.
        return {**_block_backward(backend, a, whole, needs)}
    sums = dict[str, Tensor]()
    for block in whole.split(size):
        for name, term in _block_backward(backend, a, block, needs).items():
            sums[name] = sums[name].add_(term) if name in sums else cast(term, wide_dtype(h.dtype))
    owners = {name: a.skip if name == "gate" else a for name in sums}
    return {name: cast(total, getattr(owners[name], name).dtype) for name, total in sums.items()}


class _Block(NamedTuple):
    """Some targets' rows of what backward reads, and of the gradients that it passes on, if any."""

    grad: Tensor
    bits: Tensor | None
    x: Tensor
    h: Tensor
    logits: Tensor | None
    to_h: Tensor | None
    to_x: Tensor | None

    def split(self, size: int) -> Iterator[_Block]:
        rows = self.grad.size(0)
        if rows <= size:
            yield self
            return
        for start in range(0, rows, size):
            yield _Block._make(t if t is None else t[start : start + size] for t in self)


def _passes_through(a: _Args) -> bool:
    """Whether the targets' gradient is only a share of the output's, which then needs no copy."""
    return a.skip.gate is None and a.root_weight is None


def _block_backward(
    backend: Backend, a: _Args, block: _Block, needs: Collection[str]
) -> dict[str, Tensor]:
    """Fill `to_h` and `to_x`, and return the block's terms of the parameters' gradients."""
    grad, bits, x, h, logits, to_h, to_x = block
    grad_y, terms = grad, {}
    if bits is not None:
        grad_y = masked_grad(backend, grad, bits, dropout_of(a.p, a.seed), grad.dtype)
    transposed = grad_y.T
    if "weight" in needs:
        terms["weight"] = product(backend, transposed, h)
    if "root_weight" in needs:
        terms["root_weight"] = product(backend, transposed, x)
    if "bias" in needs:
        terms["bias"] = grad_y.sum(0, dtype=wide_dtype(grad.dtype))
    if to_h is None or to_x is None:
        return terms
    product(backend, grad_y, a.weight, out=to_h)
    found = mix_backward(backend, a.skip, Mix(x, h, logits), grad, to_h, to_h, to_x)
    if found.h is not to_h:
        to_h.copy_(found.h)
    if found.gate is not None:
        terms["gate"] = found.gate
    if a.root_weight is not None:
        product(backend, grad_y, a.root_weight, found.direct, found.share, out=to_x)
    elif not _passes_through(a) and found.direct is not None and found.direct is not to_x:
        to_x.copy_(found.direct)
    return terms


_op = register(
    Op(
        "nasc_layer",
        _Args,
        check=_check,
        outputs=_outputs,
        forward=_forward,
        backward=_backward,
        differentiable=1,
        saved_outputs=[1, 2, 3],
    )
)


def _check_fixed(a: _Args) -> None:
    _check(a)
    if not _passes_through(a):
        raise ValueError("nasc_fixed_layer takes neither gate nor root_weight")


def _fixed_backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    """Only a second derivative gives h a gradient. On the reference this is differentiable."""
    (grad, grad_h), (h, _, bits), skip = grads, outputs, a.skip
    if grad is not None and grad_h is None and backend.HAS_KERNELS:
        return _backward(backend, a, outputs, [grad], needs)
    assert h is not None
    grad = h.new_zeros(h.size(0), a.weight.size(0)) if grad is None else grad
    if torch.is_grad_enabled():  # So a second derivative by any argument is 0, and not an error.
        grad = grad + h[:0].sum()
    grad_y = grad
    if bits is not None and _has_bits(a):
        grad_y = masked_grad(backend, grad, bits, dropout_of(a.p, a.seed), grad.dtype)
    to_h = grad_y @ a.weight
    to_h = to_h + skip.h_share * grad if skip.h_share else to_h
    to_h = to_h if grad_h is None else to_h + grad_h
    result: Grads = {"weight": grad_y.T @ h, "bias": grad_y.sum(0, dtype=wide_dtype(grad.dtype))}
    direct = skip.x_share * grad if skip.x_share else None
    if skip.x_dst is not None:
        result["x_dst"], direct = torch.zeros_like(h) if direct is None else direct, None
    form, result["edge_weight"] = transposed_form(backend, skip.matrix, skip.x, to_h, needs)
    if form is not None:
        result["x"] = backend.propagate(*form, to_h, skip.x.dtype, addend=direct)
    return result


_fixed_op = register(
    Op(
        "nasc_fixed_layer",
        _Args,
        check=_check_fixed,
        outputs=_outputs,
        forward=_forward,
        backward=_fixed_backward,
        differentiable=2,
        saved_outputs=[1, 2, 3],
        unsaved=lambda a, needs: () if "edge_weight" in needs else ("x", "x_dst"),
        piecewise_linear=True,
    )
)
