# Each target installs what it needs into .venv. PYTHON=python3.15 selects the interpreter of a new
# .venv, and TORCH=torch==2.11.0 a torch release.
PYTHON ?= python3
TORCH ?= torch
TEST_WORKERS ?= 2
BIN := .venv/bin
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
CMAKE_LISTS := CMakeLists.txt $(shell find csrc -name CMakeLists.txt)

.PHONY: demo test lint bench

demo: .venv/kanext
	$(BIN)/kanext run demo --out runs/demo

# One thread per worker: OpenMP threads busy-wait, and would slow down the other workers.
test: .venv/group-test .venv/peers
	PATH="$(abspath $(BIN)):$$PATH" OMP_NUM_THREADS=1 pytest -n $(TEST_WORKERS) --dist loadfile --no-loadscope-reorder

bench: .venv/group-test .venv/peers
	$(BIN)/pytest bench/ --benchmark

lint: .venv/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

# For scripts/check_gpu.sh on a machine without a network.
build/peers: bench/requirements.txt
	$(PYTHON) -m pip install --no-deps --upgrade --target $@ $(shell grep kan== $<)

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("kanext needs Python 3.14 or newer: set PYTHON, as in make PYTHON=python3.14")'
	$(PYTHON) -m venv .venv

.venv/kanext: pyproject.toml setup.py $(CMAKE_LISTS) $(filter csrc/%,$(NATIVE)) | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e .
	touch $@

.venv/group-%: pyproject.toml | .venv/kanext
	$(BIN)/pip install --group $*
	touch $@

.venv/peers: bench/requirements.txt | .venv/kanext
	$(BIN)/pip install --no-deps -r bench/requirements.txt
	touch $@
