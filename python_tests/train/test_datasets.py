"""The catalogue. Data that is not at hand is generated in the raw format of its real loader."""

import errno
import io
import json
import urllib.error
import urllib.request
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.io import savemat
from torch_geometric.io import fs
from torch_geometric.utils import to_scipy_sparse_matrix

from nasc_kernels.train import load_dataset
from nasc_kernels.train.data.datasets import CATALOGUE, canonical, load_named
from python_tests.train import neighbourly as make

NODES = 300
SMALL = "--hidden 16 --layers 2 --dropout 0 --lr 0.03 --weight-decay 0 --runs 1 --epochs 25"


def raw(folder):
    path = Path("data", folder)
    path.mkdir(parents=True)
    return path


def thirds():
    return [list(range(start, NODES, 6)) for start in (1, 3, 5)]


def write_graphsaint(name, data):
    folder, matrix = raw(f"{name}/raw"), to_scipy_sparse_matrix(data.edge_index).tocsr()
    parts = {key: getattr(matrix, key) for key in ("data", "indices", "indptr", "shape")}
    np.savez(folder / "adj_full.npz", **parts)
    np.save(folder / "feats.npy", data.x)
    (folder / "class_map.json").write_text(json.dumps(dict(enumerate(data.y.tolist()))))
    roles = dict(zip(("tr", "va", "te"), thirds(), strict=True))
    (folder / "role.json").write_text(json.dumps(roles))


def write_reddit(data):
    folder, matrix = raw("Reddit/raw"), to_scipy_sparse_matrix(data.edge_index)
    kinds = np.arange(NODES) % 3 + 1
    np.savez(folder / "reddit_data.npz", feature=data.x, label=data.y, node_types=kinds)
    sparse.save_npz(folder / "reddit_graph.npz", matrix)


def write_amazon(name, data):
    matrices = {"adj": to_scipy_sparse_matrix(data.edge_index), "attr": data.x.numpy()}
    arrays = {
        f"{prefix}_{key}": getattr(sparse.csr_matrix(matrix), key)
        for prefix, matrix in matrices.items()
        for key in ("data", "indices", "indptr", "shape")
    }
    path = raw(f"{name}/raw") / f"amazon_electronics_{name.lower()}.npz"
    np.savez(path, labels=data.y, **arrays)


def write_deezer(data):
    path = raw("DeezerEurope/raw") / "deezer_europe.npz"
    np.savez(path, features=data.x, target=data.y, edges=data.edge_index.t())


def write_pokec(data):
    data.y[:6] = -1
    arrays = {"node_feat": data.x, "edge_index": data.edge_index[:, ::2], "label": data.y}
    savemat(raw("Pokec/raw") / "pokec.mat", {key: each.numpy() for key, each in arrays.items()})


def write_filtered(data):
    masks = {f"{key}s": mask[None] for key, mask in make.with_masks(data) if "mask" in key}
    path = raw("squirrel_filtered/raw") / "squirrel_filtered.npz"
    np.savez(
        path, node_features=data.x, node_labels=data.y, edges=data.edge_index.t()[::2], **masks
    )


def write_ogb(name, split, data):
    pytest.importorskip("ogb")
    folder, edges = raw(f"ogbn_{name}/raw"), data.edge_index.t()[::2]
    (folder.parent / "RELEASE_v1.txt").touch()
    tables = {"edge": edges, "num-node-list": [NODES], "num-edge-list": [len(edges)]}
    tables |= {"node-feat": data.x, "node_year": data.y, "node_species": data.y}
    if name == "proteins":  # Its features are on the edges, and its labels are many.
        del tables["node-feat"]
        tables["edge-feat"] = torch.eye(3)[data.y[::2]]
        make.as_labels(data)
    for key, table in {**tables, "node-label": data.y}.items():
        form = "%f" if "feat" in key else "%d"
        np.savetxt(folder / f"{key}.csv.gz", np.asarray(table), form, ",")
    splits = raw(f"ogbn_{name}/split/{split}")
    for part, nodes in zip(("train", "valid", "test"), thirds(), strict=True):
        np.savetxt(splits / f"{part}.csv.gz", nodes, "%d")


def write_ppi(_):
    pytest.importorskip("networkx")
    folder = raw("PPI/raw")
    for part in ("train", "valid", "test"):
        data = make.as_labels(make.pairs(NODES))
        links = [{"source": a, "target": b} for a, b in data.edge_index.t().tolist()]
        graph = {"nodes": [{"id": node} for node in range(NODES)], "links": links}
        (folder / f"{part}_graph.json").write_text(json.dumps(graph))
        np.save(folder / f"{part}_feats.npy", data.x)
        np.save(folder / f"{part}_labels.npy", data.y)
        np.save(folder / f"{part}_graph_id.npy", np.arange(NODES) // 150)


def write_peptides(name):
    folder = raw(f"peptides-{name}/raw")
    for part in ("train", "val", "test"):
        graphs = []
        for graph in (make.molecule(index % 3) for index in range(16)):
            atoms = torch.stack([5 + 2 * graph.x.argmax(1), torch.zeros(8).long()], dim=1)
            y = graph.y if name == "struct" else (graph.y > torch.tensor([0.2, 0.7])).float()
            graphs.append((atoms, torch.zeros(8, 3), graph.edge_index, y))
        torch.save(graphs, folder / f"{part}.pt")


WRITERS = {
    "flickr": lambda data: write_graphsaint("Flickr", data),
    "yelp": lambda data: write_graphsaint("Yelp", make.as_labels(data)),
    "reddit": write_reddit,
    "photo": lambda data: write_amazon("Photo", data),
    "computers": lambda data: write_amazon("Computers", data),
    "deezer": write_deezer,
    "pokec": write_pokec,
    "squirrel_filtered": write_filtered,
    "ogbn-arxiv": lambda data: write_ogb("arxiv", "time", data),
    "ogbn-products": lambda data: write_ogb("products", "sales_ranking", data),
    "ogbn-proteins": lambda data: write_ogb("proteins", "species", data),
    "amazon2m": lambda data: write_ogb("products", "sales_ranking", data),
    "ppi": write_ppi,
    "peptides-func": lambda _: write_peptides("func"),
    "peptides-struct": lambda _: write_peptides("struct"),
}


ALIKE = ("yelp", "computers", "ogbn-products", "amazon2m", "peptides-func")  # In their files' form.


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ALIKE)) for name in WRITERS]
)
def test_trains_through_the_real_loader(train, name):
    WRITERS[name](make.pairs(NODES))
    flags = "--batch-size 4" if "peptides" in name else ""
    report = train(f"--dataset {name} {SMALL} --input-dropout 0 --skip nasc --alpha node {flags}")
    assert report["metric"] == CATALOGUE[name].metric
    score = report["test_mean"]
    assert score > 95 or (report["metric"] == "mae" and score < 0.1), score
    assert train(f"--dataset {name} {SMALL} --epochs 1")["runs"]  # Now from the loader's cache.


def test_splits_are_drawn_for_data_sets_without():
    write_amazon("Photo", make.pairs(NODES))
    write_deezer(make.pairs(NODES))
    photo, deezer = load_dataset("photo"), load_dataset("deezer")
    for mask, count in ((photo.train_mask, 20), (photo.val_mask, 30)):
        assert all(photo.y[split].bincount().tolist() == [count] * 3 for split in mask.t())
    assert (deezer.train_mask.sum(0) == 150).all() and (deezer.val_mask.sum(0) == 75).all()
    for data in (photo, deezer):
        assert (data.train_mask.int() + data.val_mask + data.test_mask == 1).all()
        assert data.train_mask.unique(dim=1).size(1) == 10


def test_sgformers_split_of_cora(data_root):
    data = load_dataset("cora", data_root, split="sgformer")
    assert int(data.train_mask.nonzero().sum()) == 196831
    assert (int(data.val_mask.sum()), int(data.test_mask.sum())) == (500, 1000)
    assert not (data.train_mask.int() + data.val_mask + data.test_mask > 1).any()


def test_names_are_taken_in_any_spelling():
    names = ["CiteSeer", "Arxiv", "OGBN_Products", "chameleon-filtered", "Peptides_Func"]
    known = ["citeseer", "ogbn-arxiv", "ogbn-products", "chameleon_filtered", "peptides-func"]
    assert list(map(canonical, names)) == known
    with pytest.raises(ValueError, match="PPI is a list of graphs"):
        load_dataset("PPI")


@pytest.mark.parametrize("name", [name for name in CATALOGUE if name != "generated"])
def test_a_failed_download_says_what_to_do(monkeypatch, name):
    if "ogbn" in name or name == "amazon2m":
        pytest.importorskip("ogb")

    def urlopen(*_, **__):
        raise urllib.error.URLError("no route")

    def copy(url, *_, **__):
        raise FileNotFoundError(url)  # What fsspec makes of any failed request.

    monkeypatch.setattr(urllib.request, "urlopen", urlopen)
    monkeypatch.setattr(fs, "cp", copy)
    for _ in range(2):  # The first try must leave nothing that confuses the second.
        with pytest.raises(ValueError, match=r"^[^\n]*download failed[^\n]*point --root[^\n]*$"):
            load_named(name, "data")


def test_ogbs_question_without_a_terminal_gets_one_line(monkeypatch, refusal):
    pytest.importorskip("ogb")
    response = Mock(**{"info.return_value": {"Content-Length": 2**31}})
    monkeypatch.setattr(urllib.request, "urlopen", lambda _: response)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert "once in a terminal" in refusal("--dataset ogbn-products")


def test_the_real_cause_of_a_failed_download_is_named(monkeypatch, refusal):
    def gone(url, **_):
        raise urllib.error.HTTPError(url, 404, "Not Found", {}, None)

    monkeypatch.setattr(urllib.request, "urlopen", gone)
    assert "put deezer_europe.npz in data/DeezerEurope/raw" in refusal("--dataset deezer")
    assert "no longer offers it (404)" in refusal("--dataset tolokers")
    pytest.importorskip("ogb")
    Path("data/arxiv.zip").write_bytes(b"PK\x03\x04 cut short")
    response = Mock(**{"info.return_value": {"Content-Length": 9}})
    monkeypatch.setattr(urllib.request, "urlopen", lambda _: response)
    assert "data/arxiv.zip is an unfinished download" in refusal("--dataset ogbn-arxiv")


def test_damaged_files_and_a_read_only_root_get_one_line(monkeypatch, refusal):
    (raw("DeezerEurope/raw") / "deezer_europe.npz").write_text("cut short")
    assert "move its folder away" in refusal("--dataset deezer")

    def refuse(path, **_):
        raise OSError(errno.EROFS, "Read-only file system", path)

    monkeypatch.setattr(fs, "makedirs", refuse)
    assert "point --root at a writable folder" in refusal("--dataset deezer")


@pytest.mark.parametrize(
    ("name", "nodes", "edges", "features"),
    [
        ("cora", 2708, 10556, 1433),
        ("texas", 183, 325, 1703),
        ("chameleon_filtered", 890, 17708, 2325),
    ],
)
def test_real_data_has_the_published_size(data_root, name, nodes, edges, features):
    data = load_dataset(name, data_root, split="geom-gcn")
    assert (data.num_nodes, data.num_edges, data.num_features) == (nodes, edges, features)
    assert data.train_mask.shape == (nodes, 10)
