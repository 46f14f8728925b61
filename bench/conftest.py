import os

import pytest

# torch reads this once, so it is set before any benchmark imports torch.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nasc_kernels benchmarks")
    group.addoption("--graph", default="tolokers-like", help="as nasc-bench's --dataset")
    group.addoption("--root", default="data", help="where real data sets are")
    group.addoption("--device", default="cpu")
    group.addoption("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
