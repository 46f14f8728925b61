import sys

import pytest
import torch

import nasc_kernels as nk
from nasc_kernels.bench.cases import cases
from nasc_kernels.bench.cases.case import CONTENDERS, CSR, DGL, EAGER, FUSED, PYG, Shape
from nasc_kernels.bench.cases.cases import make_case
from nasc_kernels.bench.cases.graphs import Workload, generate
from nasc_kernels.bench.commands import layer_tables, layers
from nasc_kernels.bench.commands.layers import enter, measure
from nasc_kernels.bench.harness.contest import BenchmarkError, Entry, compare

SHAPE = Shape(torch.device("cpu"), channels=32)
GRAPH = generate("300x10")
# One direction of most edges, and some loops: a missed transpose or a doubled loop shows here.
DIRECTED = Workload(
    "directed", torch.cat([GRAPH.edge_index[:, ::2], torch.arange(9).repeat(2, 1)], dim=1), 300
)


def text(rows):
    return "\n".join(table.text() for table in layer_tables.tables(rows))


def assert_agreement(layer, contenders):
    for name, entry in enter(make_case(layer, DIRECTED, SHAPE), contenders).items():
        if "not installed" not in entry.record.get("failure", ""):
            assert entry.record.get("output_error", 1) < 1e-5, (name, entry.record)
            assert entry.record["gradient_error"] < 1e-4, name


@pytest.mark.parametrize("layer", cases.LAYERS)
def test_eager_contenders_compute_the_same_function(layer):
    assert_agreement(layer, EAGER)


@pytest.mark.slow
@pytest.mark.parametrize("layer", cases.LAYERS)
def test_compiled_contenders_compute_the_same_function(layer):
    torch.compiler.reset()
    assert_agreement(layer, CONTENDERS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer", ["GATv2Conv", "NASCConv"])
def test_half_precision_is_compared_with_fp32(layer, dtype):
    case = make_case(layer, GRAPH, Shape(SHAPE.device, dtype, 32))
    for entry in enter(case, [FUSED, case.cheapest_baseline]).values():
        assert 0 < entry.record["output_error"] < 2 * torch.finfo(dtype).eps


def test_dropout_is_on_again_after_the_comparison():
    step = enter(make_case("NASCConv-dropout", GRAPH, SHAPE), [FUSED, CSR])[FUSED].step
    assert not torch.equal(step()[0], step()[0])


@pytest.mark.parametrize("layer", ["NASCConv", "residual"])
def test_the_headlines_nasc_has_no_dropout(layer):
    for entry in enter(make_case(layer, GRAPH, SHAPE), [FUSED, PYG]).values():
        assert torch.equal(entry.step()[0], entry.step()[0])


def spoil(case, name, change):
    prepare = case.contenders[name]
    case.contenders[name] = lambda: lambda x: prepare()(change(x))


@pytest.mark.parametrize(
    "change",
    [lambda x: 1.01 * x, lambda x: 2 * x.detach() - x, lambda x: x * torch.nan],
    ids=["output", "gradient", "nan"],
)
def test_a_wrong_fused_result_ends_the_run_but_a_wrong_baseline_is_marked(change):
    case = make_case("GCNConv", GRAPH, SHAPE)
    spoil(case, CSR, change)
    entry = enter(case, [FUSED, PYG, CSR])[CSR]
    assert entry.record["agrees"] is False and entry.step is not None
    spoil(case, FUSED, change)
    with pytest.raises(BenchmarkError, match="GCNConv on 300x10: the fused result differs"):
        enter(case, [FUSED, PYG])


def test_in_half_precision_the_best_baseline_sets_the_limit():
    def judge(entry, gradient, baselines=()):
        found = [torch.ones(4).bfloat16(), torch.full((4,), gradient).bfloat16()]
        compare("case", entry, found, [torch.ones(4)] * 2, baselines)
        return entry

    baselines = [judge(Entry(False), 1.25), judge(Entry(False), 3.0)]
    assert judge(Entry(True), 1.375, baselines).record["agrees"]
    with pytest.raises(BenchmarkError, match="differs"):
        judge(Entry(True), 1.75, baselines)


def test_a_fallback_is_never_timed_as_fused():
    with nk.use_backend("reference"), pytest.raises(BenchmarkError, match="not run on a fused"):
        enter(make_case("GCNConv", GRAPH, SHAPE), [FUSED, PYG])


def test_a_row_has_memory_and_a_floor():
    (row,) = measure(["GATv2Conv"], GRAPH, SHAPE, [FUSED, PYG], budget=0.001)
    fused, stock = row["contenders"][FUSED], row["contenders"][PYG]
    assert 3 <= fused["saved_tensors"] < 4 < 20 < stock["saved_tensors"]
    assert 300 * 32 * 4 < fused["peak_bytes"] < stock["peak_bytes"]
    assert row["floor"]["gathered_bytes"] == 4 * GRAPH.num_edges * 32 * 4
    assert row["floor"]["seconds"] >= row["floor"]["product_seconds"] > 0


def test_contenders_that_cannot_run_are_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    monkeypatch.setattr(cases.unfused, "csr_product", lambda *args: torch.empty(2**58))
    (row,) = measure(["GCNConv"], GRAPH, SHAPE, EAGER, budget=0.001)
    assert row["contenders"][CSR] == {"failure": "out of memory"}
    assert row["contenders"][DGL] == {"failure": "dgl is not installed"}
    assert layer_tables.best_unfused(row)[0] == PYG
    assert "out of memory" in text([row])
    assert "Not run: DGL (dgl is not installed), for GCNConv." in text([row])


def test_ratios_are_against_the_fastest_and_the_leanest():
    def row(layer, **seconds_and_bytes):
        records = {
            name: {"seconds": seconds, "peak_bytes": peak}
            for name, (seconds, peak) in seconds_and_bytes.items()
        }
        floor = {"seconds": 0.5}
        return {"layer": layer, "graph": GRAPH.describe(), "contenders": records, "floor": floor}

    nasc = row("NASCConv", fused=(1.1, 10), PyG=(22, 90), CSR=(3.3, 60), DGL=(5, 40))
    residual = row("residual", fused=(1, 10), CSR=(2.2, 40))
    summary = layer_tables.summary([nasc]).rows[0]
    assert summary[2:] == ["CSR", "3,300", "1,100", "3.00×", "20.0×", "4.00×", "2.20×"]
    assert [line[1:] for line in layer_tables.overhead([nasc, residual]).rows] == [
        ["NASCConv, unfused", "unfused", "+50.0%", "+50.0%"],
        ["NASCConv, fused", "fused", "+10.0%", "+0.0%"],
        ["NASCConv, fused", "unfused", "-50.0%", "-75.0%"],
    ]


def test_a_rounded_baseline_is_never_the_reference(monkeypatch):
    checked, real = [], layers._in_full_precision

    def only_small(case):
        checked.append(case.graph.name)
        return None if case.graph.name == "300x8" else real(case)

    monkeypatch.setattr(layers, "_in_full_precision", only_small)
    case = make_case("GCNConv", generate("300x8"), Shape(torch.device("cpu"), torch.bfloat16))
    entries = enter(case, [FUSED, PYG])
    assert checked == ["300x8", "8 molecules"] and entries[FUSED].step is not None
    assert not any("agrees" in entry.record for entry in entries.values())
