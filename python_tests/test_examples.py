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


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example_learns_through_the_edges(name, monkeypatch, tmp_path, by_size):
    if name == "dgl_blocks":
        pytest.importorskip("dgl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    main = importlib.import_module(name).main
    with nk.record_calls() as calls:
        score = main()
    if name == "mesh_simulator":  # Its edges' network is rewritten, and torch runs the result.
        assert calls.programs and all(program.rewrites for program in calls.programs)
    else:
        assert calls.fused and not calls.fallbacks
    assert score > BOUNDS[name][0]
    assert main(use_edges=False) < BOUNDS[name][1]
