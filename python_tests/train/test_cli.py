import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nasc_kernels as nk
from nasc_kernels.train import cli
from nasc_kernels.train.config import presets
from nasc_kernels.train.config.figures import paper_figure
from nasc_kernels.train.config.settings import MODELS, Settings
from nasc_kernels.train.data.datasets import CATALOGUE

REPOSITORY = Path(__file__).parents[2]


def test_no_arguments_need_no_download_and_leave_no_files(capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(presets._NASC, "generated", {"epochs": 25})
    with nk.record_calls() as calls:
        assert cli.main([]) == 0
    out, err = capsys.readouterr()
    assert calls.fused and not calls.fallbacks
    assert "run 1/3" in err and "epoch/s" in err
    heading, score = out.splitlines()[-1].split(" ± ")[0].rsplit(" ", 1)
    assert heading == "nasc on generated: test accuracy" and float(score) > 95
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_runs_as_a_module(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    command = [sys.executable, "-m", "nasc_kernels.train", "--dataset", "twitch"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_json_has_the_mean_and_spread_of_each_run(train):
    report = train("--model FDGATII --dataset GENERATED --runs 4 --epochs 3 --attention Static")
    scores = [run["test"] for run in report["runs"]]
    assert [run["split"] for run in report["runs"]] == [0, 1, 2, 0]
    assert len(set(scores)) > 1 and all(1 < score <= 100 for score in scores)
    assert report["test_mean"] == pytest.approx(statistics.mean(scores))
    assert report["test_std"] == pytest.approx(statistics.pstdev(scores))
    assert (report["format_version"], report["settings"]["attention"]) == (1, "static")


def test_the_papers_figure_stands_beside_the_result(train, capsys, monkeypatch):
    monkeypatch.setattr(cli, "load_named", lambda *_: CATALOGUE["generated"].load(None))
    assert train("--model fdgatii --dataset Texas --runs 2 --epochs 1")["paper"] == 80.54
    assert capsys.readouterr().out.endswith("over 2 runs (paper: 80.54)\n")


def test_a_run_reports_its_parameter_count(train, capsys):
    (run,) = train("--model gcn --hidden 8 --runs 1 --epochs 1")["runs"]
    assert run["parameters"] == (16 + 1) * 8 + (8 + 1) * 4
    assert "172 parameters" in capsys.readouterr().out


def test_an_unweighted_skip_term_at_depth_gets_a_warning(train):
    with pytest.warns(UserWarning, match="try --alpha node"):
        train("--alpha none --layers 8 --hidden 4 --runs 1 --epochs 1")


def test_the_seed_decides_the_result(train):
    flags = "--runs 1 --epochs 2 --batch-size 300 --fanout 2 --metric roc-auc --seed"
    first, again, other = (train(f"{flags} {seed}")["test_mean"] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("select", ["loss", "metric"])
def test_early_stopping_tests_the_best_epoch(train, select):
    flags = f"--runs 1 --hidden 8 --lr 0.1 --select {select}"
    (run,) = train(f"{flags} --patience 4")["runs"]
    assert run["epochs"] == run["best_epoch"] + 4
    (cut,) = train(f"{flags} --epochs {run['best_epoch']}")["runs"]
    assert (cut["val"], cut["test"]) == (run["val"], run["test"])


@pytest.mark.parametrize("model", MODELS)
def test_every_preset_is_valid(model):
    for dataset in (*CATALOGUE, None):
        assert presets.resolve(dataset, {"model": model}).model == model


def test_presets_are_the_papers_and_flags_override_them():
    expected = Settings(
        model="fdgatii", variant="eq10", hidden=64, layers=2, alpha=0.5, theta=1.5, lr=0.01,
        weight_decay=1e-4, dropout=0.5, epochs=1500, patience=100, select="loss",
        features="sum", edges="flipped", metric="accuracy",
    )  # fmt: skip
    assert presets.resolve("texas", {"model": "fdgatii"}) == expected
    assert presets.resolve("texas", {"model": "gcnii"}).layers == 32
    arxiv = presets.resolve("ogbn-arxiv", {"hidden": 32, "batch_size": 8, "fanout": (5, 5)})
    assert (arxiv.hidden, arxiv.layers, arxiv.lr, arxiv.norm) == (32, 2, 0.00136, "batch")


@pytest.mark.parametrize(
    ("flags", "figure"),
    [
        ({"model": "fdgatii"}, 87.79),
        ({"model": "gcnii", "variant": "eq10"}, 88.01),
        ({"model": "sgformer-nasc", "split": "sgformer"}, 85.1),
        ({"model": "gcn", "split": "sgformer"}, 81.6),
        ({"model": "sgformer-nasc"}, None),
        ({"split": "sgformer", "skip": "none"}, None),
        ({"split": "sgformer", "skip": "res"}, None),
        ({"split": "sgformer", "backbone": "gat"}, None),
        ({"model": "fdgatii", "variant": "none"}, None),
        ({"model": "gcnii", "layers": 2}, None),
        ({"split": "geom-gcn"}, None),
        ({"split": "sgformer", "metric": "roc-auc"}, None),
    ],
)
def test_a_figure_is_given_only_for_the_papers_model_split_and_metric(flags, figure):
    assert paper_figure("cora", presets.resolve("cora", flags)) == figure


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("--dataset twitch", "give its file to --data"),
        ("--model fdgatii --backbone sage", "--backbone is for nasc"),
        ("--model fdgatii --alpha node", "must be a number"),
        ("--model gcnii --variant none", "use eq3 or eq10"),
        ("--model gcnii --batch-size 8", "leave out --batch-size"),
        ("--model sgformer-nasc --heads 5", "must divide --hidden"),
        ("--model sgformer-nasc --batch-size 8 --fanout 5", "samples no neighbours"),
        ("--fanout 5,5", "add --batch-size"),
        ("--fanout 5,5 --layers 3 --batch-size 8", "each of the 3 layers"),
        ("--split geom-gcn", "for Cora, CiteSeer and PubMed"),
        ("--norm batch --batch-size 1", "raise --batch-size"),
        ("--lr 1e30", "lower --lr"),
        ("--device tpu", "cpu, cuda or cuda:N"),
        ("--device cuda:99", "use --device cpu"),
        ("--json .", "is not a regular file"),
        ("--json a --checkpoint a", "the same file"),
        ("--resume", "add --checkpoint"),
    ],
)
def test_a_fault_in_the_flags_gets_one_line(refusal, command, advice):
    assert advice in refusal(command)


@pytest.mark.parametrize(
    "flag", ["--model gat", "--runs 0", "--dropout 1.5", "--lr nan", "--fanout 3,0", "--alpha 2"]
)
def test_a_bad_value_is_named(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        cli.main(flag.split())
    name, value = flag.split()
    line = capsys.readouterr().err.splitlines()[-1]
    assert f"argument {name}: must be" in line and repr(value) in line


def test_help_lists_every_setting(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--help"])
    text = capsys.readouterr().out
    assert all(f"--{name.replace('_', '-')}" in text for name in Settings.__annotations__)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", ["nasc", "fdgatii", "sgformer-nasc"])
@pytest.mark.parametrize("flags", ["", "--batch-size 400", "--batch-size 400 --data-on-device"])
def test_trains_on_a_gpu(train, model, flags):
    assert train(f"--device cuda --model {model} --runs 1 --epochs 50 {flags}")["test_mean"] > 85


@pytest.mark.slow
def test_mini_batches_on_tolokers_end_within_two_points_of_full_batch(train, data_root):
    command = f"--dataset tolokers --root {data_root} --runs 1"
    sampled = train(f"{command} --batch-size 1024 --fanout 10,10,10 --epochs 40")
    assert sampled["test_mean"] > train(command)["test_mean"] - 2 > 78
