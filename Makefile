PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST_PYTHON := 3.14
PYTEST := -m pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all test-newest lint docs transcripts bench peers minio

demo: $(VENV)/.demo
	$(BIN)/python docs/examples/demo.py .demo

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m 'not slow'

# With the slow tests: long sweeps, and those that kill conversions, start clusters and S3 servers, or run the docs.
test-all: $(VENV)/.dev
	$(BIN)/python $(PYTEST) $(ONLY)

# The quick tests and those of file layouts, without torch. They meet the newest releases of our dependencies, which need
# a newer Python than 3.11.
test-newest: $(VENV)/newest/bin/python
	$< -m pip install --quiet --upgrade --upgrade-strategy eager --editable '.[test]'
	$< $(PYTEST) -m 'not slow' --ignore tests/layouts
	$< $(PYTEST) tests/layouts

$(VENV)/newest/bin/python: | $(BIN)/pip
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/newest --channel conda-forge python=$(NEWEST_PYTHON) pip

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes the reference pages, and builds the site. A broken link fails it.
docs: $(VENV)/.dev
	$(BIN)/python docs/reference.py
	$(BIN)/zensical build --config-file .zensical.toml --clean --strict

# Runs the examples of the docs, and writes what they print into the pages.
transcripts: $(VENV)/.dev
	H5CONVERT_REWRITE=1 $(BIN)/python -m pytest tests/docs -k runs_as_shown

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

# The other loaders that the benchmarks compare with. One that is missing is left out. annbatch needs Python 3.12.
peers: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --editable '.[dev,peers]'
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/annbatch --channel conda-forge python=3.12 pip
	$(VENV)/annbatch/bin/python -m pip install --quiet annbatch zarrs

# A real S3 server for the tests and the streaming benchmark. Without it the tests use moto's.
minio: $(VENV)/minio/bin/minio

$(VENV)/minio/bin/minio: | $(BIN)/pip
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/minio --channel conda-forge minio-server

# pip comes last, so an environment without it is half made.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "This needs Python 3.11. Name one with PYTHON=.")'
	rm -f $(BIN)/python*
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable . torch==2.13.0
	$(BIN)/python -m compileall -q h5convert
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
