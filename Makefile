PYTHON ?= python3
BIN := .venv/bin
FOLDERS := schema static_alloc interpreter tools

.PHONY: demo test lint types record bench

demo: .venv/installed
	$(BIN)/microtwin run examples/digits/digits_int8.tflite examples/digits/seven.png --labels examples/digits/labels.txt

test: lint types
	$(BIN)/pytest -n auto

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow setuptools' package-dir mapping, so it gets a tree of links.
types: .venv/installed-dev
	@mkdir -p build/typing/microtwin
	@for folder in $(FOLDERS); do ln -sfn ../../../$$folder build/typing/microtwin/$$folder; done
	$(BIN)/mypy

# Stores the TFLM wheel's answers to the generated cases, for machines that cannot install it.
record: .venv/installed-dev
	MICROTWIN_RECORD=1 $(BIN)/pytest tests/interpreter/kernels -k test_generated

bench: .venv/installed-dev
	$(BIN)/pytest bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@ .venv/installed
