"""`--data FILE`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from nasc_kernels.models import SparseFeatures
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.files import load_file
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
    torch.save(form(**{**tensors, "x": tensors["x"].to_sparse()}), "graph.pt")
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
    np.savez("graph.npz", **arrays, edge_weight=np.ones(30))
    with pytest.warns(UserWarning, match="edge_weight"):
        read("graph.npz")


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
        ("y", lambda y: y.astype(str), "arrays of numbers"),
        ("train_mask", np.flatnonzero, "not node ids"),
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
