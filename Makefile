PYTHON ?= python3
BIN := .venv/bin
FOLDERS := schema static_alloc interpreter devices passes codegen tools examples
READERS ?= model c_array golden log table truth npy picture clip
SECONDS ?= 600
ARM := build/arm
ON_ARM := PYTHONPATH=tests:build/typing:$(ARM)/site qemu-aarch64 -L $(ARM)/aarch64-conda-linux-gnu/sysroot

.PHONY: demo test test-keras test-windows lint types links record bench emulated fuzz floors docs site setup

demo: .venv/installed
	@mkdir -p build/demo
	$(BIN)/microtwin check examples/tutorial/reader.tflite --device nrf52840 || test $$? = 1
	$(BIN)/microtwin fix examples/tutorial/reader.tflite --device nrf52840 -o build/demo/fixed.tflite
	$(BIN)/microtwin optimize build/demo/fixed.tflite --device nrf52840 --split -o build/demo/small.tflite
	$(BIN)/microtwin export build/demo/small.tflite --device nrf52840 -o build/demo/firmware
	$(BIN)/microtwin run examples/digits/digits_int8.tflite examples/digits/seven.png --labels examples/digits/labels.txt

# Many tests start the command, which starts sooner from bytecode.
test: setup lint types site
	$(BIN)/python -m compileall -q api $(FOLDERS)
	$(BIN)/pytest -n auto --dist loadgroup

# Converts the tutorial's model, with TensorFlow in an environment of its own.
test-keras: .venv/keras/installed
	$(BIN)/pytest tests/examples/keras_conversion.py

# Runs the manual and part of the suite on Windows Python. Needs wine, binutils and micromamba.
test-windows: .venv/installed-dev
	$(BIN)/python tests/windows.py build/wine

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: .venv/installed-dev links
	$(BIN)/mypy

# The package as a tree of links, for those that do not follow setuptools' package-dir mapping.
links:
	@mkdir -p build/typing/microtwin
	@for file in __init__.py __init__.pyi; do ln -sf ../../../api/$$file build/typing/microtwin/; done
	@for folder in $(FOLDERS); do ln -sfn ../../../$$folder build/typing/microtwin/$$folder; done

# Stores the TFLM wheel's answers to the generated cases, for machines that cannot install it.
record: .venv/installed-dev
	MICROTWIN_RECORD=1 $(BIN)/pytest tests/interpreter/ops -k test_generated

bench: .venv/installed-dev
	$(BIN)/pytest bench

# Runs the native kernels of other processors under user-mode QEMU. Needs qemu-user and micromamba.
emulated: .venv/installed-dev $(ARM)/installed links
	PYTHONPATH=tests qemu-x86_64 -cpu Haswell $(BIN)/python -m support.native_cases 8 None
	$(ON_ARM) -cpu neoverse-n1 $(ARM)/bin/python -P -m support.native_cases 8 int8
	$(ON_ARM) -cpu cortex-a53 $(ARM)/bin/python -P -m support.native_cases 8 None

# make fuzz READERS=model SECONDS=60
fuzz: .venv/installed-fuzz
	MICROTWIN_MUTANTS=10000 $(BIN)/pytest tests/fuzz -k "$(subst $() , or ,$(READERS))"
	@for reader in $(READERS); do \
		PYTHONPATH=tests $(BIN)/python -m fuzz.guided $$reader build/fuzz $(SECONDS) || exit; \
	done

# Runs each command with the oldest versions that pyproject.toml allows.
floors:
	$(PYTHON) tests/floors.py build/floors

# Writes the pages that are generated from the registry and the docstrings, then the site.
docs: .venv/installed-dev
	MICROTWIN_RECORD=1 $(BIN)/pytest -q tests/interpreter/test_registry.py tests/test_docs.py -k is_current
	$(MAKE) site

site: .venv/installed-dev
	@mkdir -p build/manual/tests
	@for name in README.md LICENSE docs examples devices; do ln -sfn ../../$$name build/manual/; done
	@ln -sfn ../../../tests/devices build/manual/tests/
	$(BIN)/mkdocs build --strict --quiet

setup: .venv/installed-dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@ .venv/installed

.venv/keras/installed: pyproject.toml | .venv/installed-dev
	$(PYTHON) -m venv .venv/keras
	.venv/keras/bin/pip install --quiet --no-compile --editable ".[keras]"
	@touch $@

.venv/installed-fuzz: .venv/installed-dev
	$(BIN)/pip install --quiet --editable ".[fuzz]"
	@touch $@

$(ARM)/installed: pyproject.toml | $(BIN)/python
	rm -rf $(ARM)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(ARM) --platform linux-aarch64 \
		--channel conda-forge python=3.11 sysroot_linux-aarch64=2.28
	$(BIN)/pip install --quiet --target $(ARM)/site --only-binary :all: --python-version 3.11 \
		--platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
		--platform manylinux2014_aarch64 . pytest
	@touch $@
