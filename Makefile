PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin

# On Linux, PyPI has only PyTorch's CUDA build, of several gigabytes. With no NVIDIA driver, take the CPU build.
ifeq ($(shell uname -s)$(shell command -v nvidia-smi),Linux)
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
endif

.PHONY: demo test test-fast test-long test-gpu setup lint

demo: .venv/.base
	$(BIN)/rollyard train examples/calculator

test: setup
	$(BIN)/pytest -m "not long" --numprocesses 4 --dist loadfile --no-loadscope-reorder

test-fast: setup
	$(BIN)/pytest -m "not slow and not real_model and not long" --numprocesses 2 --dist loadfile

test-long: setup
	$(BIN)/pytest -m long

test-gpu: setup
	$(BIN)/pytest tests/engine --device $(DEVICE) -m "not real_model" --ignore tests/engine/test_whole_runs.py --numprocesses 4
	$(BIN)/pytest tests/engine/test_whole_runs.py --device $(DEVICE)
	$(BIN)/python benchmarks/gpu.py --device $(DEVICE) --output build/gpu-speed.md

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/.dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
ifneq ($(TORCH_INDEX),)
	$(BIN)/pip install --constraint constraints.txt --no-deps --retries 1 --extra-index-url $(TORCH_INDEX) torch
endif
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
