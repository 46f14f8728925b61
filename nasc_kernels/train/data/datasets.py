"""The named data sets, through PyG's and OGB's own loaders."""

from __future__ import annotations

import http.client
import os
import re
import urllib.error
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch_geometric import datasets as pyg
from torch_geometric.data import Data, InMemoryDataset, download_google_url
from torch_geometric.utils import index_to_mask, one_hot, scatter

from nasc_kernels.train.data.files import Contents, allow_pyg_data
from nasc_kernels.train.data.generated import communities
from nasc_kernels.train.data.splits import PARTS, SPLITS, with_random_splits, with_sgformer_split
from nasc_kernels.train.errors import InputError, summary

DEFAULT_ROOT = "data"


class _Filtered(pyg.HeterophilousGraphDataset):
    """PyG's loader, for two files of the same collection that its list of names leaves out."""

    def __init__(self, root: str, name: str) -> None:
        self.name = name
        InMemoryDataset.__init__(self, root)
        self.load(self.processed_paths[0])


class _Pokec(InMemoryDataset):
    """The social network of Lim et al. (2021), with gender as the label and -1 for none."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.load(self.processed_paths[0])

    @property
    def raw_file_names(self) -> str:
        return "pokec.mat"

    @property
    def processed_file_names(self) -> str:
        return "data.pt"

    def download(self) -> None:
        download_google_url("1575QYJwJlj7AWuOKMlwVmMz8FcslUncu", self.raw_dir, "pokec.mat")

    def process(self) -> None:
        import scipy.io

        stored = scipy.io.loadmat(self.raw_paths[0])
        x, edges, y = (torch.tensor(stored[key]) for key in ("node_feat", "edge_index", "label"))
        data = Data(x=x.float(), edge_index=edges.long().contiguous(), y=y.flatten().long())
        self.save([data], self.processed_paths[0])


def _named(loader: Callable[..., InMemoryDataset], name: str, root: Path, **options: str) -> Data:
    return loader(str(root), name, **options)[0]


def _in_folder(loader: Callable[[str], InMemoryDataset], folder: str, root: Path) -> Data:
    return loader(str(root / folder))[0]


def _planetoid(name: str, root: Path, split: str) -> Data:
    if split == "sgformer":
        return with_sgformer_split(_named(pyg.Planetoid, name, root))
    return _named(pyg.Planetoid, name, root, split=split)


def _pokec(root: Path) -> Data:
    return with_random_splits(_in_folder(_Pokec, "Pokec", root), num_splits=5)


def _amazon(name: str, root: Path) -> Data:
    return with_random_splits(_named(pyg.Amazon, name, root), per_class=(20, 30))


def _deezer(root: Path) -> Data:
    return with_random_splits(_in_folder(pyg.DeezerEurope, "DeezerEurope", root))


def _ogb(name: str, root: Path) -> Data:
    try:
        from ogb.nodeproppred import PygNodePropPredDataset
    except ImportError:
        raise InputError(f"{name} needs OGB's loader: run pip install ogb") from None
    folder = root / name.replace("-", "_")
    with suppress(OSError):  # OGB takes the empty folders of a failed download for an old release.
        (folder / "raw").rmdir()
        folder.rmdir()
    with allow_pyg_data():  # OGB reads its own cache with torch.load's defaults.
        dataset = PygNodePropPredDataset(name, str(root))
    stored, split = dataset[0], dataset.get_idx_split()
    size, x = stored.num_nodes, stored.x
    if x is None:  # ogbn-proteins has features on its edges only.
        x = scatter(stored.edge_attr, stored.edge_index[1], dim_size=size, reduce="mean")
    data = Data(x=x, edge_index=stored.edge_index, y=stored.y.squeeze(1))
    for part, key in zip(PARTS, ("train", "valid", "test"), strict=True):
        data[f"{part}_mask"] = index_to_mask(split[key], size)
    return data


def _amazon2m(root: Path) -> Data:
    return with_random_splits(_ogb("ogbn-products", root))


def _ppi(root: Path) -> Contents:
    return {part: list(pyg.PPI(str(root / "PPI"), part)) for part in PARTS}


def _peptides(name: str, root: Path) -> Contents:
    parts = {part: list(pyg.LRGBDataset(str(root), name, part)) for part in PARTS}
    graphs = [graph for part in parts.values() for graph in part]
    # Each column is a category of the atom. One-hot, a linear layer is a sum of their embeddings.
    columns = torch.cat([graph.x for graph in graphs]).unbind(1)
    x = torch.cat([one_hot(column.unique(return_inverse=True)[1]) for column in columns], dim=1)
    for graph, rows in zip(graphs, x.split([graph.num_nodes for graph in graphs]), strict=True):
        graph.x = rows
    return parts


class _Entry(NamedTuple):
    load: Callable[..., Contents]
    metric: str = "accuracy"


PLANETOID = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}

CATALOGUE: dict[str, _Entry] = {
    "generated": _Entry(lambda root: communities()),
    **{key: _Entry(partial(_planetoid, name)) for key, name in PLANETOID.items()},
    "chameleon": _Entry(partial(_named, pyg.WikipediaNetwork, "chameleon")),
    "cornell": _Entry(partial(_named, pyg.WebKB, "cornell")),
    "texas": _Entry(partial(_named, pyg.WebKB, "texas")),
    "wisconsin": _Entry(partial(_named, pyg.WebKB, "wisconsin")),
    "actor": _Entry(partial(_in_folder, pyg.Actor, "Actor")),
    "chameleon_filtered": _Entry(partial(_named, _Filtered, "chameleon_filtered")),
    "squirrel_filtered": _Entry(partial(_named, _Filtered, "squirrel_filtered")),
    "tolokers": _Entry(partial(_named, pyg.HeterophilousGraphDataset, "tolokers"), "roc-auc"),
    "minesweeper": _Entry(partial(_named, pyg.HeterophilousGraphDataset, "minesweeper"), "roc-auc"),
    "deezer": _Entry(_deezer),
    "pokec": _Entry(_pokec),
    "photo": _Entry(partial(_amazon, "Photo")),
    "computers": _Entry(partial(_amazon, "Computers")),
    "flickr": _Entry(partial(_in_folder, pyg.Flickr, "Flickr")),
    "reddit": _Entry(partial(_in_folder, pyg.Reddit, "Reddit")),
    "yelp": _Entry(partial(_in_folder, pyg.Yelp, "Yelp"), "micro-f1"),
    "ogbn-arxiv": _Entry(partial(_ogb, "ogbn-arxiv")),
    "ogbn-products": _Entry(partial(_ogb, "ogbn-products")),
    "ogbn-proteins": _Entry(partial(_ogb, "ogbn-proteins"), "roc-auc"),
    "amazon2m": _Entry(_amazon2m),
    "ppi": _Entry(_ppi, "micro-f1"),
    "peptides-func": _Entry(partial(_peptides, "Peptides-func"), "ap"),
    "peptides-struct": _Entry(partial(_peptides, "Peptides-struct"), "mae"),
}
_GRAPH_LISTS = ("ppi", "peptides-func", "peptides-struct")


def canonical(name: str) -> str:
    """The catalogue's spelling of a name. Case, hyphens, underscores and "ogbn" do not matter."""

    def plain(text: str) -> str:
        return re.sub(r"^ogbn|[-_ ]", "", text.lower())

    for known in CATALOGUE:
        if plain(known) == plain(name):
            return known
    raise InputError(
        f"there is no loader for the data set {name!r}: give its file to --data, "
        f"or choose one of {', '.join(CATALOGUE)}"
    )


def load_named(name: str, root: str | os.PathLike[str], split: str = "public") -> Contents:
    """Load any data set of the catalogue, downloading it into `root` if it is not there."""
    name, root = canonical(name), Path(root).expanduser()
    options = {"split": split} if name in PLANETOID else {}
    try:
        return CATALOGUE[name].load(root, **options)
    except InputError:
        raise
    except Exception as error:  # The loaders raise whatever their parsers and HTTP clients do.
        raise InputError(_explain(name, root, error)) from error


def load_dataset(
    name: str, root: str | os.PathLike[str] = DEFAULT_ROOT, *, split: str = "public"
) -> Data:
    """Load a data set of one graph by the name that `nasc-train --dataset` takes.

    Args:
        name: In any letter case.
        root: The folder that holds the data sets in their loaders' layouts, or receives them.
        split: "public", "geom-gcn" or "sgformer", for Cora, CiteSeer and PubMed.

    Returns:
        `x`, `edge_index` and `y` as the loader gives them, and `train_mask`, `val_mask` and
        `test_mask`, each `[nodes]` or `[nodes, splits]`.

    Raises:
        ValueError: In one line, for an unknown name, a failed download or damaged files.
    """
    if split not in SPLITS:
        raise InputError(f"split must be {' or '.join(map(repr, SPLITS))}, got {split!r}")
    if canonical(name) in _GRAPH_LISTS:
        raise InputError(f"{name} is a list of graphs: choose a data set of one graph")
    return load_named(name, root, split)


def _explain(name: str, root: Path, error: Exception) -> str:
    if isinstance(error, zipfile.BadZipFile):  # A loader takes any archive there for a whole one.
        archives = (path for path in root.rglob("*.zip") if not zipfile.is_zipfile(path))
        if (cut := next(archives, None)) is not None:
            return f"{cut} is an unfinished download: delete it to download {name} again"
    if name == "deezer" and _is_network_fault(error):
        return (
            f"deezer is not under {root}, and its download failed ({summary(error)}). PyG's "
            f"address for it is reported dead: put deezer_europe.npz in "
            f"{root / 'DeezerEurope/raw'}, or point --root at a folder that holds it"
        )
    if isinstance(error, urllib.error.HTTPError) and error.code in (401, 403, 404, 410):
        return (
            f"{name} is not under {root}, and {error.url} no longer offers it ({error.code}): "
            "upgrade its loader, or point --root at a folder that holds it"
        )
    if _is_network_fault(error):
        return (
            f"{name} is not under {root} and its download failed ({summary(error)}): "
            "check the network, or point --root at a folder that holds it"
        )
    if isinstance(error, EOFError) and "reading a line" in str(error):
        return f"the loader of {name} asks before it downloads: run the command once in a terminal"
    if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
        return (
            f"cannot keep {name} under {root} ({summary(error)}): "
            "point --root at a writable folder, as the loader stores a processed copy there"
        )
    return (
        f"cannot read {name} under {root} ({summary(error)}): its files may be incomplete, "
        "so move its folder away to download it again"
    )


def _is_network_fault(error: BaseException | None) -> bool:
    """Look down the chain, since fsspec reports any failed request as a missing file."""
    faults = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError)
    while error is not None:
        if isinstance(error, faults) or re.search(r"https?://", str(error).partition("\n")[0]):
            return True
        error = error.__cause__ or error.__context__
    return False
