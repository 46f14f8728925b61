"""`compare`: a user's own model, stock beside fused."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data.data import BaseData
from torch_geometric.nn import MessagePassing

from nasc_kernels.fusion.swap import fuse, is_fused, unfuse
from nasc_kernels.graph import Graph
from nasc_kernels.runtime.measure import peak_memory
from nasc_kernels.runtime.records import record_calls

_MIN_REPEATS, _MAX_REPEATS, _BUDGET_SECONDS = 3, 20, 2.0


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. Print it for a table.

    Attributes:
        output_difference: The largest absolute difference in any output, in evaluation mode.
        gradient_difference: The same over the gradients of parameters and inputs, relative to
            the largest stock gradient.
        stock_seconds, fused_seconds: The median time of forward plus backward.
        stock_bytes, fused_bytes: The peak memory of forward plus backward.
        fused: The number of calls in one forward pass that ran on a kernel.
        fallbacks: For each layer with a call that did not, its name in the model and the reason.
        layers: For each message-passing layer that was called, its name and its calls on a kernel.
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

    def __repr__(self) -> str:
        rows = (
            ("time, ms", self.stock_seconds * 1e3, self.fused_seconds * 1e3),
            ("peak memory, MB", self.stock_bytes / 1e6, self.fused_bytes / 1e6),
        )
        lines = [f"{'':<16}{'stock':>10}{'fused':>10}{'ratio':>8}"]
        lines += [
            f"{name:<16}{stock:>10.2f}{fused:>10.2f}{stock / max(fused, 1e-12):>7.1f}x"
            for name, stock, fused in rows
        ]
        lines += [
            f"largest difference: {self.output_difference:.1e} in outputs, "
            f"{self.gradient_difference:.1e} in gradients (relative)",
            f"calls on a kernel: {self.fused}",
        ]
        for name in self.layers | self.fallbacks:
            if name in self.fallbacks:
                state = "partly fused" if self.layers.get(name) else "not fused"
                lines.append(f"{state}: {name}: {self.fallbacks[name]}")
            else:
                lines.append(f"fused: {name}")
        return "\n".join(lines)


def compare(model: torch.nn.Module, *inputs: Any, **keywords: Any) -> Comparison:
    """Run `model(*inputs, **keywords)` stock and fused, and report agreement, time and memory.

    It works on copies, so the model, its gradients and the random generator stay as they were.
    Agreement is measured in evaluation mode, because the two draw different dropout masks; time
    and memory in the model's own mode. NASC's and FDGATII's layers take PyG's message passing in
    the stock run.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    devices = {t.device for t in _tensors([list(model.parameters()), inputs, keywords])}
    gpus = [device for device in devices if device.type == "cuda"]
    device = gpus[0] if gpus else torch.device("cpu")
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        fused = _Run(fuse(copy.deepcopy(model)), inputs, keywords, lambda graph: graph)
        calls, fallbacks, layers = fused.survey()  # It also fills in lazy parameters.
        stock = _stock_run(fused.model, inputs, keywords)
        (stock_out, stock_grads), (fused_out, fused_grads) = stock.evaluate(), fused.evaluate()
        scale = _largest(iter(stock_grads)) or 1.0
        differences = _gap(stock_out, fused_out), _gap(stock_grads, fused_grads) / scale
        del stock_out, stock_grads, fused_out, fused_grads
        seconds = _median_seconds([stock.step, fused.step], device)
        memory = peak_memory(stock.step, device), peak_memory(fused.step, device)
    return Comparison(*differences, seconds[0], seconds[1], *memory, calls, fallbacks, layers)


class _Run:
    """A copy of the model with its inputs."""

    def __init__(
        self, model: torch.nn.Module, inputs: Any, keywords: Any, on_graph: Callable[[Graph], Any]
    ) -> None:
        self.model = model
        self.inputs = _rebuilt((inputs, keywords), on_graph)
        self.upstream: list[Tensor] | None = None

    def forward(self) -> list[Tensor]:
        inputs, keywords = _rebuilt(self.inputs, lambda graph: graph)
        return [t for t in _tensors(self.model(*inputs, **keywords)) if t.is_floating_point()]

    def step(self) -> tuple[list[Tensor], list[Tensor]]:
        outputs = self.forward()
        if not outputs:
            raise ValueError("the model returned no floating-point tensor to compare")
        roots = [output for output in outputs if output.requires_grad]
        if self.upstream is None or [t.shape for t in self.upstream] != [t.shape for t in roots]:
            generator = torch.Generator().manual_seed(0)
            self.upstream = [torch.randn(t.shape, generator=generator).to(t) for t in roots]
        leaves = [*self.model.parameters(), *_tensors(self.inputs)]
        leaves = [t for t in leaves if t.requires_grad and not torch.nn.parameter.is_lazy(t)]
        if not roots or not leaves:
            return outputs, []
        grads = torch.autograd.grad(roots, leaves, self.upstream, materialize_grads=True)
        return [output.detach() for output in outputs], list(grads)

    def evaluate(self) -> tuple[list[Tensor], list[Tensor]]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        with torch.random.fork_rng([]):
            result = self.step()
        for module, training in modes.items():
            module.training = training
        return result

    def survey(self) -> tuple[int, dict[str, str], dict[str, int]]:
        """Run forward once, and note what each message-passing layer ran on."""
        fallbacks: dict[str, str] = {}
        layers: dict[str, int] = {}
        starts: list[tuple[int, int]] = []
        with record_calls() as record, torch.no_grad():

            def before(*_: Any) -> None:
                starts.append((record.fused, len(record.fallbacks)))

            def after(name: str, layer: torch.nn.Module) -> None:
                fused, fallen = starts.pop()
                layers[name] = layers.get(name, 0) + record.fused - fused
                if len(record.fallbacks) > fallen:
                    fallbacks[name] = record.fallbacks[fallen]
                elif record.fused == fused:
                    fallbacks[name] = f"{type(layer).__name__} passes no messages through propagate"

            handles = []
            for name, layer in self.model.named_modules():
                if isinstance(layer, MessagePassing):
                    note = lambda layer, *_, name=name: after(name or "model", layer)  # noqa: E731
                    handles += [layer.register_forward_pre_hook(before)]
                    handles += [layer.register_forward_hook(note)]
            self.forward()
        for handle in handles:
            handle.remove()
        return record.fused, fallbacks, layers


def _stock_run(model: torch.nn.Module, inputs: Any, keywords: Any) -> _Run:
    blocks: list[Graph] = []

    def plain(graph: Graph) -> Graph | Tensor:
        if graph.num_sources == graph.num_targets:
            return graph.edge_index
        blocks.append(graph)
        return graph

    run = _Run(copy.deepcopy(model), inputs, keywords, plain)
    if not blocks:  # A tensor has no room for two sizes, so our layers must pass those on to PyG.
        unfuse(run.model)
    for layer in run.model.modules():
        if isinstance(layer, MessagePassing) and is_fused(layer):
            layer.register_propagate_forward_pre_hook(lambda *_: None)  # A hook means PyG's path.
    return run


def _rebuilt(value: Any, on_graph: Callable[[Graph], Any]) -> Any:
    """New containers around the same tensors, so that a model may assign to what it is given."""
    if isinstance(value, Graph):
        return on_graph(value)
    if type(value) is dict:
        return {key: _rebuilt(item, on_graph) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_rebuilt(item, on_graph) for item in value)
    return copy.copy(value) if isinstance(value, BaseData) else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, BaseData):
        value = value.to_dict()
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _largest(tensors: Iterator[Tensor]) -> float:
    """The largest magnitude; NaN if there is one."""
    maxima = [float(t.to_dense().abs().max()) for t in tensors if t.numel()]
    return float(torch.tensor([0.0, *maxima], dtype=torch.float64).max())


def _gap(first: list[Tensor], second: list[Tensor]) -> float:
    return _largest(
        a.to_dense().detach() - b.to_dense().detach() for a, b in zip(first, second, strict=True)
    )


def _median_seconds(calls: list[Callable[[], object]], device: torch.device) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    while len(times[0]) < _MIN_REPEATS or (
        len(times[0]) < _MAX_REPEATS and sum(map(sum, times)) < _BUDGET_SECONDS
    ):
        for call, samples in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]
