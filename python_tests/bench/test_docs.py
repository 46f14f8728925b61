"""The figures in the docs are the ones in bench/results."""

from pathlib import Path

import pytest

from bench.update_docs import PAGES, regenerated
from nasc_kernels.bench.cli import main
from nasc_kernels.bench.harness import report

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.parametrize("name", PAGES)
def test_page_matches_the_results(name):
    page = REPOSITORY / name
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
    assert "| GCNConv | 2.00× (9.00×) |" in text and "No result is recorded." in text
    page.write_text(text, encoding="utf-8")
    assert regenerated(page, tmp_path / "results") == text
