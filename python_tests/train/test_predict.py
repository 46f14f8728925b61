"""`nasc-predict` and `load_predictor`."""

import csv
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch

from nasc_kernels.train import load_dataset, load_model, load_predictor
from nasc_kernels.train.predict import cli, passes
from python_tests.train import neighbourly as make
from python_tests.train.test_tables import COMMAND, LINKS, NODES, with_column, write

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHORT = "--hidden 8 --layers 2 --epochs 2 --checkpoint m.pt"
TABLES = "m.pt --nodes n.csv --links l.csv"


def predict(command):
    assert cli.main([*command.split(), "--out", "out.csv"]) == 0
    with open("out.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_the_file_reproduces_the_runs_test_score(train, capsys):
    write()
    report = train(f"{COMMAND} {SHORT}")
    rows = predict(f"{TABLES} --alpha --embeddings")
    truth = list(csv.DictReader(NODES.splitlines()))
    assert [row["person"] for row in rows] == [row["person"] for row in truth]
    right = [a["churned"] == b["churned"] for a, b in zip(rows, truth) if a["split"] == "test"]  # noqa: B905
    assert 100 * np.mean(right) == pytest.approx(report["test_mean"])
    assert f"test accuracy {report['test_mean']:.2f}" in capsys.readouterr().out
    row = rows[6]
    assert (row["person"], row["split"]) == ("007", "") and row["churned"] in ("yes", "no")
    assert [row["known_churned"] for row in rows] == [row["churned"] for row in truth]
    assert row["probability"] == row[f"probability_{row['churned']}"]
    assert list(row)[-10:] == ["alpha_1", "alpha_2", *(f"embedding_{k}" for k in range(1, 9))]


@pytest.mark.parametrize(
    "options",
    [
        "--batch-size 170 --norm batch --alpha channel",
        "--backbone sage --dense",
        "--backbone gatv2 --edges flipped",
        pytest.param("--backbone transformer --neighbors own", marks=pytest.mark.slow),
        "--model gcn",
        "--model sage --batch-size 170",
        "--model fdgatii --batch-size 170",
        "--ignore age monthly_fee plan",
    ],
)
def test_layerwise_prediction_equals_the_whole_graphs(train, options, monkeypatch):
    write()
    report, predictor = train(f"{COMMAND} {SHORT} {options}"), load_predictor("m.pt")
    wanted = {"embeddings": True, "alpha": "--model" not in options}
    whole = predictor.predict("n.csv", "l.csv", **wanted)
    monkeypatch.setattr(passes, "LARGE", 0)
    monkeypatch.setattr(passes, "_NODES_A_BATCH", 170)
    monkeypatch.delattr(passes, "_at_once")
    split = predictor.predict("n.csv", "l.csv", **wanted)
    assert whole.test_score == split.test_score == pytest.approx(report["test_mean"])
    for key in ("probabilities", "embeddings", "alpha"):
        torch.testing.assert_close(getattr(split, key), getattr(whole, key), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*too rare")
def test_a_new_graph_is_prepared_as_the_training_one(train):
    write()
    train(f"{COMMAND} {SHORT} --no-neighbor-labels")
    before = load_predictor("m.pt").predict("n.csv", "l.csv")
    header, *rows = (line.split(",")[3::-1] for line in NODES.splitlines())
    rows = [header, *rows[::-1], ["new plan", "9000", "", "a"], ["plus", "1", "2", "b"]]
    write("\n".join(";".join(row) for row in rows).replace(".", ","), LINKS + "a,b,5000\n")
    after = load_predictor("m.pt").predict("n.csv", "l.csv")
    assert after.split is None and list(after.keys["person"][-2:]) == ["a", "b"]
    np.testing.assert_allclose(after.probabilities[-3::-1], before.probabilities, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*(no links|gives the label away)")
def test_amounts_come_back_in_their_own_unit(train):
    fees = [float(line.split(",")[2]) for line in NODES.splitlines()[1:]]
    write(with_column("price", lambda at: round(100_000 + 1000 * fees[at])), "a,b\n")
    small = "--dropout 0 --hidden 16 --layers 1 --lr 0.03 --epochs 40"
    report = train(f"{COMMAND} --label price {small} --checkpoint m.pt")
    errors = [abs(float(r["price"]) - 100_000 - 1000 * f) for r, f in zip(predict(TABLES), fees)]  # noqa: B905
    assert report["metric"] == "mae" and report["test_mean"] < 1500 > np.mean(errors)


def test_formulas_stay_text_in_csv_and_whole_in_parquet(train):
    def odd(text):
        return text.replace("001", "=1+1").replace("002", "@A1").replace("003", "-3")

    write(odd(NODES).replace("churned", "+probability").replace("yes", "-cmd|x"), odd(LINKS))
    train(f"{COMMAND} --label +probability {SHORT} --epochs 15")
    rows = predict(TABLES)
    assert [row["person"] for row in rows[:3]] == ["'=1+1", "'@A1", "-3"]
    assert {row["'+probability"] for row in rows} == {"'-cmd|x", "no"}
    assert rows[0]["known_+probability"] == "'-cmd|x"
    assert cli.main([*TABLES.split(), "--out", "it's.parquet"]) == 0
    assert duckdb.read_parquet("it's.parquet").fetchall()[0][:2] == ("=1+1", "-cmd|x")


@pytest.mark.parametrize("model", ["nasc", "gcnii", "sgformer-nasc"])
def test_arrays_get_the_runs_edges_and_features(train, model):
    data = load_dataset("generated")
    edges = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    np.savez("g.npz", x=data.x.abs(), edge_index=edges, y=np.array(list("abcd"))[data.y])
    report = train(f"--data g.npz {SHORT} --model {model} --edges undirected --features sum")
    rows = [row for row in predict("m.pt --data g.npz") if row["split"] == "test"]
    right = [row["y"] == "abcd"[data.y[int(row["node"])]] for row in rows]
    assert 100 * np.mean(right) == pytest.approx(report["test_mean"])


@pytest.mark.parametrize("options", ["", "--head-layers 2 --walk-steps 2"])
def test_a_list_of_graphs(train, options):
    torch.save([make.molecule(index % 3) for index in range(20)], "g.pt")
    report, predictor = train(f"--data g.pt {SHORT} {options}"), load_predictor("m.pt")
    found = predictor.predict(data="g.pt", embeddings=True, alpha=True, batch_size=7)
    assert found.test_score == pytest.approx(report["test_mean"], abs=1e-6)
    assert (found.embeddings.shape, found.alpha.shape) == ((20, 8), (20, 2))
    alone = predictor.predict(data=make.molecule(1))
    np.testing.assert_allclose(alone.values, found.values[1:2], atol=1e-6)


def test_only_a_file_of_the_flags_own_kind_is_replaced(train, refusal, capsys):
    write()
    train(f"{COMMAND} {SHORT}")
    others = {"old.csv": NODES, "prices.csv": "id,price\n1,2\n", "a.json": "{}", "a.svg": "<svg/>"}
    headers = "node,y", "node,y,split", "id,known_fraud", "id,y,known_since", "id,probability"
    tables = {f"{at}.csv": f"{header}\n" for at, header in enumerate(headers)}
    others |= tables
    for name, text in others.items():
        Path(name).write_text(text)
    duckdb.read_csv("old.csv").write_parquet("old.parquet")
    for words in ("--json m.pt", "--json a.json", "--plot a.svg"):
        assert "is not a file that" in refusal(f"{COMMAND} {words}")
    for name in ("old.csv", "prices.csv", "old.parquet", *tables):
        assert cli.main([*TABLES.split(), "--out", name]) == 2
        assert "is not a file that --out wrote" in capsys.readouterr().err
    assert all(Path(name).read_text() == text for name, text in others.items())
    for name in ("p.tsv.zst", "p.parquet") * 2:
        assert cli.main([*TABLES.split(), "--out", name, "--alpha"]) == 0


def test_a_version_1_checkpoint_predicts():
    shutil.copy(FIXTURES / "v1/model.pt", "m.pt")
    data = load_dataset("generated")
    expected = load_model("m.pt")(data.x, data.edge_index).argmax(1).tolist()
    assert [int(row["y"]) for row in predict("m.pt --dataset generated")] == expected


@pytest.mark.parametrize(
    ("nodes", "links", "words", "message"),
    [
        (NODES.replace("plan", "tier"), LINKS, TABLES, "no column 'plan' for the model"),
        (NODES + "x,old,2,plus,\n", LINKS, TABLES, "'old' is not a number"),
        (NODES, "person,friend\n001,002\n", TABLES, "no column 'weight'"),
        (NODES, LINKS, "m.pt --data g.npz", "trained on tables"),
        (NODES, LINKS, f"{TABLES} --alpha", "has no α"),
        (NODES, LINKS, f"{TABLES} --out n.csv", "the same file"),
        (NODES, LINKS, f"{TABLES} --out a.xlsx", "end it in .csv"),
    ],
    ids=lambda text: text[-20:],
)
@pytest.mark.filterwarnings("ignore:the model does not beat")
def test_a_fault_gets_one_line(train, capsys, nodes, links, words, message):
    write()
    train(f"{COMMAND} {SHORT} --model gcn --epochs 1 --quiet")
    write(nodes, links)
    assert cli.main(["--out", "out.csv", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("out.csv").exists()
