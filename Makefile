PYTHON ?= python3
BIN := .venv/bin
# Which build of torch: cpu, cuda, or auto for cuda only where there is a GPU.
TORCH ?= auto
INSTALLED := .venv/installed-$(TORCH)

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
	deploy/install-torch.sh $(BIN)/python $(TORCH)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	rm -f .venv/installed-*
	touch $@
