"""The precision rule: a fused result is at most four times as far from fp64 as stock PyG's.

The distance of a tensor is its largest error. Three things make that a fair test:

- No result can be nearer than its own dtype allows, so a few roundings of its largest entry pass.
- Stock can be exact by luck, most of all in a small tensor. A miss is therefore judged again on the
  same input and on several that differ from it in their last digits and their upstream gradient,
  by the worst of each side.
- A value that is not finite where fp64's is has an infinite distance. Where fp64's is not finite,
  an output must not be either; a gradient there has no meaning, and is left out.
"""

import copy
import math
from contextlib import nullcontext

import torch
from hypothesis import strategies as st

from python_tests.support import device_of, leaves_of, running

FACTOR, ROUNDINGS, NEARBY_INPUTS = 4, 4, 15

OFFSETS = st.sampled_from([0, 0, 1, 100, 1e4, 1e6])
SCALES = st.sampled_from([1, 1, 1, 1e-20, 1e-10, 1e-3, 1e3, 1e10, 1e20])
AUTOCASTS = st.sampled_from([None, None, None, torch.bfloat16, torch.float16])
HALVES = [torch.bfloat16, torch.float16]
WHOLE = [torch.int64, torch.int32, torch.uint8, torch.bool]


def operand(draw, *shape, dtypes=(torch.float32,), signed=True):
    """Random values of a drawn dtype, scale and offset, all finite in that dtype."""
    dtype = draw(st.sampled_from(dtypes))
    if not dtype.is_floating_point:
        top = 2 if dtype == torch.bool else draw(st.sampled_from([3, 100, 9000]))
        return torch.randint(min(top, 256) if dtype == torch.uint8 else top, shape).to(dtype)
    values = torch.randn(shape, dtype=torch.float64) * draw(SCALES) + draw(OFFSETS)
    if values.numel() and (excess := values.abs().max() / torch.finfo(dtype).max) > 1:
        values /= 8 * excess
    return (values if signed else values.abs()).to(dtype)


def assert_as_precise(backend, fused, stock, *args, autocast=None, **keywords):
    """Hold two modules with equal parameters to the rule, in outputs and in every gradient.

    Returns False, having checked nothing, if stock itself refuses these arguments.
    """
    try:
        rounded = _results(stock, args, keywords, 0, autocast)
    except (RuntimeError, NotImplementedError):
        return False
    worst = _distances(backend, fused, stock, args, keywords, 0, autocast, rounded)
    generator = torch.Generator().manual_seed(3)
    for seed in range(1, 1 + NEARBY_INPUTS if _misses(worst) else 0):
        near = _each(args, lambda t: _nudged(t, generator))
        state = {name: _nudged(t, generator, autocast) for name, t in stock.state_dict().items()}
        pair = copy.deepcopy(fused), copy.deepcopy(stock)
        for module in pair:
            module.load_state_dict(state)
        rounded = _results(pair[1], near, keywords, seed, autocast)
        found = _distances(backend, *pair, near, keywords, seed, autocast, rounded)
        worst = {name: tuple(map(max, worst[name], found[name])) for name in worst}
    assert not _misses(worst), "; ".join(_misses(worst))
    return True


def _misses(distances):
    return [
        f"{name} is off by {mine:.2g}, stock by {stocks:.2g}, and rounding explains {floor:.2g}"
        for name, (mine, stocks, floor) in distances.items()
        if mine > max(FACTOR * stocks, floor)
    ]


def _distances(backend, fused, stock, args, keywords, seed, autocast, rounded):
    """For each result: the fused distance, stock's, and that of a few roundings."""
    exact = _results(stock, args, keywords, seed, exactly=True)
    with running(backend):
        found = _results(fused, args, keywords, seed, autocast, device=device_of(backend))
    distances = {}
    for name, (stocks, dtype) in rounded.items():
        (mine, own_dtype), truth = found[name], exact[name][0]
        assert (mine.shape, own_dtype) == (stocks.shape, dtype), name
        known, info = truth.isfinite(), torch.finfo(dtype)
        if name.startswith("output"):
            assert not mine[~known].isfinite().any(), f"{name} hides a value that is not finite"
        floor = ROUNDINGS * info.eps * max(_largest(truth[known]), info.smallest_normal)
        distances[name] = (*(_largest((t - truth)[known]) for t in (mine, stocks)), floor)
    return distances


def _largest(values):
    return float(values.abs().nan_to_num(math.inf, math.inf).max()) if values.numel() else 0.0


def _results(module, args, keywords, seed, autocast=None, exactly=False, device="cpu"):
    """Each output and gradient by name, in fp64 and with the dtype that it had."""
    module = copy.deepcopy(module).to(device, torch.float64 if exactly else None)

    def prepared(tensor):
        if tensor.is_floating_point():
            return tensor.detach().to(device, torch.float64 if exactly else None).requires_grad_()
        is_index = tensor.dim() == 2 and len(tensor) == 2 and tensor.dtype == torch.int64
        return tensor.to(device, torch.float64 if exactly and not is_index else None)

    args = _each(args, prepared)
    inputs = {f"argument {i}": t for i, t in enumerate(_tensors(args)) if t.requires_grad}
    inputs = {f"the gradient of {n}": t for n, t in (*inputs.items(), *module.named_parameters())}
    with torch.autocast(torch.device(device).type, autocast) if autocast else nullcontext():
        outputs = leaves_of(module(*args, **keywords))
    named = {f"output {i}": t for i, t in enumerate(outputs)} | inputs
    generator = torch.Generator().manual_seed(seed)
    upstream = [(torch.randn(t.shape, generator=generator) * 8).round().to(t) / 8 for t in outputs]
    grads = torch.autograd.grad(outputs, [*inputs.values()], upstream, materialize_grads=True)
    values = [t.detach().cpu().double() for t in (*outputs, *grads)]
    return {name: (v, t.dtype) for (name, t), v in zip(named.items(), values, strict=True)}


def _nudged(tensor, generator, dtype=None):
    if not tensor.is_floating_point():
        return tensor
    steps = torch.randint(-4, 5, tensor.shape, generator=generator)
    factors = 1 + steps.double() * torch.finfo(dtype or tensor.dtype).eps
    return (tensor.double() * factors).to(tensor)


def _each(value, change):
    if isinstance(value, (tuple, list)):
        return tuple(_each(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def _tensors(value):
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []
