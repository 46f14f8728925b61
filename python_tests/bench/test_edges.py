"""`nasc-bench edges`, the search for the largest mesh, and the GPU run's check of the cases."""

import pytest
import torch

import nasc_kernels as nk
from bench.gpu import edge_parity
from nasc_kernels.backends.cpu.product import OWN_PRODUCT
from nasc_kernels.bench.cases import published
from nasc_kernels.bench.cli import main
from nasc_kernels.bench.commands import edge_tables, edges, largest_mesh
from nasc_kernels.bench.harness import report
from nasc_kernels.runtime.measure import memory_use

TINY = ["edges", "--quick", "--budget", "0.001", "--cases"]


@pytest.fixture
def wrong_fuse(monkeypatch):
    def fuse(model, right=nk.fuse, **options):
        model.edge_mlp[-1].weight.data *= 1.01
        return right(model, **options)

    monkeypatch.setattr(nk, "fuse", fuse)


def rows_of(tmp_path, *words):
    assert main([*TINY, *words, "--json", str(tmp_path / "a.json")]) == 0
    return report.load(tmp_path / "a.json")["rows"]


def test_contenders_are_compared_timed_and_weighed_without_our_product(tmp_path, monkeypatch):
    def race(*args, real=edges.race):
        assert not OWN_PRODUCT.is_on
        real(*args)

    monkeypatch.setattr(OWN_PRODUCT, "is_on", True)
    monkeypatch.setattr(edges, "race", race)
    (row,) = rows_of(tmp_path, "mesh", "--copies", "2")
    assert OWN_PRODUCT.is_on and row["edges"] == 960
    stock, checkpointed, fused = records = row["contenders"].values()
    assert all(record["agrees"] and record["seconds"] > 0 for record in records)
    assert fused["rewrites"] and fused["kept_bytes"] < stock["kept_bytes"] < stock["peak_bytes"]
    assert checkpointed["kept_bytes"] == pytest.approx(4 * 24 * (80 + 960), abs=10_000)


def test_a_contender_that_cannot_run_is_shown_as_such(tmp_path, capsys):
    (row,) = rows_of(tmp_path, "schnet-recompute", "--against", "compiled")
    assert row["contenders"]["fused"]["agrees"]
    assert "no second derivatives" in capsys.readouterr().out


def test_a_group_stands_for_its_cases():
    assert published.named(["mesh", "kernels", "rgcn"]) == ["mesh", *published.KERNEL_CASES]


def test_a_wrong_result_ends_the_run(wrong_fuse, capsys):
    assert main([*TINY, "mesh"]) == 1
    assert "mesh: the fused result differs" in capsys.readouterr().err


def test_the_tables_give_ratios_to_stock_and_say_what_was_not_fused():
    stock = {"seconds": 3, "kept_bytes": 2**22, "peak_bytes": 2**23, "agrees": True}
    fused = {"seconds": 2, "kept_bytes": 2**20, "peak_bytes": 2**22, "agrees": True}
    fused |= {"fused_calls": 0, "rewrites": [], "fallbacks": ["a hook"]}
    records = {"stock": stock, "fused": fused}
    (table,) = edge_tables.tables([{"case": "mesh", "edges": 9, "contenders": records}])
    assert table.rows == [["mesh", "9", "3,000", "4.00 / 8.00", "1.50×", "0.25 / 0.50"]]
    assert "a hook" in table.notes[-1]


def test_kept_memory_is_the_result_without_what_was_freed():
    assert memory_use(lambda: torch.ones(1000)[:10].clone(), "cpu") == (4040, 40)


@pytest.mark.parametrize(
    "case", ["mesh-batched", "mesh-two-sets", "painn", "pointnet-recompute", "attention-11", "rgcn"]
)
def test_copies_of_a_graph_do_not_touch(case):
    problem = published.build(case, small=True).to("cpu", torch.float64)
    for one, three in zip(problem.forward(), problem.repeated(3).forward(), strict=True):
        torch.testing.assert_close(three, torch.cat([one] * 3, dim=-2))


@pytest.mark.parametrize(
    "peak",
    [lambda n: 300_000 + 70 * n, lambda n: n * n // 50, lambda n: min(900 * n, 500_000) + 9 * n],
)
@pytest.mark.parametrize("start", [100, 90_000])
def test_the_search_ends_just_under_the_limit(peak, start):
    size, used = largest_mesh.largest(peak, 10**6, start)
    assert used == peak(size) and 0.98e6 <= used <= 1e6


def test_recomputing_fits_a_larger_mesh(tmp_path):
    assert main(["scaling", "--quick", "--parts", "mesh", "--json", str(tmp_path / "a.json")]) == 0
    stock, fused, recomputed = rows = report.load(tmp_path / "a.json")["rows"]
    assert all(0 < row["peak_bytes"] <= row["limit_bytes"] for row in rows)
    assert stock["edges"] < min(fused["edges"], recomputed["edges"])


def test_the_search_gives_zero_where_nothing_fits():
    assert largest_mesh.largest(lambda n: 200 + n, 100, 50) == (0, 0)


def test_the_gpu_runs_check_passes_right_results():
    assert edge_parity.main("cpu", ["mesh", "gated", "painn-recompute", "pointnet-recompute"]) == 0


def test_the_gpu_runs_check_passes_the_cases_of_the_kernels():
    assert edge_parity.main("cpu", ["kernels"]) == 0


def test_the_gpu_runs_check_fails_wrong_ones(wrong_fuse, capsys):
    assert edge_parity.main("cpu", ["mesh"]) == 1 and "WRONG mesh" in capsys.readouterr().out
