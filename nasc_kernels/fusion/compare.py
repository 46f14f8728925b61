"""`compare`: a user's own model, stock beside fused."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from nasc_kernels.capture.session import wants_recompute
from nasc_kernels.fusion import suggestions
from nasc_kernels.fusion.agreement import ALLOWED_FACTOR, Distances, agreement
from nasc_kernels.fusion.replica import reachable
from nasc_kernels.fusion.run import Call, Results, Run, forked_generators
from nasc_kernels.fusion.swap import Choices, chosen_modules, is_fused
from nasc_kernels.nn import WithNASC
from nasc_kernels.runtime.compat import as_listener
from nasc_kernels.runtime.measure import peak_memory
from nasc_kernels.runtime.records import Explanation, Way, record_calls
from nasc_kernels.runtime.timing import in_turns, timed

_MIN_REPEATS, _MAX_REPEATS, _BUDGET_SECONDS = 3, 20, 2.0
_VERDICTS = {
    True: "the difference is rounding",
    False: f"A FAULT, not rounding: fused is over {ALLOWED_FACTOR} times as far from fp64 as "
    "stock. Leave the layer out with fuse(model, exclude=...), and please report it",
    None: "whether the difference is rounding cannot be told",
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. Print it for a table.

    Attributes:
        output_difference: The largest absolute difference in any output.
        gradient_difference: The same over the gradients of parameters and inputs, relative to
            the largest stock gradient.
        stock_seconds, fused_seconds: The median time of forward plus backward.
        stock_bytes, fused_bytes: The peak memory of forward plus backward.
        fused: The number of calls in the forward pass of a training step that ran on a kernel.
        fallbacks: For each layer with a call that did not, its name in the model and the reason.
        layers: For each message-passing layer that was called, its name and its calls on a kernel.
        from_fp64: How far stock and fused are from stock in fp64, if they differ and that runs.
        is_rounding: Whether any difference is mere rounding, or None if that cannot be told.
        notes: Whatever could not be measured in the usual way, with the reason.
        programs: For each module with an edge program, its name and what that program got.
        suggestions: The options of `fuse` that would help.
    """

    output_difference: float
    gradient_difference: float
    stock_seconds: float
    fused_seconds: float
    stock_bytes: int
    fused_bytes: int
    fused: int
    fallbacks: dict[str, str]
    layers: dict[str, int] = field(default_factory=dict)
    from_fp64: Distances | None = None
    is_rounding: bool | None = None
    notes: list[str] = field(default_factory=list)
    programs: dict[str, Explanation] = field(default_factory=dict)
    suggestions: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        rows = (
            ("time, ms", self.stock_seconds * 1e3, self.fused_seconds * 1e3),
            ("peak memory, MB", self.stock_bytes / 1e6, self.fused_bytes / 1e6),
        )
        lines = [f"{'':<20}{'stock':>10}{'fused':>10}{'ratio':>8}"]
        lines += [
            f"{name:<20}{stock:>10.2f}{fused:>10.2f}{stock / max(fused, 1e-12):>7.1f}x"
            for name, stock, fused in rows
        ]
        if far := self.from_fp64:
            for name, (stock, fused) in {"outputs": far[:2], "gradients": far[2:]}.items():
                lines.append(f"{name + ' from fp64':<20}{stock:>10.1e}{fused:>10.1e}")
        lines.append(
            f"largest difference: {self.output_difference:.1e} in outputs, "
            f"{self.gradient_difference:.1e} in gradients (relative)"
        )
        if self.output_difference or self.gradient_difference:
            lines.append(_VERDICTS[self.is_rounding])
        lines += [*(f"note: {note}" for note in self.notes), f"calls on a kernel: {self.fused}"]
        for name in self.layers | self.fallbacks:
            program = self.programs.get(name)
            got = (
                f" ({program})"
                if program and (program.rewrites or Way.BLOCKS in program.ways)
                else ""
            )
            if name in self.fallbacks:
                state = "partly fused" if self.layers.get(name) or got else "not fused"
                lines.append(f"{state}: {name}{got}: {self.fallbacks[name]}")
            else:
                lines.append(f"fused: {name}{got}")
        return "\n".join([*lines, *(f"suggestion: {each}" for each in self.suggestions)])


def compare(
    model: torch.nn.Module,
    *inputs: Any,
    include: Choices = (),
    recompute: bool = False,
    **keywords: Any,
) -> Comparison:
    """Run `model(*inputs, **keywords)` stock and fused, and report agreement, time and memory.

    It works on copies, so the model, the inputs and the random generators stay as they were.
    Time, memory and routes are those of a training step in the model's own mode. Agreement is
    measured in evaluation mode, because the two draw different dropout masks. A model that gives
    some of its gradients only in training mode is compared in that, with the layers' dropout off.
    NASC's and FDGATII's layers take PyG's message passing in the stock run. `include` and
    `recompute` are passed to `fuse`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    chosen = set(chosen_modules(model, "include", include))
    names = [name for name, each in model.named_modules() if each in chosen or is_fused(each)]
    call = Call(inputs, keywords, tuple(names), recompute)
    tensors = [each for each in reachable((model, call)) if isinstance(each, Tensor)]
    gpus = list(dict.fromkeys(t.device for t in tensors if t.is_cuda))
    device = gpus[0] if gpus else torch.device("cpu")
    with forked_generators(gpus), torch.inference_mode(False), torch.enable_grad():
        stock = Run(model, call, "stock")
        backward = stock.prepared()().no_backward is None
        if any(map(torch.nn.parameter.is_lazy, tensors)):  # All copies need the same weights.
            first = Run(model, call, "fused")
            first.prepared(backward=False)()
            model = first.model
        fused = Run(model, call, "fused")
        fused.prepared(backward)()
        steps = [partial(run.prepared, backward) for run in (stock, fused)]
        seconds = _median_seconds(steps, device)
        memory = [peak_memory(prepare(), device) for prepare in steps]
        calls, fallbacks, layers, programs = _routes(fused)
        is_frugal = any(map(wants_recompute, fused.model.modules()))
        advice = [] if is_frugal else suggestions.for_memory(list(programs.values()))
        advice += suggestions.for_plain_modules(stock.model, stock.prepared(False), set(names))
        del stock, fused, steps
        found = agreement(model, call, gpus, memory[0])
    return Comparison(
        stock_seconds=seconds[0],
        fused_seconds=seconds[1],
        stock_bytes=memory[0],
        fused_bytes=memory[1],
        fused=calls,
        fallbacks=fallbacks,
        layers=layers,
        programs=programs,
        suggestions=advice,
        **vars(found),
    )


def _routes(run: Run) -> tuple[int, dict[str, str], dict[str, int], dict[str, Explanation]]:
    """Run forward as in training, and note what each message-passing layer ran on."""
    fallbacks: dict[str, str] = {}
    layers: dict[str, int] = {}
    programs: dict[str, Explanation] = {}
    starts: list[tuple[int, int, int]] = []

    @torch.compiler.disable
    def before(*_: Any) -> None:
        starts.append((record.fused, len(record.fallbacks), len(record.programs)))

    @torch.compiler.disable
    def after(name: str, layer: torch.nn.Module, *_: Any) -> None:
        fused, fallen, explained = starts.pop()
        if len(record.programs) > explained:
            programs[name] = record.programs[-1]
        layers[name] = layers.get(name, 0) + record.fused - fused
        if len(record.fallbacks) > fallen:
            fallbacks[name] = record.fallbacks[fallen]
        elif record.fused == fused and name not in programs:
            fallbacks[name] = f"{type(layer).__name__} passes no messages through propagate"

    # `WithNASC` speaks for the layer inside it.
    inner = {each.conv for each in run.model.modules() if isinstance(each, WithNASC)}
    for name, layer in run.model.named_modules():
        if (isinstance(layer, MessagePassing) or is_fused(layer)) and layer not in inner:
            layer.register_forward_pre_hook(as_listener(before))
            layer.register_forward_hook(as_listener(partial(after, name or "model")))
    forward = run.prepared(backward=False)
    with record_calls() as record:
        forward()
    if record.fallbacks and not fallbacks:  # The model calls its layers past their hooks.
        fallbacks["model"] = record.fallbacks[0]
    return record.fused, fallbacks, layers, programs


def _median_seconds(
    steps: Sequence[Callable[[], Callable[[], Results]]], device: torch.device
) -> list[float]:
    def seconds(prepare: Callable[[], Callable[[], Results]]) -> float:
        return timed(prepare(), device)[1]

    timers = {place: partial(seconds, prepare) for place, prepare in enumerate(steps)}
    times = in_turns(timers, _BUDGET_SECONDS / len(steps), _MIN_REPEATS, _MAX_REPEATS)
    return [statistics.median(samples) for samples in times.values()]
