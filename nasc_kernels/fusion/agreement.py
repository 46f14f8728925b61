"""How far a fused model's results are from stock's, and whether that is rounding or a fault."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from nasc_kernels.fusion.run import (
    Call,
    Kind,
    Results,
    Run,
    first_words,
    forked_generators,
    generator_states,
    without_autocast,
)
from nasc_kernels.fusion.swap import FUSED_TWIN, OWN_LAYERS

ALLOWED_FACTOR = 4  # Fused may be this many times as far from fp64 as stock is.

_ROUNDING = 1e-5  # Stock may be exact by luck, so in fp32 this much always passes.
_NUDGE, _NUDGES = 1e-3, 2
_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_DROPOUTS = (torch.nn.Dropout, *FUSED_TWIN, *OWN_LAYERS)


class Distances(NamedTuple):
    """The largest errors against stock PyG in fp64, relative to the largest value."""

    stock_outputs: float
    fused_outputs: float
    stock_gradients: float
    fused_gradients: float


@dataclass
class Agreement:
    """The fields of this name in `Comparison`."""

    output_difference: float
    gradient_difference: float
    from_fp64: Distances | None = None
    is_rounding: bool | None = None
    notes: list[str] = field(default_factory=list)


class _Trial(NamedTuple):
    results: Results
    drawn: bytes


@dataclass
class _Trials:
    """Steps that each start from the same state and the same random numbers."""

    model: Module
    call: Call
    gpus: list[torch.device]
    training: bool = False
    backward: bool = True

    def take(self, kind: Kind, nudges: int = 0) -> _Trial:
        with forked_generators(self.gpus), warnings.catch_warnings(action="ignore"):
            run = Run(self.model, self.call, kind)
            run.model.train(self.training)
            for module in run.model.modules():  # The kernels draw other masks than torch does.
                module.training = module.training and not isinstance(module, _DROPOUTS)
            if nudges:
                _nudge(run.model, nudges)
            step = run.prepared(self.backward)
            with _in_fp64() if kind == "fp64" else nullcontext():
                return _Trial(step(), generator_states(self.gpus))


def agreement(model: Module, call: Call, gpus: list[torch.device], stock_bytes: int) -> Agreement:
    trials = _Trials(model, call, gpus)
    stock = _first_trial(trials)
    trials.backward = stock.results.no_backward is None
    fused = trials.take("fused")
    outputs = _gaps(fused.results.outputs, stock.results.outputs)
    found = Agreement(_largest(outputs), _errors(fused.results, stock.results)[1])
    if trials.training:
        found.notes.append("compared in training mode, since evaluation mode gives less")
    if not trials.backward:
        found.notes.append(f"no gradients, since stock has none: {stock.results.no_backward}")
    if not stock.results.outputs:
        found.notes.append("the model gave no numbers to compare")
    elif found.output_difference == found.gradient_difference == 0:
        found.is_rounding = True
    elif fused.drawn != stock.drawn:
        found.notes.append("stock and fused drew other random numbers, so they cannot agree")
    else:
        _judge(found, trials, stock, fused.results, stock_bytes)
    return found


def _first_trial(trials: _Trials) -> _Trial:
    """Stock in evaluation mode, or in training mode if only that runs or gives all gradients."""
    first: _Trial | None = None
    try:
        first = trials.take("stock")
        if first.results.differentiated == len(first.results.outputs):
            return first
    except Exception:
        if not any(module.training for module in trials.model.modules()):
            raise
    trials.training = True
    try:
        second = trials.take("stock")
        if first is None or second.results.differentiated > first.results.differentiated:
            return second
    except Exception:
        if first is None:
            raise
    trials.training = False
    return first


def _judge(found: Agreement, trials: _Trials, stock: _Trial, fused: Results, size: int) -> None:
    eps = _coarsest_eps(trials.model, stock.results)
    floor = max(eps, _ROUNDING) if eps > 1e-10 else 1e-10
    exact = "the model runs in fp64 already" if eps < 1e-10 else _exact(trials, stock, size)
    if isinstance(exact, str):
        found.notes.append(f"no distance from fp64: {exact}")
        if _largest(list(_errors(fused, stock.results))) <= floor:
            found.is_rounding = True
        return

    def passes(stock_error: float, fused_error: float) -> bool:
        allowed = max(ALLOWED_FACTOR * stock_error, floor)
        return fused_error <= allowed or not math.isfinite(stock_error)

    far = found.from_fp64 = _distances(stock.results, fused, exact)
    found.is_rounding = passes(*far[:2]) and passes(*far[2:])
    for nudges in range(1, _NUDGES + 1):
        if found.is_rounding or not passes(*far[:2]):
            return
        kinds: tuple[Kind, ...] = ("stock", "fused", "fp64")
        if passes(*_distances(*(trials.take(kind, nudges).results for kind in kinds))[2:]):
            found.is_rounding = True
            found.notes.append(
                "the gradients agree once the weights are moved slightly, so here rounding "
                "decided a tie, as at the kink of a ReLU or in a maximum"
            )


def _exact(trials: _Trials, stock: _Trial, stock_bytes: int) -> Results | str:
    """Stock's results in fp64, or why there are none."""
    if not trials.gpus and 2 * stock_bytes > psutil.virtual_memory().available:
        return "it would not fit in memory"
    try:
        exact = trials.take("fp64")
    except Exception as error:
        return f"the model does not run in it ({first_words(error)})"
    is_random = stock.drawn != generator_states(trials.gpus)
    if exact.drawn != stock.drawn or (is_random and trials.gpus):
        return "the model draws other random numbers in it"
    if [t.shape for t in exact.results.outputs] != [t.shape for t in stock.results.outputs]:
        return "the model's outputs have other shapes in it"
    return exact.results


def _coarsest_eps(model: Module, results: Results) -> float:
    dtypes = {t.dtype for t in (*model.parameters(), *results.outputs, *results.gradients)}
    dtypes |= {torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)}
    found = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point]
    return max(found, default=torch.finfo(torch.float32).eps)


def _nudge(model: Module, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.is_floating_point() and not torch.nn.parameter.is_lazy(parameter):
            factor = 1 + _NUDGE * torch.randn(parameter.shape, generator=generator)
            parameter.data.copy_(parameter.data.float() * factor.to(parameter.device))


def _distances(stock: Results, fused: Results, exact: Results) -> Distances:
    (stock_out, stock_grad), (fused_out, fused_grad) = _errors(stock, exact), _errors(fused, exact)
    return Distances(stock_out, fused_out, stock_grad, fused_grad)


def _errors(found: Results, right: Results) -> tuple[float, float]:
    """Each output has its own scale. Gradients share one, since some cancel to rounding noise."""
    gaps = zip(_gaps(found.outputs, right.outputs), map(_scale, right.outputs), strict=False)
    scale = _largest([_scale(gradient) for gradient in right.gradients]) or 1.0
    outputs = _largest([gap / (size or 1.0) for gap, size in gaps])
    return outputs, _largest(_gaps(found.gradients, right.gradients)) / scale


def _gaps(first: list[Tensor], second: list[Tensor]) -> list[float]:
    """The largest difference in each pair. An infinity or NaN that both have is none."""
    if [t.shape for t in first] != [t.shape for t in second]:
        return [math.inf]
    gaps = []
    for a, b in zip(map(_plain, first), map(_plain, second), strict=True):
        gap = (a - b).abs().masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)
        gaps.append(float(gap.max()) if gap.numel() else 0.0)
    return gaps


def _scale(tensor: Tensor) -> float:
    return float(_plain(tensor).nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return tensor if tensor.is_complex() else tensor.double()


def _largest(values: list[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values, default=0.0)


@contextmanager
def _in_fp64() -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with without_autocast(), _Widening():
            yield
    finally:
        torch.set_default_dtype(default)


class _Widening(TorchFunctionMode):
    """Turns a model's own casts into fp64, and draws the random numbers that fp32 would."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def wide(value: Any) -> Any:
            return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value

        kwargs = kwargs or {}
        if function in (torch.rand, torch.randn, torch.rand_like, torch.randn_like):
            return function(*args, **{"dtype": torch.float32} | kwargs).double()
        if function in (Tensor.float, Tensor.half, Tensor.bfloat16):
            function = Tensor.double
        return function(*map(wide, args), **{key: wide(value) for key, value in kwargs.items()})
