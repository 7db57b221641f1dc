# Everything is installed into .venv, at first use and again when its inputs change. The training
# libraries of tests/stacks need a later Python and torch, so they go into .venv-stacks.

PYTHON ?= python3
TORCH ?= torch==2.13.0
# More than the cores, since many tests wait for their ranks.
JOBS ?= $(shell expr $$(nproc) + 2)
# A path, or a version for uv to find or download. With micromamba, it comes from conda-forge.
STACKS_PYTHON ?= $(if $(shell command -v micromamba),.venv-python/bin/python,3.12)
BIN := .venv/bin
NATIVE := $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

# Container images often set this, and each process of a test would then compile ddpwatch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-replayed test-extended test-stacks test-newest lint

demo: .venv/installed
	$(BIN)/ddpwatch demo --output ddpwatch-demo

# Files are handed out in the order that tests/conftest.py gives them.
test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=$(JOBS) --maxprocesses=8 --dist=loadfile --no-loadscope-reorder

test-replayed: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m replayed

# No more than the cores: each file keeps four ranks busy, and gloo spins while it waits for one.
TEST_STACKS := bin/pytest --numprocesses=$(shell nproc) --maxprocesses=4 --dist=loadfile \
	--no-loadscope-reorder tests/stacks
STACKS_TOOLS := .venv/installed-dev $(filter .venv-python/%,$(STACKS_PYTHON))

# Makes the environment $(1), with the requirements that it reads from its input.
install_stacks = $(BIN)/uv venv --quiet --clear --python $(STACKS_PYTHON) $(1) && \
	DS_ACCELERATOR=cpu DDPWATCH_CUDA=0 $(BIN)/uv pip install --python $(1) --editable . -r -

test-stacks: .venv-stacks/installed
	.venv-stacks/$(TEST_STACKS) -m "stacks and not extended"

test-extended: .venv/installed-dev .venv-stacks/installed
	$(BIN)/pytest -m "extended and not stacks"
	.venv-stacks/$(TEST_STACKS) -m extended

test-newest: $(STACKS_TOOLS)
	sed 's/==[^ ]*//' tests/stacks/requirements.txt | ($(call install_stacks,.venv-newest))
	.venv-newest/$(TEST_STACKS) -m stacks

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

.venv-python/bin/python:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-python --channel conda-forge python=3.12

.venv-stacks/installed: tests/stacks/requirements.txt $(BUILD_INPUTS) | $(STACKS_TOOLS)
	($(call install_stacks,.venv-stacks)) < $<
	touch $@
