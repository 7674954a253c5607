PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test test-long lint

demo: $(INSTALLED)
	$(BIN)/rescind demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not long'

test-long: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -m long

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
