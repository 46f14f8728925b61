"""Each of the papers' tasks is learned with the edges, and is not without them."""

import pytest
import torch
from sklearn import metrics

import nasc_kernels as nk
from nasc_kernels.train.data.tasks import Task
from nasc_kernels.train.errors import InputError
from python_tests.train import neighbourly as make

RANKINGS = [("roc-auc", 60), ("ap", 76)]
FAST = "--hidden 16 --layers 2 --dropout 0 --lr 0.03 --weight-decay 0 --patience 0"


def scores(train, contents, flags):
    """The reports with the edges and without."""
    bare = make.without_edges(contents) if not isinstance(contents, dict) else None
    bare = bare or {part: list(map(make.without_edges, contents[part])) for part in contents}
    torch.save(contents, "with.pt")
    torch.save(bare, "without.pt")
    with nk.record_calls() as calls:
        reports = [train(f"--data {name}.pt {FAST} {flags}") for name in ("with", "without")]
    is_too_small = "gin" in flags or "transformer" in flags  # PyG's path is the faster one.
    assert calls.fused and (is_too_small or not calls.fallbacks)
    return reports[0]["metric"], *(report["test_mean"] for report in reports)


def graph_lists(make_graph, sizes):
    parts = zip(("train", "val", "test"), sizes, strict=True)
    return {part: [make_graph(index) for index in range(size)] for part, size in parts}


QUICK = [  # Each model and feed, and an attention backbone.
    "--model nasc",
    "--model sgformer --no-global-norm --global-scaling matrix --global-weight-decay 0.01",
    "--model gcn --batch-size 64",
    "--backbone gatv2 --neighbors own --batch-size 64",
    "--backbone gin --neighbors sym",
    "--model gcnii --variant eq10 --alpha 0.3",
    "--model fdgatii --variant eq10 --attention-dropout 0",
    "--model sgformer-nasc --batch-size 200",
]
THOROUGH = [
    "--model nasc --backbone sage --dense --norm batch",
    "--model sgformer-nasc",
    "--model gcn",
    "--model sage --batch-size 64",
    "--backbone gat --heads 2",
    "--backbone transformer --heads 2",
    "--model nasc --batch-size 64 --fanout 2,all",
    "--model nasc --backbone sage --batch-size 64",
    "--model fdgatii --variant eq10 --attention-dropout 0 --batch-size 64",
]


@pytest.mark.parametrize(
    "flags", [*QUICK, *(pytest.param(flags, marks=pytest.mark.slow) for flags in THOROUGH)]
)
def test_single_label_nodes(train, flags):
    epochs = 12 if "batch-size" in flags else 25
    data = make.with_masks(make.pairs(384))
    metric, learned, blind = scores(train, data, f"{flags} --epochs {epochs}")
    assert metric == "accuracy" and learned > 95 and blind < 50


@pytest.mark.parametrize(
    ("metric", "chance"),
    [("micro-f1", 84), *(pytest.param(*case, marks=pytest.mark.slow) for case in RANKINGS)],
)
def test_multi_label_nodes(train, metric, chance):
    data = make.with_masks(make.as_labels(make.pairs(384)))
    _, learned, blind = scores(train, data, f"--metric {metric} --epochs 30")
    assert learned > 97 and blind < chance


def test_inductive_training_over_several_graphs(train):
    graphs = graph_lists(lambda _: make.as_labels(make.pairs(100)), (4, 2, 2))
    metric, learned, blind = scores(train, graphs, "--batch-size 1 --backbone sage --epochs 10")
    assert metric == "micro-f1" and learned > 97 and blind < 92


@pytest.mark.parametrize("model", ["nasc", pytest.param("sgformer-nasc", marks=pytest.mark.slow)])
def test_graph_classification(train, model):
    def labelled(index):
        graph = make.molecule(2 * (index % 2))
        graph.y = graph.y.long().flatten()
        return graph

    flags = f"--model {model} --batch-size 8 --epochs 8"
    metric, learned, blind = scores(train, graph_lists(labelled, (24, 6, 6)), flags)
    assert metric == "accuracy" and learned > 95 and blind == 50


def test_graph_regression(train):
    graphs = graph_lists(lambda index: make.molecule(index % 3), (24, 6, 6))
    metric, learned, blind = scores(train, graphs, "--batch-size 8 --epochs 25 --lr 0.01")
    assert metric == "mae" and learned < 0.08 and blind > 0.2


def test_scores_are_scikit_learns():
    logits, labels = torch.randn(200, 4), (torch.rand(200, 4) < 0.3).float()
    classes = torch.randint(4, (200,))
    cases = [
        (classes, "accuracy", metrics.accuracy_score(classes, logits.argmax(1))),
        (classes, "micro-f1", metrics.f1_score(classes, logits.argmax(1), average="micro")),
        (classes, "roc-auc", metrics.roc_auc_score(classes, logits.softmax(1), multi_class="ovr")),
        (labels, "micro-f1", metrics.f1_score(labels, logits > 0, average="micro")),
        (labels, "roc-auc", metrics.roc_auc_score(labels, logits)),
        (labels, "ap", metrics.average_precision_score(labels, logits)),
        (labels, "mae", metrics.mean_absolute_error(labels, logits) / 100),
    ]
    for y, metric, expected in cases:
        assert Task.of(y.view(200, -1), metric).score(logits, y) == pytest.approx(100 * expected)
    binary, margin = classes % 2, logits[:, 1] - logits[:, 0]
    score = Task.of(binary[:, None], "roc-auc").score(logits[:, :2], binary)
    assert score == pytest.approx(100 * metrics.roc_auc_score(binary, margin))


def test_a_label_with_one_outcome_is_left_out_of_roc_auc():
    y = torch.tensor([[0.0, 1], [1, 1]])
    task = Task.of(y, "roc-auc")
    assert task.score(y, y) == 100
    with pytest.raises(InputError, match="needs both outcomes"):
        task.score(y[:1], y[:1])
