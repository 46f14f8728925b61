"""What `nasc-train`'s defaults learn from tables, and what they say of the result."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from nasc_kernels.models import SparseFeatures
from nasc_kernels.train import cli, load_predictor
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.problem import prepare
from nasc_kernels.train.loop import checkpoint
from nasc_kernels.train.loop.feeds import make_feed
from nasc_kernels.train.loop.prefetch import Carrier
from python_tests.train import neighbourly as make
from python_tests.train.test_checkpoint import signal_during
from python_tests.train.test_tables import COMMAND, read, write

SMALL = f"{COMMAND} --hidden 16 --layers 2 --dropout 0.1 --lr 0.03 --checkpoint m.pt"
NODES = np.arange(240)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def save(y, ends, links=None, ids=NODES, **columns):
    def text(named):
        return "\n".join(",".join(map(str, row)) for row in [named, *zip(*named.values())])  # noqa: B905

    names = np.array([f"n{each}" for each in ids])
    links = {"a": names[ends[0]], "b": names[ends[1]], **(links or {})}
    write(text({"id": names, **columns, "churned": y}), text(links))


def communities(random):
    sources = NODES.repeat(3)
    return NODES % 4, np.stack([sources, random.integers(60, size=720) * 4 + sources % 4])


def predicted():
    return load_predictor("m.pt").predict("n.csv", "l.csv")


def test_communities_are_learnt_beside_any_column_and_under_any_ids(train, random):
    (y, ends), noise = communities(random), random.normal(size=240).round(2)
    save(y, ends, noise=noise, account=random.integers(10**9, size=240))
    assert train(f"{SMALL} --epochs 15")["test_mean"] > 95
    first = predicted()
    save(y, ends, ids=random.permutation(240) + 1000, noise=noise)
    assert np.array_equal(predicted().probabilities, first.probabilities)
    new = random.permutation(240)  # Another graph, in which half of the nodes have a label.
    known = np.where(NODES < 120, y[new].astype(str), "")
    save(known, new.argsort()[communities(random)[1]], noise=noise)
    assert (predicted().values.astype(int) == y[new]).mean() > 0.9
    save([""] * 240, ends[:, 1:], noise=noise)
    with pytest.raises(ValueError, match=r"no node has a label.*--no-neighbor-labels"):
        predicted()


def test_a_model_with_good_columns_needs_no_labels(train, random):
    y, ends = communities(random)
    hint = np.array(list("abcd"))[np.where(random.random(240) < 0.9, y, (y + 1) % 4)]
    save(y, ends, hint=hint)
    train(f"{SMALL} --epochs 25")
    save([""] * 240, communities(random)[1], hint=hint)
    assert (predicted().values.astype(int) == y).mean() > 0.9


@pytest.mark.parametrize(
    "batches", [{}, {"batch_size": 500}, {"model": "sgformer", "batch_size": 500}]
)
def test_no_label_that_a_step_learns_from_is_in_any_nodes_features(random, batches):
    y, ends = communities(random)
    save(y, ends, {"kind": random.choice(["p", "q"], 720)})
    data, settings = read(), Settings(**batches)
    task = prepare(data, settings).task

    def step(seed):
        feed = make_feed(prepare(data, settings, task), settings, cpu := torch.device("cpu"))
        items = feed.begin_epoch(feed.items(0), 0, torch.Generator().manual_seed(seed))
        batch = feed.load(items, 0, Carrier(cpu))
        return feed.x, items[batch.rows] if "model" in batches else items

    shows = []
    for seed in range(4):
        x, learnt = step(seed)
        is_shown = data.train_mask.index_fill(0, learnt, False)
        data.y = torch.where(is_shown, data.y, (data.y + 1) % 4)
        assert torch.equal(step(seed)[0], x) and data.train_mask[learnt].all()
        data.y = (data.y + 1) % 4
        shows.append(not torch.equal(step(seed)[0], x))
    assert any(shows)


def test_random_labels_score_at_chance_even_in_training(train, random):
    """On a ring all nodes look alike, and a label that is shown comes straight back to its node."""
    size = 2000
    ring, y = (
        np.stack([np.arange(size), np.roll(np.arange(size), 1)]),
        random.integers(2, size=size),
    )
    save(y, ring, ids=range(size))
    train(f"{SMALL} --epochs 25")
    losses = [loss for _, loss, _, _ in checkpoint.load(Path("m.pt"))["curves"][0]]
    found = predicted()
    assert (
        min(losses) > 0.65 and (found.values == found.known)[found.split == "train"].mean() < 0.57
    )


def test_held_out_labels_change_no_prediction_and_nor_does_a_rows_own(train, random):
    y, ends = communities(random)
    split, found = np.array(["train", "train", "train", "val", "test"])[NODES % 5], []
    for labels in (y, np.where(split == "test", (y + 1) % 4, y)):
        Path("m.pt").unlink(missing_ok=True)
        save(labels, ends, split=split)
        train(f"{SMALL} --epochs 5")
        found.append(predicted().probabilities)
    save(np.where(split == "train", y, 0), ends, split=split)
    assert np.array_equal(*found) and np.array_equal(predicted().probabilities, found[0])
    save(y, ends[:, 1:])
    before = predicted().probabilities
    save(np.where(NODES == 9, 0, y), ends[:, 1:])
    after = predicted().probabilities
    assert np.array_equal(before[9], after[9]) and not np.array_equal(before, after)


@pytest.mark.parametrize("revealed_by", ["category", "amount", "neighbour"])
def test_a_label_that_only_the_links_columns_reveal_is_learnt(train, random, revealed_by):
    """Each node has one link to its partner and two to others."""
    ends = np.stack(
        [
            np.tile(NODES[::2], 3),
            np.r_[NODES[1::2], *(random.permutation(NODES[1::2]) for _ in "ab")],
        ]
    )
    mark, is_partner = random.integers(2, size=240), np.arange(360) < 120
    y = mark[NODES ^ 1] if revealed_by == "neighbour" else mark[::2].repeat(2)
    is_odd = is_partner & (revealed_by == "neighbour" or y[ends[0]] == 1)
    links = {"kind": np.where(is_odd, "family", "work")}
    if revealed_by == "amount":
        links = {"amount": (random.random(360) + 3 * is_odd).round(2)}
    save(y, ends, links, **{"mark": mark} if revealed_by == "neighbour" else {})
    labels = "" if revealed_by == "neighbour" else "--no-neighbor-labels"
    assert train(f"{SMALL} --epochs 20 {labels}")["test_mean"] > 95
    assert predicted().test_score > 95


def test_skewed_amounts_are_never_predicted_as_negative(train, random):
    size = random.normal(size=240)
    y = (np.exp(2 * size) * (size > -0.5)).round(2)
    save(y, communities(random)[1], size=size.round(3))
    report = train(f"{SMALL} --epochs 40")
    assert report["test_mean"] < 0.6 * report["baselines"]["constant"]
    assert np.array_equal(predicted().known, y)
    save(y, communities(random)[1], size=(size - 5 * (NODES < 99)).round(3))
    assert predicted().values.min() >= 0


@pytest.mark.parametrize(
    "names", [["ok", "fraud"], pytest.param(["a", "b"], marks=pytest.mark.slow)]
)
def test_a_rare_class_is_ranked_and_predicted(train, random, capsys, names):
    y = np.arange(1200) % 40 == 0
    ends, amount = random.integers(1200, size=(2, 300)), random.normal(4 * y, 1).round(2)
    save(np.array(names)[y * 1], ends, ids=range(1200), amount=amount)
    report, found = train(f"{SMALL} --epochs 25"), predicted()
    assert report["metric"] == "ap" and report["test_mean"] > 50
    assert report["baselines"]["constant"] == pytest.approx(2.5)
    is_test, rare = found.split == "test", report["class_names"].index(names[1])
    flagged, table = found.values[is_test] == names[1], found.columns()
    hits = (flagged & y[is_test]).sum()
    expected = {"precision": 100 * hits / flagged.sum(), "recall": 100 * hits / 6, "rows": 6}
    assert hits >= 2 and report["runs"][0]["classes"][rare] == pytest.approx(expected)
    assert f"{expected['recall']:.1f}          6" in capsys.readouterr().out
    assert np.array_equal(
        *(table[k][is_test][flagged] for k in ("probability", f"probability_{names[1]}"))
    )


def test_the_baselines_are_printed_and_kept(train, capsys, monkeypatch):
    write()
    data, command = read(), f"{SMALL} --epochs 3 --lr 0 --resume"
    report = train(command)
    (a, b), votes = data.edge_index.long(), torch.zeros(300)
    signed = (2.0 * data.y - 1) * data.train_mask
    votes.index_add_(0, a, signed[b] * data.edge_weight).index_add_(
        0, b, signed[a] * data.edge_weight
    )
    y = data.y[data.test_mask]
    expected = [
        100 * (guess == y).float().mean().item() for guess in (0, votes[data.test_mask] > 1e-4)
    ]
    assert [report["baselines"][key] for key in ("constant", "vote")] == pytest.approx(expected)
    out = capsys.readouterr().out
    assert "the same model without links" in out and "does not beat" in out.splitlines()[-2]
    monkeypatch.delattr("nasc_kernels.train.loop.run.Run.advance")
    assert train(command)["baselines"] == report["baselines"]


def test_a_resume_on_other_columns_of_either_table_is_refused(train, refusal, random):
    y, ends = communities(random)
    save(y, ends, {"n": np.arange(720) % 7}, m=NODES % 7)
    train(f"{SMALL} --epochs 1")
    for n, m in ((5, 7), (7, 5)):
        save(y, ends, {"n": np.arange(720) % n}, m=NODES % m)
        assert "other data" in refusal(f"{SMALL} --resume")


def test_an_interrupted_run_ends_as_an_unbroken_one(train, monkeypatch):
    write()
    expected = train(f"{SMALL} --epochs 4 --checkpoint whole.pt")
    signal_during(monkeypatch, 0, 2, signal.SIGTERM)
    assert cli.main(f"{SMALL} --epochs 4".split()) == 130
    assert train(f"{SMALL} --epochs 4 --resume")["baselines"] == expected["baselines"]
    weights = (checkpoint.load(Path(name))["state_dict"] for name in ("m.pt", "whole.pt"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*too rare")
def test_many_classes_and_sparse_columns(train, random):
    ids = np.arange(900)
    ends = np.stack([ids.repeat(3), random.integers(20, size=2700) + ids.repeat(3) // 20 * 20])
    save(ids // 20, ends, ids=ids, town=[f"t{at}" for at in random.integers(200, size=900)])
    assert isinstance(prepare(read(), Settings()).x, SparseFeatures)
    report = train(f"{SMALL} --hidden 32 --epochs 15")
    assert report["test_mean"] > 80 and predicted().test_score == report["test_mean"]
    assert "probability_0" not in predicted().columns()


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--backbone sage --batch-size 64",
        "--model gcn --batch-size 64 --fanout all,all",
        "--model sgformer-nasc --batch-size 200",
        "--model gcnii",
    ],
)
def test_weights_reach_the_model(train, options):
    data = make.with_masks(make.pairs(192))
    others = torch.randint(192, (2, 1500))
    data.edge_index = torch.cat([data.edge_index, others], dim=1)
    data.edge_weight = torch.cat([torch.ones(192), torch.full((1500,), 1e-3)])
    torch.save(data, "g.pt")
    command = f"--data g.pt --hidden 16 --layers 2 --epochs 15 --lr 0.05 --dropout 0 {options}"
    weighted, plain = (train(command + more)["test_mean"] for more in ("", " --no-edge-weights"))
    assert weighted > plain + 20
