"""Imports point down the list of layers only."""

import ast
from pathlib import Path

import nasc_kernels

ROOT = Path(nasc_kernels.__file__).parent
TOP_DOWN = [
    *("bench", "train", "__main__", "__init__", "comparison", "models", "nn", "ops"),
    *("environment", "measure", "backends", "graph"),
]


def test_imports_point_down():
    for path in ROOT.rglob("*.py"):
        rank = TOP_DOWN.index(path.relative_to(ROOT).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[0] == "nasc_kernels":
                    target = parts[1] if parts[1:] and parts[1] in TOP_DOWN else "__init__"
                    assert TOP_DOWN.index(target) >= rank, f"{path} imports {'.'.join(parts)}"
