PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-fast test-long setup lint

demo: .venv/.base
	$(BIN)/rollyard train examples/calculator

test: setup
	$(BIN)/pytest -m "not long" --numprocesses 4 --dist loadfile --no-loadscope-reorder

test-fast: setup
	$(BIN)/pytest -m "not slow and not real_model and not long" --numprocesses 2 --dist loadfile

test-long: setup
	$(BIN)/pytest -m long

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/.dev

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
