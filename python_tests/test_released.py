"""What a release wrote still opens, and gives the results that the release gave."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import nasc_kernels as nk
from nasc_kernels.bench.commands import results
from nasc_kernels.bench.harness import report
from nasc_kernels.runtime.nested import found_in
from nasc_kernels.train import cli, load_dataset, load_model
from python_tests.fixtures import write
from python_tests.support import assert_accurate, running

V1 = Path(__file__).with_name("fixtures") / "v1"
EXPECTED = torch.load(V1 / "expected.pt")
X, EDGES = EXPECTED["inputs"]


def test_the_schemas_that_saved_programs_name():
    assert write.schemas() == (V1 / "schemas.txt").read_text().splitlines()


def test_pickled_models_and_their_state_dicts():
    stored, new = torch.load(V1 / "models.pt", weights_only=False), write.models()
    assert stored.keys() == new.keys()
    for name, model in stored.items():
        new[name].load_state_dict(model.state_dict())
        for each in (model, new[name].eval()):
            with running("cpu"):
                assert_accurate(write.results(each, X, EDGES), EXPECTED[name])


def test_pickles_of_fused_layers_without_a_twin():
    stored = torch.load(V1.with_name("v2") / "layers.pt", weights_only=False)
    assert len(stored["layers"]) == 4
    for name, layer in stored["layers"].items():
        with running("cpu"):
            assert_accurate(write.results(layer, *stored["inputs"]), stored["results"][name])
        assert_accurate(write.results(nk.unfuse(layer), *stored["inputs"]), stored["results"][name])


def test_an_exported_program_on_another_graph():
    program = torch.export.load(V1 / "layers.pt2")
    called = {node.target.name() for node in program.graph.nodes if hasattr(node.target, "name")}
    assert {f"nasc_kernels::{name}" for name in write.OPS} <= called
    with running("cpu"):
        found = write.results(program.module(), *EXPECTED["other inputs"])
    assert_accurate(found, EXPECTED["other"])


def test_a_graph_loads_as_a_safe_global():
    with torch.serialization.safe_globals([nk.Graph]):
        graph = torch.load(V1 / "graph.pt")
    assert (graph.num_sources, graph.num_targets) == (12, 14)
    assert torch.equal(graph.edge_index, EDGES)


def test_sparse_features_a_sampler_and_its_blocks():
    stored = torch.load(V1 / "objects.pt", weights_only=False)
    model = torch.load(V1 / "models.pt", weights_only=False)["NASC"]
    assert_accurate([model(stored["features"], EDGES)], EXPECTED["NASC"][:1])
    for conv in model.convs:
        conv.normalize = False
    for blocks in (stored["blocks"], stored["sampler"].sample(torch.arange(3), [-1, -1])):
        out = model(X[blocks.nodes], blocks.graphs, blocks.weights)
        assert_accurate([out], [EXPECTED["NASC"][0][:3]])


def test_a_checkpoint_predicts_and_resumes_to_its_result_file(tmp_path, monkeypatch):
    data = load_dataset("generated")
    out = load_model(V1 / "model.pt")(data.x, data.edge_index)
    assert_accurate([out[:20]], [EXPECTED["checkpoint"]])
    monkeypatch.chdir(tmp_path)
    shutil.copy(V1 / "model.pt", "model.pt")
    assert cli.main(["--checkpoint", "model.pt", "--resume", "--json", "train.json"]) == 0
    old, new = (json.loads((folder / "train.json").read_text()) for folder in (V1, tmp_path))
    assert old.keys() <= new.keys() and old["settings"].items() <= new["settings"].items()
    assert new["test_mean"] == pytest.approx(old["test_mean"])


def test_a_benchmark_result_gives_its_tables():
    table = results.tables(report.load(V1 / "layers.json"))[0]
    assert table.rows[0][:4] == ["spmm", "fused", "0.12", "1.00×"]


def test_an_old_fdgatii_layer_still_has_pygs_path():
    stored = torch.load(Path(__file__).parent / "fixtures/v1/models.pt", weights_only=False)
    layers = [
        layer
        for model in found_in(stored, torch.nn.Module)
        for layer in model.modules()
        if isinstance(layer, nk.nn.FDGATIIConv)
    ]
    assert layers
    for layer in layers:
        assert "edge_attr" in layer.inspector.get_param_names("edge_update")
        x, edges = torch.randn(5, layer.channels), torch.randint(5, (2, 9))
        expected = layer.eval()(x, x, edges)
        with layer.register_message_forward_hook(lambda *_: None):
            torch.testing.assert_close(layer(x, x, edges), expected)
