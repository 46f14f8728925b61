"""The cases of `nasc-bench` under pytest-benchmark, for comparing two commits.

pytest bench -k fused --benchmark-autosave
pytest bench -k fused --benchmark-compare
"""

from pathlib import Path
from typing import Any

import pytest
import torch

from nasc_kernels.bench.cases.case import Shape
from nasc_kernels.bench.cases.cases import LAYERS, make_case
from nasc_kernels.bench.cases.graphs import Workload, molecules
from nasc_kernels.bench.cases.sources import find_graph
from nasc_kernels.bench.commands.layers import enter
from nasc_kernels.runtime.timing import timed

_PAIRS = [
    (layer, name)
    for layer in LAYERS
    for name in make_case(layer, molecules(1), Shape(torch.device("cpu"))).contenders
]


@pytest.fixture(scope="module")
def graph(pytestconfig: pytest.Config) -> Workload:
    return find_graph(pytestconfig.getoption("graph"), Path(pytestconfig.getoption("root")))


@pytest.mark.parametrize(("layer", "name"), _PAIRS)
def test_forward_and_backward(
    benchmark: Any, pytestconfig: pytest.Config, graph: Workload, layer: str, name: str
) -> None:
    device = torch.device(pytestconfig.getoption("device"))
    case = make_case(layer, graph, Shape(device, getattr(torch, pytestconfig.getoption("dtype"))))
    torch.compiler.reset()
    entry = enter(case, {name, case.cheapest_baseline})[name]
    if entry.step is None:
        pytest.skip(entry.record["failure"])
    benchmark.group = f"{layer} on {graph.name}"
    benchmark.extra_info.update(entry.record)
    benchmark(timed, entry.step, device)
