"""The benchmarks build what users build, and say what makes a ratio."""

import copy

import pytest
import torch

from nasc_kernels.backends.cpu.product import OWN_PRODUCT
from nasc_kernels.bench.cases import swapped, zoo
from nasc_kernels.bench.cases.case import Shape
from nasc_kernels.bench.cases.graphs import generate
from nasc_kernels.bench.cli import main
from nasc_kernels.bench.commands import coverage_tables, small_tables, steps
from nasc_kernels.bench.harness import contest, report
from nasc_kernels.bench.harness.own_product import with_torchs_product

CPU, GRAPH = torch.device("cpu"), generate("40x6")

# One layer for each kind of argument or result.
SAMPLE = "DNAConv GCN2Conv GINEConv HGTConv MyConv PNAConv PointNetConv RGCNConv WLConv"
RECIPES = [
    name if name in SAMPLE.split() else pytest.param(name, marks=pytest.mark.slow)
    for name in (*zoo.names(), zoo.OWN_LAYER)
]


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_runs_and_agrees_with_stock(name):
    row = swapped.measure(name, GRAPH, Shape(CPU, channels=16), 1e-4, weighs=False)
    assert row["contenders"]["fused"]["agrees"] and row["contenders"]["PyG"]["seconds"] > 0


@pytest.mark.parametrize("name", ["EdgeConv", "PointNetConv", "PPFConv", "GINConv", "GINEConv"])
def test_a_layers_network_has_more_than_one_linear_map(name):
    assert sum(p.dim() == 2 for p in zoo.make_layer(name, 8).parameters()) >= 2


@pytest.mark.parametrize("name", ["GCN", pytest.param("GATv2", marks=pytest.mark.slow)])
def test_stock_pyg_compiles_whole_and_computes_the_same(name):
    model, x = steps.MODELS[name](8, 8, 2), torch.randn(40, 8)
    edge_index = torch.cat([GRAPH.edge_index, torch.tensor([[3], [3]])], 1)
    before = copy.deepcopy(model)(x, edge_index)
    trial, edges = steps._for_the_compiler(steps.Trial(model, False, x, edge_index))
    torch.compiler.reset()
    compiled = torch.compile(trial.model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, *edges), before)
    torch.testing.assert_close(model(x, edge_index), before)


def test_the_second_fused_contender_runs_with_our_product_off(monkeypatch):
    seen = []
    fused = contest.Entry(True, lambda: seen.append(OWN_PRODUCT.is_on))
    monkeypatch.setattr(OWN_PRODUCT, "is_on", False)
    assert with_torchs_product(fused, CPU) is None
    OWN_PRODUCT.is_on = True
    assert with_torchs_product(fused, CPU, rows=25) is None and with_torchs_product(fused, CPU)
    assert seen == [False] and OWN_PRODUCT.is_on


def test_tables_show_the_products_share_where_it_was_measured():
    records = {"PyG": {"seconds": 6, "peak_bytes": 1}, "fused": {"seconds": 2, "peak_bytes": 2}}
    plain = {"graph": GRAPH.describe(), "channels": 8, "kernel_calls": 1, "reason": None}
    plain["contenders"] = records
    both = plain | {report.TORCHS_PRODUCT: {"seconds": 3}}
    for row, last in ((plain, "3.00×"), (both, "1.50×")):
        (table,) = coverage_tables.tables([{"layer": "a", "large": row, "small": plain}])
        assert table.rows[0][-1] == last and len(table.header) == len(table.rows[0])
    rows = [both | {"layer": "a", "case": "b"}, plain | {"layer": "a", "case": "c"}]
    rows[1]["kernel_calls"] = 0
    assert [table.rows[0][1:] for table in small_tables.tables(rows)] == [
        ["3.00×", "3.00× †"],
        ["2.00×", "3.00× †"],
        ["0.50×", "0.50× †"],
    ]


def test_small_measures_every_case_in_time_and_memory(tmp_path, capsys):
    path = tmp_path / "small.json"
    assert main(f"small --quick --layers MyConv --budget 0.001 --json {path}".split()) == 0
    rows = report.load(path)["rows"]
    assert rows[0]["graph"]["nodes"] == 25 and {1, 3} < {row["channels"] for row in rows}
    assert rows[-1]["graph"]["edges"] < rows[-1]["graph"]["nodes"]
    assert all(r["seconds"] and r["peak_bytes"] for row in rows for r in row["contenders"].values())
    assert "peak memory" in capsys.readouterr().out
