"""Each example learns its task on the kernels, and learns it through the edges."""

import importlib
from pathlib import Path

import pytest

import nasc_kernels as nk

EXAMPLES = Path(__file__).parents[1] / "examples"

# The least score with the edges, and the most without them.
BOUNDS = {
    "dgl_blocks": (0.85, 0.62),
    "forces": (0.95, 0.1),
    "graphgps": (0.95, 0.65),
    "link_prediction": (0.66, 0.6),
    "mesh_simulator": (0.7, 0.1),
    "own_layer": (0.85, 0.62),
    "own_message": (0.85, 0.62),
    "plot_alpha": (0.85, 0.62),
}


@pytest.fixture(params=sorted(path.stem for path in EXAMPLES.glob("*.py")))
def name(request):
    return request.param


@pytest.fixture
def main(name, monkeypatch, tmp_path, by_size):
    if name == "dgl_blocks":
        pytest.importorskip("dgl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module(name).main


@pytest.mark.sampled(at_most=4)
def test_example_learns_on_the_kernels(name, main):
    with nk.record_calls() as calls:
        score = main()
    if name == "mesh_simulator":  # Its edges' network is rewritten, and torch runs the result.
        assert calls.programs and all(program.rewrites for program in calls.programs)
    else:
        assert calls.fused and not calls.fallbacks
    assert score > BOUNDS[name][0]


@pytest.mark.thorough
def test_example_does_not_learn_without_the_edges(name, main):
    assert main(use_edges=False) < BOUNDS[name][1]
