"""`--data FILE`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.sparse import csr_matrix
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.transforms import ToUndirected
from torch_geometric.utils import to_undirected

from nasc_kernels.models import SparseFeatures
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.files import load_file
from nasc_kernels.train.data.inputs import undirected
from nasc_kernels.train.data.problem import prepare
from python_tests.train import neighbourly as make

MASKS = ("train_mask", "val_mask", "test_mask")


@pytest.fixture
def arrays():
    return {key: value.numpy() for key, value in make.with_masks(make.pairs(30))}


def read(name, **settings):
    return prepare(load_file(Path(name)), Settings(**settings))


def assert_holds(problem, arrays):
    torch.testing.assert_close(problem.x, torch.tensor(arrays["x"]))
    assert problem.y.tolist() == arrays["y"].tolist()
    assert sorted(problem.graph.edge_index.t().tolist()) == sorted(arrays["edge_index"].T.tolist())
    for mask, key in zip(problem.masks.values(), MASKS, strict=True):
        assert all(column.tolist() == arrays[key].tolist() for column in mask.t())


@pytest.mark.parametrize(
    "change",
    [
        lambda a: {},
        lambda a: {"x": a["x"].astype(">f8"), "edge_index": a["edge_index"].astype("uint32")},
        lambda a: {"x": a["x"].astype(bool), "edge_index": a["edge_index"].astype("int16")},
        lambda a: {"y": a["y"][:, None].astype("float64"), "names": np.array(["a", "b"])},
        lambda a: {key: a[key].astype("uint8") for key in MASKS},
        lambda a: {key: np.stack([a[key]] * 2) for key in MASKS},
        lambda a: {"train_mask": np.stack([a["train_mask"]] * 2, axis=1)},
    ],
)
def test_npz_is_read_in_its_usual_forms(arrays, change):
    np.savez("graph.npz", **{**arrays, **change(arrays)})
    assert_holds(read("graph.npz"), arrays)


def test_the_keys_of_platonovs_files_are_read(arrays):
    masks = {f"{key}s": arrays[key][None] for key in MASKS}
    once = arrays["edge_index"].T[::2]
    np.savez("graph.npz", node_features=arrays["x"], node_labels=arrays["y"], edges=once, **masks)
    assert_holds(read("graph.npz"), arrays)


@pytest.mark.parametrize("form", [Data, dict])
def test_torch_files_are_read(arrays, form):
    tensors = {key: torch.tensor(value) for key, value in arrays.items()}
    torch.save(
        form(**{**tensors, "x": tensors["x"].to_sparse(), "y": tensors["y"].to(torch.uint16)}),
        "graph.pt",
    )
    assert_holds(read("graph.pt"), arrays)


def test_edges_and_features_follow_the_settings(arrays):
    x = np.zeros((30, 100), dtype="float32")
    x[1, :2] = 1, 3
    np.savez("graph.npz", **{**arrays, "x": x, "edge_index": np.array([[0], [1]])})
    for edges, expected in ("flipped", [[1], [0]]), ("undirected", [[0, 1], [1, 0]]):
        assert read("graph.npz", edges=edges).graph.edge_index.tolist() == expected
    features = read("graph.npz", features="sum").x
    assert isinstance(features, SparseFeatures) and features._values.tolist() == [0.25, 0.75]


@pytest.mark.parametrize("blank", [-1, np.nan])
def test_nodes_outside_the_masks_need_no_label(arrays, train, blank):
    arrays["y"] = np.concatenate([[blank], arrays["y"][1:]])
    np.savez("graph.npz", **arrays)
    assert train("--data graph.npz --epochs 2")["metric"] == "accuracy"


def test_what_could_mislead_gets_a_warning(arrays):
    np.savez("graph.npz", **{**arrays, "test_mask": arrays["train_mask"]})
    with pytest.warns(UserWarning, match="in two masks"):
        read("graph.npz")
    np.savez("graph.npz", **arrays, edge_weight=-np.ones(30))
    with pytest.warns(UserWarning, match="edge_weight is not used"):
        assert read("graph.npz").weight is None


def test_splits_may_list_nodes(arrays):
    lists = [np.flatnonzero(arrays[key]) for key in MASKS]
    rest = {key: value for key, value in arrays.items() if key not in MASKS}
    for names in (MASKS, ("train_idx", "valid_idx", "test_idx"), ("idx_train", "val", "test")):
        np.savez("graph.npz", **rest, **dict(zip(names, lists, strict=True)))
        assert_holds(read("graph.npz"), arrays)


def test_edges_in_both_directions_are_not_doubled(arrays):
    edges = arrays["edge_index"].T
    rest = {key: value for key, value in arrays.items() if key != "edge_index"}
    for listed in (edges, np.concatenate([edges[:10], edges[10::2]])):
        np.savez("graph.npz", **rest, edges=listed, edge_weight=listed.sum(1))
        problem = read("graph.npz")
        assert_holds(problem, arrays)
        assert problem.weight.tolist() == problem.graph.edge_index.sum(0).tolist()


def test_undirected_edges_are_pygs_with_the_mean_weight():
    edges, weight = torch.randint(9, (2, 60)), torch.rand(60)
    torch.testing.assert_close(
        undirected(edges, 9, weight), to_undirected(edges, weight, 9, "mean"), check_dtype=False
    )


def test_pygs_own_files_are_read(arrays):
    data = ToUndirected()(Data(**{key: torch.tensor(value) for key, value in arrays.items()}))
    torch.save(data, "graph.pt")
    assert_holds(read("graph.pt"), arrays)
    torch.save(data.clone().update({"edge_index": EdgeIndex(data.edge_index)}), "graph.pt")
    assert_holds(read("graph.pt"), arrays)
    InMemoryDataset.save([data], "graph.pt")
    assert_holds(read("graph.pt"), arrays)
    InMemoryDataset.save([make.molecule(index % 3) for index in range(15)], "graphs.pt")
    parts = read("graphs.pt").parts
    assert [len(part) for part in parts.values()] == [9, 3, 3]
    assert all(torch.equal(graph.edge_index, make.pairs(8).edge_index) for graph in parts["val"])


def test_csr_parts_and_text_labels_without_a_split(arrays):
    matrices = {
        "adj": csr_matrix((np.ones(30), arrays["edge_index"])),
        "attr": csr_matrix(arrays["x"]),
    }
    parts = {
        f"{name}_{key}": getattr(matrix, key)
        for name, matrix in matrices.items()
        for key in ("data", "indices", "indptr", "shape")
    }
    labels = np.array(["a", "b", "c"])[arrays["y"]]
    labels[0] = ""
    np.savez("graph.npz", **parts, labels=labels)
    problem = read("graph.npz")
    torch.testing.assert_close(problem.x, torch.tensor(arrays["x"]))
    assert problem.y[1:].tolist() == arrays["y"][1:].tolist() and problem.graph.num_edges == 30
    assert sum(problem.masks.values()).flatten().tolist() == [0] + [1] * 29


def test_sparse_features_stay_sparse(train):
    size = 200_000  # Dense, they would take 160 GB.
    nodes = torch.arange(size)
    x = torch.sparse_coo_tensor(nodes.repeat(2, 1), torch.ones(size), check_invariants=True)
    torch.save({"x": x, "edge_index": nodes.view(2, -1), "y": nodes % 2}, "graph.pt")
    assert train("--data graph.pt --hidden 2 --layers 1 --epochs 1 --features sum")["runs"]


def test_the_task_is_told_from_the_targets(refusal):
    def task(y, **settings):
        np.savez("graph.npz", x=np.ones((1900, 1)), edge_index=np.zeros((2, 0), int), y=y)
        found = read("graph.npz", **settings).task
        return found.kind, found.out_channels

    nodes = np.arange(1900)
    assert task(np.eye(4)[nodes % 4]) == ("single-label", 4)
    assert task(np.eye(4)[nodes % 4], metric="micro-f1") == ("multi-label", 4)
    assert task(nodes % 600) == ("single-label", 600)
    assert task(nodes * 7 % 3500) == ("regression", 1)
    assert task(nodes % 50 * 70, metric="mae") == ("regression", 1)
    assert "add --metric mae if they are amounts" in refusal("--data graph.npz")


@pytest.mark.parametrize("key", ["x", "edge_index", "y", *MASKS])
def test_a_missing_key_gets_one_line(arrays, refusal, key):
    del arrays[key]
    np.savez("graph.npz", **arrays)
    assert f"has no {key}: add it" in refusal("--data graph.npz")


@pytest.mark.parametrize(
    ("key", "change", "advice"),
    [
        ("x", lambda x: x[:, 0], "x must have shape [nodes, features]"),
        ("x", lambda x: np.where(np.arange(30)[:, None] == 7, np.nan, x), "NaN or inf at node 7"),
        ("x", lambda x: x.astype(object), "dense arrays of numbers"),
        ("edge_index", lambda e: e + 1, "index 30"),
        ("edge_index", lambda e: e * 10**12, "numbering the rows of x from 0"),
        ("edge_index", lambda e: e.T, "shape [2, edges]"),
        ("edge_index", lambda e: e.astype(float), "two rows of integers"),
        ("y", lambda y: y[:-1], "each of the 30 nodes"),
        ("y", lambda y: y - 1, "the class -1"),
        ("y", lambda y: y * 10**9, "number the classes from 0"),
        ("y", lambda y: y * np.nan, "NaN"),
        ("x", lambda x: x.astype(str), "array of numbers"),
        ("train_mask", lambda mask: np.flatnonzero(mask) + 30, "node numbers below 30"),
        ("train_mask", lambda mask: mask[1:].astype(int), "True or False for each of the 30"),
        ("val_mask", np.zeros_like, "val_mask selects no node"),
    ],
)
def test_a_bad_array_gets_one_line(arrays, refusal, key, change, advice):
    np.savez("graph.npz", **{**arrays, key: change(arrays[key])})
    assert advice in refusal("--data graph.npz")


def test_a_missing_or_damaged_file_gets_one_line(arrays, refusal):
    assert "there is no file absent.npz" in refusal("--data absent.npz")
    np.savez("graph.npz", **arrays)
    for name in ("cut.npz", "cut.pt"):
        for size in (0, 100):
            Path(name).write_bytes(Path("graph.npz").read_bytes()[:size])
            assert f"cannot read {name}" in refusal(f"--data {name}")


@pytest.mark.parametrize(
    ("stored", "advice"),
    [
        (Data(x=Path("a")), "not loaded as it could run code"),
        (torch.ones(2), "holds a Tensor"),
        ({"train": [make.molecule()]}, "at least one Data under 'val'"),
        (dict.fromkeys(("train", "val", "test"), (Data(),)), "a list"),
        ({part: [Data()] for part in ("train", "val", "test")}, "in train graph 0"),
        ({"train": [make.molecule()], "val": [make.pairs(4)], "test": [make.pairs(4)]}, "columns"),
    ],
)
def test_a_torch_file_of_something_else_gets_one_line(refusal, stored, advice):
    torch.save(stored, "graph.pt")
    assert advice in refusal("--data graph.pt")
