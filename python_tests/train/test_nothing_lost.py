"""No training is lost, wasted or misreported, whatever happens around it."""

import csv
import io
import json
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from nasc_kernels.train import (
    NeighborSampler,
    cli,
    infer_layerwise,
    load_dataset,
    load_model,
    load_predictor,
)
from nasc_kernels.train.data.tables import structure
from nasc_kernels.train.loop import checkpoint
from nasc_kernels.train.loop.run import Run
from python_tests.train import neighbourly as make
from python_tests.train.test_checkpoint import FIXTURES, SHORT, accuracy, scores, signal_during

ONE = "--hidden 8 --layers 2 --runs 1 --checkpoint m.pt --resume"


@pytest.fixture
def arrays():
    return {key: value.numpy() for key, value in make.with_masks(make.pairs(60))}


@pytest.mark.parametrize("key", ["x", "edge_index", "y", "val_mask"])
def test_a_resume_on_other_data_is_refused(arrays, train, refusal, key):
    np.savez("g.npz", **arrays)
    first = train(f"--data g.npz {ONE} --epochs 2")
    shutil.copy("g.npz", "renamed.npz")
    assert train(f"--data renamed.npz {ONE}")["runs"] == first["runs"]
    np.savez("g.npz", **arrays | {key: np.roll(arrays[key], 1)})
    assert "trained on other data" in refusal(f"--data g.npz {ONE}")


def test_checks_come_before_the_first_epoch(arrays, refusal, monkeypatch):
    monkeypatch.delattr(Run, "advance")
    np.savez("g.npz", **arrays | {"y": (arrays["y"] > 0) | arrays["test_mask"]})
    assert "the test part has one" in refusal("--data g.npz --metric roc-auc")
    assert "name too long" in refusal(f"--json {'a' * 256}")
    assert "ends in .png" in refusal("--plot curves.txt")
    assert "would take" in refusal("--hidden 1000000")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in refusal("--plot curves.png")


def test_the_longest_name_can_be_written():
    assert cli.main(["--epochs", "1", "--runs", "1", "--json", "a" * 255]) == 0
    assert os.listdir() == ["a" * 255]


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGHUP]
)
def test_one_command_starts_and_restarts_and_keeps_the_finished_model(train, monkeypatch, number):
    expected, command = train(SHORT), f"{SHORT} --checkpoint m.pt --resume"
    previous = signal.signal(number, signal.SIG_DFL)
    signal_during(monkeypatch, 1, 1, number)
    assert cli.main(command.split()) == 130
    signal.signal(number, previous)
    assert accuracy(load_model("m.pt"), 0) == pytest.approx(expected["runs"][0]["test"])
    assert scores(train(f"{command} --plot curves.svg")) == scores(expected)
    curves = checkpoint.load(Path("m.pt"))["curves"]
    assert [[row[0] for row in run] for run in curves] == [list(range(1, 7))] * 2
    assert max(row[3] for row in curves[1]) == expected["runs"][1]["val"]
    assert "validation accuracy" in Path("curves.svg").read_text()


def test_files_are_written_after_the_terminal_is_gone(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", encoding="ascii") as closed:
        monkeypatch.setattr(sys, "stdout", closed)
        monkeypatch.setattr(sys, "stderr", closed)
        assert cli.main(f"{SHORT} --json r.json".split()) == 0
        monkeypatch.setattr(sys, "stderr", io.StringIO())
    assert len(json.loads(Path("r.json").read_text())["runs"]) == 2


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_flipped_bit_never_gives_other_weights(train):
    train("--hidden 4 --layers 1 --runs 2 --epochs 1 --checkpoint m.pt")
    whole, expected, refused = Path("m.pt").read_bytes(), load_model("m.pt").state_dict(), 0
    for at in [*range(0, len(whole), 97), *range(len(whole) - 700, len(whole), 7)]:
        Path("m.pt").write_bytes(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
        try:
            found = load_model("m.pt").state_dict()
        except ValueError as error:
            refused += "damaged" in str(error)
        else:
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert refused > 50


def test_more_epochs_prolong_a_finished_run(train):
    expected = train("--hidden 8 --layers 2 --runs 1 --epochs 9")
    train(f"{ONE} --epochs 4")
    assert scores(train(f"{ONE} --epochs 9")) == scores(expected)


@pytest.mark.parametrize(
    ("first", "why"),
    [("--patience 1 --lr 0", "raise --patience too"), ("--runs 2", "start afresh")],
)
def test_a_resume_that_cannot_train_says_why_and_records_no_more(train, first, why):
    before = train(f"{ONE} --epochs 3 {first}")
    with pytest.warns(UserWarning, match=why):
        after = train(f"{ONE} {first} --epochs 400")
    assert (after["runs"], after["settings"]) == (before["runs"], before["settings"])


def test_version_1_resumes_without_the_weights_and_guesses_that_it_never_had(train, arrays):
    y = np.eye(3)[arrays["y"]]
    np.savez("g.npz", **arrays | {"y": y}, edge_weight=np.arange(60.0))
    command = f"--data g.npz {ONE} --epochs 3"
    expected = train(f"{command} --no-edge-weights --metric micro-f1 --runs 3")
    stored = torch.load("m.pt")
    del stored["preparation"], stored["curves"], stored["settings"]["edge_weights"]
    stored["settings"]["metric"] = None
    torch.save(stored | {"format_version": 1, "runs": stored["runs"][:1]}, "m.pt")
    train(f"{command} --runs 2")
    assert scores(train(f"{command} --runs 3")) == scores(expected)


@pytest.mark.parametrize(
    ("name", "nodes", "links", "predictions"),
    [
        ("v2/tables.pt", "people.csv", "friends.csv", "predictions.csv"),
        ("v2/structure.pt", "people.csv", "friends.csv", "structure.csv"),
        ("v2/odd.pt", "odd.csv", "friends.csv", "odd_predictions.csv"),
        ("v3/tables.pt", "people.csv", "friends.csv", "predictions.csv"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*too rare")
def test_a_stored_checkpoint_predicts_and_resumes(train, name, nodes, links, predictions):
    shutil.copytree((FIXTURES / name).parent, ".", dirs_exist_ok=True)
    with open(predictions, newline="", encoding="utf-8") as file:
        expected = list(csv.DictReader(file))
    command = f"--nodes {nodes} --links {links} --label churned --checkpoint {Path(name).name}"
    for epochs in (0, 12):
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", ".*too rare")
            found = load_predictor(Path(name).name).predict(nodes, links).columns()
        assert [part or "" for part in found["split"]] == [row["split"] for row in expected]
        if not epochs:
            assert list(found["churned"]) == [row["churned"] for row in expected]
            chances = [float(row["probability"]) for row in expected]
            np.testing.assert_allclose(found["probability"], chances, atol=1e-6)
            assert train(f"{command} --resume --epochs 12")["runs"][0]["epochs"] == 12


@pytest.mark.parametrize("name", ["v2/structure.pt", "v3/tables.pt"])
def test_the_training_tables_are_known_however_kernels_round(name, monkeypatch, refusal):
    shutil.copytree((FIXTURES / name).parent, ".", dirs_exist_ok=True)
    predictor, degrees = load_predictor(Path(name).name), structure.degrees
    monkeypatch.setattr(structure, "degrees", lambda *args: degrees(*args) * (1 + 2**-23))
    assert predictor.predict("people.csv", "friends.csv").test_score is not None
    Path("friends.csv").write_text(Path("friends.csv").read_text().replace("001,010", "002,010"))
    assert predictor.predict("people.csv", "friends.csv").test_score is None
    tables = "--nodes people.csv --links friends.csv --label churned"
    assert "other data" in refusal(f"{tables} --checkpoint {Path(name).name} --resume")


@pytest.mark.parametrize("gcn_norm", [False, True])
@pytest.mark.parametrize("model", ["nasc", "gcn"])
def test_a_mini_batch_model_infers_layerwise(train, model, gcn_norm):
    train(f"{SHORT} --epochs 1 --model {model} --batch-size 300 --checkpoint m.pt")
    data, model = load_dataset("generated"), load_model("m.pt")
    sampler = NeighborSampler(data.edge_index, data.num_nodes, gcn_norm=gcn_norm)
    found = infer_layerwise(model, data.x, sampler, 500)
    torch.testing.assert_close(found, model(data.x, data.edge_index))


@pytest.mark.parametrize(
    "flag",
    [
        *(
            "hidden",
            "layers",
            "batch-size",
            "epochs",
            "patience",
            "seed",
            "lr",
            "weight-decay",
            "clip",
        ),
        "warmup",
        "head-layers",
        "heads",
        "walk-steps",
        "batch-size 9 --fanout",
    ],
)
@pytest.mark.parametrize("value", [10**18, 10**30])
def test_no_size_gives_a_traceback(capsys, flag, value):
    words = f"--runs 1 --quiet --hidden 2 --patience 1 --epochs 1 --{flag} {value}".split()
    try:
        status = cli.main(words)
    except SystemExit as stop:
        status = stop.code
    assert (status, capsys.readouterr().err.count("\n")) in ((0, 0), (2, 1))
