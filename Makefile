PYTHON ?= python3
BIN := .venv/bin
FOLDERS := schema static_alloc interpreter tools
READERS ?= model c_array golden log
SECONDS ?= 600

.PHONY: demo test lint types record bench fuzz docs

demo: .venv/installed
	$(BIN)/microtwin run examples/digits/digits_int8.tflite examples/digits/seven.png --labels examples/digits/labels.txt

test: lint types
	$(BIN)/pytest -n auto --dist loadgroup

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

# make fuzz READERS=model SECONDS=60
fuzz: .venv/installed-fuzz
	MICROTWIN_MUTANTS=10000 $(BIN)/pytest tests/fuzz -k "$(subst $() , or ,$(READERS))"
	@for reader in $(READERS); do \
		PYTHONPATH=tests $(BIN)/python -m fuzz.guided $$reader build/fuzz $(SECONDS) || exit; \
	done

# Writes the page that is generated from the registry.
docs: .venv/installed-dev
	MICROTWIN_RECORD=1 $(BIN)/pytest tests/interpreter/test_registry.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@ .venv/installed

.venv/installed-fuzz: .venv/installed-dev
	$(BIN)/pip install --quiet --editable ".[fuzz]"
	@touch $@
