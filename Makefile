PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.has-examples
	$(BIN)/python -m examples.mask_rcnn train --out runs/demo --overwrite

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that the demo does not wait for the test tools.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[fast,$*]"
	touch $@
