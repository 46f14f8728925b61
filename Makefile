# Every target sets up what it needs. To use another torch: make test TORCH=torch
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
JOBS ?= 2

BIN := $(abspath $(VENV))/bin
READY := $(VENV)/ready
CSRC := $(shell find csrc -name '*.cpp' -o -name '*.h')
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal
LANES := sanitizers compiled baseline arm oldest triton packaging

.PHONY: install test test-slow lint format bench $(LANES:%=test-%)

install: $(READY)

# A CUDA build of torch brings its own Triton; a CPU build needs one for the interpreter.
# DGL is optional, and pins an old torch that it does not need.
# pip compiles bytecode on one core, so compileall does it instead, skipping files that it cannot.
$(READY): pyproject.toml setup.py $(CSRC)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile '$(TORCH)'
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	if [ "$$(uname)" = Linux ]; then $(BIN)/pip install -q triton; fi
	-$(BIN)/pip install -q --no-deps dgl==1.1.3
	$(BIN)/python -m compileall -qq -j0 $(VENV)/lib || true
	touch $@

test: $(READY)
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(READY)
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
