PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-long setup lint

demo: setup
	$(BIN)/rollyard train examples/calculator

test: setup
	$(BIN)/pytest -m "not real_model and not long" --numprocesses 2 --dist loadfile
	$(BIN)/pytest -m real_model

test-long: setup
	$(BIN)/pytest -m long

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
