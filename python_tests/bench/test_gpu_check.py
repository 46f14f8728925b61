"""The logic of `python -m bench.gpu`, with stand-ins for whatever needs a GPU."""

import json
import math
import subprocess
import sys
import time
import zipfile

import psutil
import pytest
import torch

pytest.importorskip("triton")

from bench.gpu import break_even, candidates, cli, parity, runner, stages, sweep
from bench.gpu.runner import FAILED, OUT_OF_TIME, PASSED, SKIPPED, Stage
from nasc_kernels.backends import cpu
from nasc_kernels.backends import triton as kernels
from nasc_kernels.backends.triton import tiles
from nasc_kernels.bench import cli as bench_cli
from nasc_kernels.train import flags as train_flags

LONG = 600


def python(code):
    return [sys.executable, "-c", code]


def statuses(outcomes):
    return {outcome.name: outcome.status for outcome in outcomes}


def test_a_failure_is_logged_and_stops_nothing(tmp_path):
    commands = {
        "bad": python("print('why'); exit(3)"),
        "absent": [str(tmp_path / "no-such-tool")],
        "good": python("import os; exit(os.environ['WORD'] != 'yes')"),
    }
    plan = [Stage("a", 1, commands, environment={"WORD": "yes"}), Stage("b", 1, {}, skip="no tool")]
    outcomes = list(runner.run_stages(plan, tmp_path, LONG))
    assert statuses(outcomes) == {"bad": FAILED, "absent": FAILED, "good": PASSED, "b": SKIPPED}
    assert "exit status 3" in outcomes[0].detail and outcomes[3].detail == "no tool"
    assert (tmp_path / "bad.log").read_text().endswith("why\n")


def test_a_stage_is_stopped_at_its_share_and_leaves_the_next_its_own(tmp_path):
    slow = Stage("a", 0.2, {"slow": ["sleep", str(LONG)], "late": ["true"]})
    outcomes = runner.run_stages([slow, Stage("b", LONG, {"next": ["true"]})], tmp_path)
    assert statuses(outcomes) == {"slow": OUT_OF_TIME, "late": OUT_OF_TIME, "next": PASSED}


@pytest.mark.parametrize(
    ("seconds", "spare", "limit"), [(LONG / 2, 0, LONG), (50, 0, 118), (50, 9000, runner.LONGEST)]
)
def test_a_command_is_told_its_deadline_with_the_time_that_is_left(tmp_path, seconds, spare, limit):
    report = Stage("b", seconds, {"b": ["printenv", runner.DEADLINE]})
    start = time.time()
    list(runner.run_stages([Stage("a", 9, {}, skip="no tool"), report], tmp_path, 2, spare))
    deadline = float((tmp_path / "b.log").read_text().splitlines()[-1])
    assert start + limit - 1 <= deadline <= time.time() + limit


def test_parity_and_the_headline_fit_in_ten_minutes_and_all_in_thirty():
    start_up, seconds = 25, list(stages.SECONDS.values())
    assert stages.NAMES[:3] == ("parity", "headline", "compiled")
    assert start_up + max(sum(seconds[:3]), *seconds, runner.LONGEST) <= 600
    assert start_up + sum(seconds) <= 1800


@pytest.mark.parametrize(("probe", "status"), [("false", SKIPPED), ("true", FAILED)])
def test_a_stage_that_the_machine_refuses_is_not_run(tmp_path, probe, status):
    plan = [Stage("a", LONG, {"a": ["false"]}, probe=[probe])]
    assert statuses(runner.run_stages(plan, tmp_path)) == {"a": status}


def test_helpers_and_their_children_end_with_their_stage(tmp_path):
    pid = tmp_path / "pid"
    helper = ["sh", "-c", f'sleep {LONG} & echo $! > "$0"', str(pid)]
    wait = ["sh", "-c", 'until test -s "$0"; do sleep 0.01; done', str(pid)]
    plan = [Stage("a", 1, {"main": wait}, warm_ups={"helper": helper})]
    assert statuses(runner.run_stages(plan, tmp_path, LONG)) == {"main": PASSED}
    with pytest.raises(psutil.NoSuchProcess):
        child = psutil.Process(int(pid.read_text()))
        for _ in range(3000):
            if child.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(child.pid)
            time.sleep(0.01)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "stand-in")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.mark.parametrize(("chosen", "code"), [(["tests", "sanitizer"], 0), (stages.NAMES, 1)])
def test_exit_status_and_summary(gpu, monkeypatch, tmp_path, capsys, chosen, code):
    plan = [
        Stage("tests", LONG, {"tests": ["true"]}),
        Stage("sanitizer", 1, {}, skip="no tool"),
        Stage("sweep", LONG, {"sweep": ["false"]}),
    ]
    monkeypatch.setattr(stages, "plan", lambda *_: plan)
    assert cli.main(["--out", str(tmp_path / "new"), "--stages", *chosen]) == code
    assert [path.name for path in (tmp_path / "new").iterdir()] == [cli.ARCHIVE]
    summary = summary_in(tmp_path / "new")
    expected = [PASSED, SKIPPED, FAILED][: len(chosen)]
    assert summary["complete"] and [e["status"] for e in summary["outcomes"].values()] == expected
    text = capsys.readouterr().out
    assert "no tool" in text and ("Not passed: sweep" if code else "Nothing failed") in text


def summary_in(folder):
    return json.loads(zipfile.Path(folder / cli.ARCHIVE, "summary.json").read_text())


def test_stages_run_apart_add_up_and_are_saved_while_they_run(gpu, monkeypatch, tmp_path):
    is_saved = f"""
import time, zipfile
while "steps.log" not in zipfile.ZipFile("{tmp_path / cli.ARCHIVE}").namelist():
    time.sleep(0.01)
"""
    plan = [
        Stage("parity", LONG, {"parity": ["true"]}),
        Stage("steps", 60, {"steps": python(is_saved)}),
    ]
    monkeypatch.setattr(stages, "plan", lambda *_: plan)
    monkeypatch.setattr(cli, "_SAVE_EVERY", 0.01)
    for stage in plan:
        assert cli.main(["--out", str(tmp_path), "--stages", stage.name]) == 0
    assert list(summary_in(tmp_path)["outcomes"]) == ["parity", "steps"]


_BARE_MACHINE = """
import os, sys
absent = "duckdb scipy sklearn pandas pytest hypothesis dgl matplotlib ogb optuna python_tests"
absent += " openpyxl backports.zstd"
sys.modules.update(dict.fromkeys(absent.split()))
import torch_geometric, triton

if not os.fork():  # The child is a checkout without the extension. Forking spares the imports.
    sys.modules["nasc_kernels._C"] = None
    import bench.gpu.break_even, bench.gpu.cli, bench.gpu.parity, bench.gpu.sweep
    import nasc_kernels.bench.cli, nasc_kernels.train.cli
    from nasc_kernels.runtime.environment import describe
    os._exit("unavailable" not in describe()["backends"]["cpu"])
assert os.wait()[1] == 0, "it does not start without the extension"

import bench.gpu.cli, bench.gpu.edge_parity, bench.gpu.sweep
from bench.gpu import break_even, parity
from nasc_kernels.bench.cli import main as benchmark
from nasc_kernels.train.cli import main as train

parity.LAYERS = {"SAGEConv": parity.LAYERS["SAGEConv"]}
assert parity.main(40, "cpu", (7,)) == 0
assert benchmark("--dataset 99x4 --layers gcn --against pyg csr --budget 0.001".split()) == 0
assert train("--runs 1 --epochs 1 --layers 1 --batch-size 1000".split()) == 0
assert train("--nodes examples/churn/people.csv --links examples/churn/friends.csv".split()
    + ["--label", "churned", "--epochs", "1"]) == 0
"""


def test_it_runs_on_a_bare_machine_and_starts_without_the_extension():
    done = subprocess.run(python(_BARE_MACHINE), cwd=runner.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ((0.25, 0.5, 2), "316"),
        ((1.1, 0.5, 2), "316"),
        ((1, 2, 3), "under 10"),
        ((2, 1, 0.9), "over 1,000"),
    ],
)
def test_the_break_even_size_is_the_last_crossing(ratios, expected):
    assert break_even.crossing(list(zip((10, 100, 1000), ratios, strict=True))) == expected


def test_the_tables_are_printed_also_from_a_stage_that_was_stopped(monkeypatch, tmp_path):
    for name, value in {"NODES": (32, 64), "WIDTHS": (8,), "_BUDGET": 0.001}.items():
        monkeypatch.setattr(break_even, name, value)
    assert break_even.main(["--out", str(tmp_path), "--device", "cpu"]) == 0
    assert all(layer in stages.shown("break-even", tmp_path) for layer in break_even.LAYERS)
    words = f"--dataset 99x4 --layers gcn --against pyg --budget 0.001 --json {tmp_path}/a.json"
    assert bench_cli.main(words.split()) == 0 and stages.shown("headline", tmp_path) is None
    (tmp_path / "a.json").rename(tmp_path / "headline.partial.json")
    assert "GCNConv" in stages.shown("headline", tmp_path)


def test_the_parity_check_tells_right_from_wrong(monkeypatch, capsys):
    assert parity.main(40, "cpu", (7,)) == 0
    right = cpu.propagate
    monkeypatch.setattr(cpu, "propagate", lambda *args: right(*args) * 1.01)
    monkeypatch.setattr(parity, "LAYERS", {"GCNConv": parity.LAYERS["GCNConv"]})
    assert parity.main(40, "cpu") == 1 and "WRONG GCNConv" in capsys.readouterr().out


def test_it_refuses_to_run_without_a_gpu_or_in_the_interpreter(gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert cli.main(["--out", str(tmp_path / "new")]) == 2
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["--out", str(tmp_path / "new")]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "TRITON_INTERPRET" in first and "sees no GPU" in second
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("words", [["--minutes", "0"], ["--minutes", "nan"], ["--root", "absent"]])
def test_bad_options_are_named(tmp_path, capsys, words):
    with pytest.raises(SystemExit):
        cli.main(["--out", str(tmp_path), *words])
    assert f"error: {words[0]} must be" in capsys.readouterr().err


@pytest.mark.parametrize("real", [False, True])
def test_nasc_bench_accepts_the_planned_commands(monkeypatch, tmp_path, real):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    plan = stages.plan(tmp_path, tmp_path if real else None)
    assert tuple(stage.name for stage in plan) == stages.NAMES
    commands = [words[2:] for stage in plan for words in stage.commands.values()]
    runs = [bench_cli._parse(words) for name, *words in commands if name == "nasc_kernels.bench"]
    assert {run.command for run in runs} == {"layers", "steps", "edges", "overhead"}
    graphs = ["arxiv-like", "tolokers" if real else "tolokers-like"]
    expected = {(g, dtype) for g in graphs for dtype in (torch.float32, torch.bfloat16)}
    expected |= {("cora-like", torch.float32), ("products-like", torch.float32)}
    named = [run for run in runs if run.command != "edges"]
    assert {(graph, run.dtype) for run in named for graph in run.dataset or ()} == expected
    assert len({run.json for run in runs}) == len(runs)
    warm_ups = [words[3:] for stage in plan for words in stage.warm_ups.values()]
    assert warm_ups and all(bench_cli._parse(words).json is None for words in warm_ups)
    trainings = [words for name, *words in commands if name == "nasc_kernels.train"]
    assert {train_flags.parser().parse_args(words).device for words in trainings} == {"cuda"}


def test_the_sanitizer_is_skipped_only_where_it_is_absent(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert (
        "compute-sanitizer is not on PATH"
        in stages.plan(tmp_path, None)[stages.NAMES.index("sanitizer")].skip
    )
    tool = tmp_path / "bin/compute-sanitizer"
    tool.parent.mkdir()
    tool.touch(0o755)
    stage = stages.plan(tmp_path, None)[stages.NAMES.index("sanitizer")]
    command = stage.commands["sanitizer"]
    assert stage.skip is None and command[0] == str(tool)
    assert stage.probe[0] == str(tool) and command[-1] == parity.__name__


ENTRY = "attention/16"
FAST, CLOSE, HUGE = ({"edges": edges, "lanes": 64, "warps": 1} for edges in (16, 32, 64))


def made_up_seconds(entry):
    table = tiles.changed()
    by_edges = {16: 0.5, 32: 0.99, 64: math.inf}.get(table["tiles"][entry]["edges"], 1.0)
    return by_edges * (0.9 if table["hub_limit"] == 64 else 1.0)


@pytest.fixture
def run_sweep(gpu, monkeypatch, tmp_path):
    """Sweep over given results of the checks, and return the exit status and the table's file."""
    path = tmp_path / "package" / "tiles.json"
    path.parent.mkdir()
    table = tiles.changed(hub_limit=256, edges=2)
    path.write_text(json.dumps(table))
    monkeypatch.setattr(tiles, "PATH", path)
    monkeypatch.setattr(candidates, "seconds", made_up_seconds)

    def run(*results):
        checked = [{"entry": ENTRY, "sizes": sizes, "error": error} for sizes, error in results]
        monkeypatch.setattr(sweep, "check_all", lambda *_: checked)
        code = sweep.main(["--out", str(tmp_path)])
        assert list(path.parent.iterdir()) == [path] and tiles.changed() == table
        return code, json.loads(path.read_text())

    with tiles.use_table(table):
        yield run


def test_the_sweep_writes_the_fastest_sizes(run_sweep, tmp_path):
    code, table = run_sweep((CLOSE, None), (FAST, None), (HUGE, None))
    assert code == 0
    assert table == tiles.changed(hub_limit=64, only=ENTRY, **FAST) | {"tuned_on": "stand-in"}
    assert json.loads((tmp_path / "tiles.json").read_text()) == table


def test_a_gain_within_the_noise_changes_no_entry(run_sweep):
    assert run_sweep((CLOSE, None))[1]["tiles"] == tiles.changed()["tiles"]


def test_a_wrong_candidate_fails_the_sweep_and_keeps_the_table(run_sweep, capsys):
    assert run_sweep((FAST, None), (CLOSE, "off by 3")) == (1, tiles.changed())
    assert "off by 3" in capsys.readouterr().out


def test_a_sweep_with_no_time_keeps_the_table(run_sweep, monkeypatch):
    monkeypatch.setenv(runner.DEADLINE, str(time.time()))
    assert run_sweep((FAST, None)) == (1, tiles.changed())


def test_the_check_tells_right_from_wrong(monkeypatch):
    sizes = candidates.candidates("gate/32")[0]
    assert candidates.check("gate/32", sizes) is None
    right = kernels.gate_backward
    monkeypatch.setattr(kernels, "gate_backward", lambda *args: [t * 1.001 for t in right(*args)])
    assert "is off by" in candidates.check("gate/32", sizes)


def test_every_entry_has_candidates_and_calls_to_time(monkeypatch):
    launched = []
    for name in kernels.__all__:  # The reference stands in: this is about which calls are timed.
        function = getattr(candidates.cases.reference, name)
        monkeypatch.setattr(kernels, name, function)
    monkeypatch.setattr(candidates, "GRAPHS", ("20x2", "24x3"))
    monkeypatch.setattr(candidates, "do_bench", lambda step, **_: launched.append(step()) or 4.0)
    try:
        for entry in tiles.changed()["tiles"]:
            launched.clear()
            assert candidates.candidates(entry)
            assert candidates.seconds(entry) == pytest.approx(0.004 * len(launched) / 2)
            assert launched
    finally:
        candidates._steps.cache_clear()
        candidates._graph.cache_clear()


@pytest.mark.slow
def test_workers_check_candidates_until_the_deadline():
    trials = [{"entry": "gate/32", "sizes": candidates.candidates("gate/32")[0]}]
    assert list(sweep.check_all(trials, time.time() + LONG)) == [trials[0] | {"error": None}]
    assert list(sweep.check_all(trials, time.time())) == []
