"""The figures in the docs are the ones in bench/results."""

from pathlib import Path

import pytest

from bench.update_docs import PAGES, regenerated
from nasc_kernels.bench.cli import main
from nasc_kernels.bench.harness import report

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_matches_the_results(page):
    text = page.read_text(encoding="utf-8")
    assert text.count("<!-- results: ") == text.count("<!-- end of results -->")
    assert text == regenerated(page, REPOSITORY / "bench" / "results"), "run bench/update_docs.py"


def test_only_the_marked_parts_are_rewritten(tmp_path):
    path, page = tmp_path / "results" / "box" / "layers.json", tmp_path / "page.md"
    words = ["--dataset", "99x4", "--layers", "gcn", "--against", "pyg", "csr"]
    assert main([*words, "--budget", "0.001", "--json", str(path)]) == 0
    result = report.load(path)
    for name, seconds in {"fused": 1, "PyG": 9, "CSR": 2}.items():
        result["rows"][0]["contenders"][name]["seconds"] = seconds
    report.save(result, path)
    part = "<!-- results: {} -->\nstale\n<!-- end of results -->\n"
    page.write_text("before\n" + "between\n".join(map(part.format, ("headline", "models"))))

    text = regenerated(page, tmp_path / "results")
    assert text.startswith("before\n") and "between\n" in text and "stale" not in text
    assert (
        "| GCNConv | 2.00× (9.00×) |" in " ".join(text.split()) and "No result is recorded." in text
    )
    page.write_text(text, encoding="utf-8")
    assert regenerated(page, tmp_path / "results") == text


def test_the_showcase_is_without_our_product_and_beside_the_fastest_rival(tmp_path):
    def records(**seconds):
        return {name: {"seconds": each, "peak_bytes": each} for name, each in seconds.items()}

    stored = report.load(next((REPOSITORY / "bench" / "results").glob("*/layers.json")))
    layer = {"layer": "GCNConv", "graph": {"name": "tolokers", "edges": 7}}
    layer |= {"contenders": records(fused=1, PyG=10, CSR=3), report.TORCHS_PRODUCT: {"seconds": 2}}
    case = {"case": "rgcn", "edges": 8, "contenders": records(fused=2, stock=8, compiled=6)}
    (tmp_path / "results" / "box").mkdir(parents=True)
    for stem, row in {"layers": layer, "edge-kernels": case}.items():
        report.save(stored | {"rows": [row]}, tmp_path / "results" / "box" / f"{stem}.json")
    (tmp_path / "page.md").write_text("<!-- results: showcase -->\n<!-- end of results -->")

    text = " ".join(regenerated(tmp_path / "page.md", tmp_path / "results").split())
    assert "| GCNConv | 7 | 5.00× | 1.50× | 0.10 | | RGCNConv | 8 | 4.00× | 3.00× | 0.25 |" in text
