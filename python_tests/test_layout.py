"""Imports point down the list of folders only."""

import ast
from pathlib import Path

import nasc_kernels

ROOT = Path(nasc_kernels.__file__).parent
TOP_DOWN = [
    *("bench", "train", "__main__", "__init__", "fusion", "models", "nn", "ops"),
    *("graph", "runtime", "backends"),
]
SOURCES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}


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
