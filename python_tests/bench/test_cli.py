import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from nasc_kernels.bench.cases import cases, floor, graphs
from nasc_kernels.bench.cli import main
from nasc_kernels.bench.commands import layers, overhead, overhead_tables, scaling, steps
from nasc_kernels.bench.harness import contest, process, report

REPOSITORY = Path(__file__).parents[2]
TINY = ["--quick", "--budget", "0.001"]


@pytest.fixture(autouse=True)
def small_inputs(monkeypatch):
    monkeypatch.setattr(floor, "_product_rate", lambda *_: 1e9)  # test_layers.py measures them.
    monkeypatch.setattr(floor, "_gather_rate", lambda *_: 1e9)
    monkeypatch.setitem(graphs.STAND_INS, "cora-like", (150, 600, 20))
    monkeypatch.setitem(graphs.STAND_INS, "products-like", (150_000, 900_000, 900))


@pytest.fixture
def bench(tmp_path, capsys):
    def run(*words):
        path = tmp_path / "new" / "result.json"
        assert main([*map(str, words), "--json", str(path)]) == 0, capsys.readouterr().err
        return report.load(path), capsys.readouterr().out

    return run


def python(*words, **variables):
    environment = {**os.environ, **variables}
    environment.pop("THP_MEM_ALLOC_ENABLE", None)
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_layers_writes_a_table_and_json(bench, tmp_path):
    words = ["--dataset", "200x6", "--layers", "nasc", "residual", "--against", "csr"]
    result, out = bench(*TINY, *words, "--root", tmp_path)
    assert result["format"] == 1 and result["environment"]["versions"]["torch"] == torch.__version__
    assert result["command_line"] == " ".join(["nasc-bench", *TINY, *words, "--root DIR"])
    assert [list(row["contenders"]) for row in result["rows"]] == [["fused", "CSR"]] * 2
    assert "200x6 (generated)" in out and "NASC's overhead over the residual layer" in out


def test_plot_sweeps_size_and_degree(bench, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    result, _ = bench(*TINY, "--plot", tmp_path / "plots", "--layers", "spmm", "--against", "csr")
    assert len(result["rows"]) == 3
    for name in ("speed.png", "memory.png"):
        assert image.imread(tmp_path / "plots" / name)[..., :3].std() > 0.05


def test_models_agree_with_stock_pyg(bench):
    result, out = bench("models", *TINY)
    models = result["rows"][0]["models"]
    assert [model["layers"] for model in models.values()] == [2, 8]
    for model in models.values():
        assert all(record["output_error"] < 1e-5 for record in model["epoch"].values())
        assert all(record["seconds"] > 0 for record in model["inference"].values())
    assert "largely reflects depth" in out


@pytest.mark.parametrize("more", [[], pytest.param(["chameleon"], marks=pytest.mark.slow)])
def test_models_runs_the_papers_settings_on_its_graphs(bench, data_root, more):
    result, out = bench("models", *TINY, "--dataset", "Texas", *more, "--root", data_root)
    assert all(row["models"]["FDGATII"]["epoch"]["fused"]["agrees"] for row in result["rows"])
    assert "8.4×" in out


@pytest.mark.parametrize("long_step", [0, 1e9], ids=["weighing is a round", "weighing is not"])
def test_overhead_measures_every_variant(bench, monkeypatch, long_step):
    monkeypatch.setattr(contest, "_LONG_STEP", long_step)
    monkeypatch.setattr(overhead, "WIDTH", 32)
    result, out = bench("overhead", "--dataset", "300x20", "--batch-sizes", 8, "--rounds", 2)
    (row,) = result["rows"]
    assert len(row["sampling_rounds"]) == 2
    assert row["blocks"][-1][1] == 8 and row["blocks"][-1][2] <= 80
    assert list(row["variants"]) == ["residual", "fixed", "q = 1", "q = 256"]
    for records in row["variants"].values():
        assert records["fused"]["output_error"] < 1e-5
        assert all(len(each["rounds"]) == 2 and each["peak_bytes"] for each in records.values())
    assert "NASC fused, over the unfused residual model" in out


def test_overhead_is_paired_by_round():
    def records(rounds, scale):
        record = {"rounds": rounds, "seconds": 1, "peak_bytes": 100 * scale, "watts": 200 * scale}
        return {"fused": record, "unfused": {"failure": "out of memory"}}

    variants = {"residual": records([1, 2, 4], 1), "q = 1": records([1.1, 2.4, 3.6], 1.02)}
    row = {"graph": {"name": "g", "generated": True, "nodes": 1, "edges": 1}, "variants": variants}
    row |= {"batch_size": 4096, "sampling_rounds": [1, 2, 4], "blocks": [[1, 1, 1]]}
    _, unfused, fused, _ = overhead_tables.tables([{**row, "peak_resident_bytes": 1}])
    assert unfused.rows[0][2] == "out of memory"
    assert fused.rows[0][2:] == [
        "+10.0% (-10.0% to +20.0%)",
        "+5.0% (-5.0% to +10.0%)",
        "+2.0%",
        "+2.0%",
        "+7.0%, +17.5%, +11.5%",
    ]


def test_scaling_runs_every_part(bench, monkeypatch):
    monkeypatch.setattr(scaling, "_WIDTHS", (8, 47))
    monkeypatch.setattr(graphs, "star", lambda _, real=graphs.star: real(300))
    threads = torch.get_num_threads()
    result, out = bench(
        "scaling", *TINY, "--layers", "gcn", "--dataset", "200x6", "--parts", *scaling.PARTS
    )
    assert list(dict.fromkeys(row["part"] for row in result["rows"])) == list(scaling.PARTS)
    assert {row["channels"] for row in result["rows"]} == {8, 32, 47, 128}
    assert torch.get_num_threads() == threads
    assert all(words in out for words in ("star", "bfloat16", "32 molecules", "peak resident"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--layers pna", "'pna' is not one of GATv2Conv"),
        ("--device cuda:99", "there is no cuda:99"),
        ("--device gpu", "'gpu' is not cpu, cuda"),
        ("--budget nan", "must be above 0"),
        ("overhead --scale 0", "must be above 0"),
        ("--dataset cora-like coral", "there is no graph 'coral'"),
        ("--json .", "is a directory"),
        (f"--json {__file__}/result.json", "test_cli.py"),
        ("models --dataset tolokers", "the paper has no settings for 'tolokers'"),
        ("--dataset 9000000000000000x2", "out of memory"),
    ],
)
def test_bad_input_fails_in_one_line_before_measuring(words, message, capsys):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(words.split()))
    out, err = capsys.readouterr()
    assert stop.value.code and not out and message in err.splitlines()[-1]


def test_an_interrupted_run_prints_its_rows_and_keeps_the_old_file(monkeypatch, tmp_path, capsys):
    def interrupt(case):
        raise KeyboardInterrupt

    monkeypatch.setitem(cases.LAYERS, "spmm", interrupt)
    path = tmp_path / "old.json"
    path.write_text("old")
    words = ["--dataset", "99x4", "--layers", "gcn", "spmm", "--against", "--json", str(path)]
    assert main([*TINY, *words]) == 130
    assert "GCNConv" in capsys.readouterr().out and path.read_text() == "old"


def test_a_pipe_is_not_replaced_by_the_result(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    assert main(["--json", str(tmp_path / "pipe")]) == 1 and (tmp_path / "pipe").is_fifo()
    assert "needs a regular file" in capsys.readouterr().err


def test_another_format_is_refused(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2; this version reads 1"):
        report.load(tmp_path / "a.json")


_BOUNDED = """
import os, sys
from nasc_kernels.bench import cli
from nasc_kernels.bench.harness import process
limit = process.limit_memory
process.limit_memory = lambda: limit(700 << 20)
code = cli.main()
print("pages", os.environ[process.HUGE_PAGES])
sys.exit(code)
"""


on_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="huge pages and the bound are Linux's"
)


@on_linux
def test_the_command_asks_for_huge_pages_once_and_bounds_its_memory(monkeypatch):
    import resource

    restarts, before = [], resource.getrlimit(resource.RLIMIT_DATA)
    monkeypatch.setenv(process.HUGE_PAGES, "0")
    monkeypatch.setattr(os, "execve", lambda *args: restarts.append(args))
    process.restart_with_huge_pages()
    assert not restarts
    monkeypatch.delenv(process.HUGE_PAGES)
    monkeypatch.setattr(sys, "argv", ["nasc-bench", "--dataset", "coral"])
    monkeypatch.setattr(process, "limit_memory", partial(process.limit_memory, 1 << 30))
    try:
        assert main() == 1
        with pytest.raises(RuntimeError, match="allocate memory"):
            torch.empty(2 << 30, dtype=torch.uint8)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    ((_, words, environment),) = restarts
    assert words == sys.orig_argv and environment[process.HUGE_PAGES] == "1"


@on_linux
@pytest.mark.slow
def test_the_command_restarts_with_huge_pages_and_survives_its_memory_bound(tmp_path):
    words = ["--dataset", "4000x200", "--layers", "gatv2", "--against", "pyg"]
    out = python("-c", _BOUNDED, *TINY, *words, "--json", tmp_path / "a.json", OMP_NUM_THREADS="1")
    contenders = report.load(tmp_path / "a.json")["rows"][0]["contenders"]
    assert contenders["PyG"] == {"failure": "out of memory"} and contenders["fused"]["seconds"] > 0
    assert "fused (not compared)" in out and out.endswith("pages 1\n")


@pytest.mark.slow
def test_without_a_compiler_the_compiled_contenders_are_a_note(tmp_path):
    words = ["--dataset", "200x6", "--layers", "gcn", "--against", "pyg", "pyg-compiled"]
    variables = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    out = python("-m", "nasc_kernels.bench", *words, **variables)
    assert "Not run: PyG, compiled (torch.compile found no C++ compiler)" in out


@pytest.mark.slow
def test_the_cases_run_under_pytest_benchmark():
    words = ["bench", "-k", "fused", "--graph", "200x6", "--benchmark-max-time", "0.01"]
    assert "8 passed" in python("-m", "pytest", *words)


def test_steps_compares_and_times_each_way(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(steps, "CHANNELS", 32)
    monkeypatch.setattr(steps, "DEPTH", 2)
    monkeypatch.setattr(steps, "FANOUT", (5, 5))
    path = tmp_path / "steps.json"
    assert main(f"steps --quick --dataset 300x6 --budget 0.001 --json {path}".split()) == 0
    rows = json.loads(path.read_text())["rows"]
    assert {row["way"] for row in rows} == {"new", "sampled", "autocast", "captured"}
    for row in rows:
        fused = row["contenders"]["fused"]
        assert fused == {"failure": "needs a GPU"} if row["way"] == "captured" else fused["agrees"]
        assert row["way"] == "new" or "reason" not in fused
    assert "32 molecules" in capsys.readouterr().out and list(tmp_path.iterdir()) == [path]


def test_a_run_that_is_stopped_leaves_its_rows_beside_the_result_file(tmp_path, monkeypatch):
    def run(args, real=layers.run):
        yield next(real(args))
        raise KeyboardInterrupt

    monkeypatch.setattr(layers, "run", run)
    assert main(f"--dataset 50x4 --layers gcn spmm --json {tmp_path}/a.json".split() + TINY) == 130
    assert len(report.load(tmp_path / "a.partial.json")["rows"]) == 1
    assert not (tmp_path / "a.json").exists()
