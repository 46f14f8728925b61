"""The package's layers: who may import what, and who may know what."""

import ast
import graphlib
import inspect
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import nasc_kernels
from nasc_kernels import backends
from nasc_kernels.backends import no_shortcuts
from nasc_kernels.backends.interface import Backend
from python_tests.support import BACKENDS

ROOT = Path(nasc_kernels.__file__).parent
TOP_DOWN = [
    *(
        "bench",
        "train",
        "__main__",
        "__init__",
        "fusion",
        "models",
        "nn",
        "messages",
        "capture",
        "edges",
    ),
    *("routing", "ops", "graph", "runtime", "backends"),
]
SOURCES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
MODULES = {path.with_suffix("").parts for path in SOURCES}


def test_imports_are_absolute_and_point_down():
    for path, tree in SOURCES.items():
        rank = TOP_DOWN.index(path.parts[0].removesuffix(".py"))
        for node in ast.walk(tree):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[0] == "nasc_kernels":
                    target = parts[1] if parts[1:] and parts[1] in TOP_DOWN else "__init__"
                    assert TOP_DOWN.index(target) >= rank, f"{path} imports {'.'.join(parts)}"


def imported_modules(tree):
    """Each of the package's modules that is imported anywhere in this one, as a tuple of names."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *parts in ((prefix + alias.name).split(".") for alias in node.names):
                if top == "nasc_kernels":
                    places = (tuple(parts), (*parts, "__init__"), tuple(parts[:-1]))
                    yield next(filter(MODULES.__contains__, places), (*parts[:-1], "__init__"))


def circle_in(sources):
    """Files and folders of one folder that import each other in a ring, or None."""
    needs = defaultdict(set)
    for path, tree in sources.items():
        own = path.with_suffix("").parts
        for other in set(imported_modules(tree)) - {own}:
            depth = next(i for i, name in enumerate(own, 1) if name != other[i - 1])
            needs["/".join(own[:depth])].add("/".join(other[:depth]))
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_folder_has_an_import_circle():
    assert circle_in(SOURCES) is None


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("graph/streams.py", "def late():\n    from nasc_kernels.graph.graph import Graph"),
        ("graph/streams.py", "if TYPE_CHECKING:\n    from nasc_kernels.graph import Graph"),
        ("backends/reference/ragged.py", "import nasc_kernels.backends.reference.sample"),
        ("backends/interface/dtypes.py", "from nasc_kernels.backends.cpu import extension"),
    ],
)
def test_a_circle_would_be_found(path, code):
    circle = circle_in(SOURCES | {Path(path): ast.parse(code)})
    assert any(path.startswith(place) for place in circle)


def private_reads(tree):
    """Names with one leading underscore that are read from other objects, or imported."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            names = [str(getattr(node.args[1], "value", ""))]
        else:
            continue
        yield from (name for name in names if name[:1] == "_" and name[:2] != "__")


def private_definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def test_only_compat_reads_private_names_of_other_packages():
    others = {path: tree for path, tree in SOURCES.items() if path != Path("runtime/compat.py")}
    own = {name for tree in others.values() for name in private_definitions(tree)}
    own |= {"_replace", "_asdict", "_make", "_fields"}  # NamedTuple's public methods.
    assert {
        (str(p), n) for p, t in others.items() for n in private_reads(t) if n not in own
    } == set()


def test_only_its_folder_reads_a_graphs_private_fields():
    fields = set(vars(nasc_kernels.Graph(torch.tensor([[0], [0]]))))
    for path, tree in SOURCES.items():
        assert path.parts[0] == "graph" or not fields & set(private_reads(tree)), path


@pytest.mark.parametrize("name", BACKENDS)
def test_a_back_end_has_the_interfaces_signatures(name):
    backend = backends.load(name)
    assert (name != "reference") == backend.HAS_KERNELS
    for key, declared in inspect.getmembers(Backend):
        if inspect.isfunction(declared) and key[0] != "_":
            found = getattr(backend, key)
            if found.__module__ == no_shortcuts.__name__ and not key.endswith("_pays"):
                continue
            parameters = list(inspect.signature(declared, eval_str=True).parameters.values())[1:]
            assert (
                list(inspect.signature(found, eval_str=True).parameters.values()) == parameters
            ), key
