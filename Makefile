# Everything is installed into .venv, at first use and again when its inputs change.

PYTHON ?= python3
TORCH ?= torch==2.13.0
# More than the cores, since many tests wait for their ranks.
JOBS ?= $(shell expr $$(nproc) + 2)
BIN := .venv/bin
NATIVE := $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

# Container images often set this, and each process of a test would then compile ddpwatch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-replayed test-extended test-stacks lint

demo: .venv/installed
	$(BIN)/ddpwatch demo

# Files are handed out in the order that tests/conftest.py gives them.
test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=$(JOBS) --maxprocesses=8 --dist=loadfile --no-loadscope-reorder

test-replayed: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m replayed

test-extended: .venv/installed-dev
	$(BIN)/pytest -m extended

test-stacks: .venv/installed-stacks
	$(BIN)/pytest --numprocesses=$(JOBS) --maxprocesses=4 --dist=loadfile -m stacks tests/stacks

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run -Werror $(NATIVE)

.venv/torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	touch $@

BUILD_INPUTS := .venv/torch pyproject.toml setup.py CMakeLists.txt $(filter csrc/%,$(NATIVE))

# The demo runs on the CPU, so it does not wait for nvcc.
.venv/installed: $(BUILD_INPUTS)
	DDPWATCH_CUDA=$${DDPWATCH_CUDA:-0} $(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/installed

# Not ".[stacks]", which would build the kernels again.
.venv/installed-stacks: .venv/installed-dev
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet "$(TORCH)" "ddpwatch[stacks]"
	touch $@
