# Every target sets up what it needs. To use another torch: make test TORCH=torch
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
JOBS ?= 2

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/pip install -q --no-compile
READY := $(VENV)/packages $(VENV)/kernels
CSRC := $(shell find csrc -name '*.cpp' -o -name '*.h')
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal
LANES := sanitizers compiled baseline arm oldest triton packaging

# pip compiles no bytecode here, so Python must keep that of the files that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install test test-slow lint format bench $(LANES:%=test-%)

install: $(READY)

$(VENV)/tools: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(PIP) 'setuptools>=77' pybind11 ninja
	touch $@

# CXX=false leaves the kernels to the next rule, which can run meanwhile and rebuilds only changes.
# A CUDA build of torch brings its own Triton; a CPU build needs one for the interpreter.
# DGL is optional, and pins an old torch that it does not need.
$(VENV)/packages: $(VENV)/tools
	$(PIP) '$(TORCH)'
	CXX=false $(PIP) --no-build-isolation -e '.[dev]'
	if [ "$$(uname)" = Linux ]; then $(PIP) triton; fi
	-$(PIP) --no-deps dgl==1.1.3
	touch $@

$(VENV)/kernels: $(VENV)/tools setup.py $(CSRC)
	MAKEFLAGS= $(BIN)/python setup.py -q build_ext --inplace
	touch $@

test: $(READY)
	$(PYTEST) -m 'not slow and not thorough' $(ARGS)

test-slow: $(READY)
	NASC_THOROUGHNESS=$${NASC_THOROUGHNESS:-1} $(PYTEST) -m 'not slow' $(ARGS)
	$(BIN)/python -m pytest -q -m slow $(ARGS)

$(LANES:%=test-%): test-%: $(READY)
	PATH="$(BIN):$$PATH" TORCH='$(TORCH)' JOBS=$(JOBS) bash .ci/lanes/$*.sh

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CSRC)

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)

bench: $(READY)
	$(BIN)/nasc-bench $(ARGS)
