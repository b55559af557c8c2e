PYTHON ?= python3
BIN := .venv/bin
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile

QUICK := tests/config tests/data tests/model tests/trees tests/learners/test_updates.py tests/training/test_recipes.py \
	tests/join/test_files.py tests/stream/test_migration.py tests/serve/test_app.py tests/cli/test_commands.py
PYTHON_3_13 ?= python3.13

.PHONY: demo test bounds lowest newest lint accuracy benchmarks lock

demo: .venv/.installed
	$(BIN)/clickleaf demo

test: .venv/.installed
	$(BIN)/pytest $(PARALLEL)

# Kernels check no bounds unless told to. `make bounds TESTS=tests` checks them under every test, not the parsers' alone.
TESTS ?= tests/data
bounds: .venv/.installed
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest $(PARALLEL) $(TESTS)

# A quick set of tests on the lowest versions that pyproject.toml declares, and on the newest Python.
lowest:
	$(PYTHON) -m venv --clear .versions/lowest
	$(PYTHON) .ci/lowest.py > .versions/lowest.txt
	.versions/lowest/bin/pip install --quiet --constraint .versions/lowest.txt --editable '.[test]'
	.versions/lowest/bin/pytest $(PARALLEL) $(QUICK)

newest:
	$(PYTHON_3_13) -m venv --clear .versions/newest
	.versions/newest/bin/pip install --quiet --constraint constraints.txt --editable '.[test]'
	.versions/newest/bin/pytest $(PARALLEL) $(QUICK)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two read the public logs from the folder that CLICKLEAF_DATA names.
accuracy: .venv/.installed
	$(BIN)/python benchmarks/accuracy.py

benchmarks: .peers/.installed
	OTHER_PEERS_PYTHON=.peers/other/bin/python .peers/all/bin/python benchmarks/everything.py

lock:
	uv pip compile --universal --python-version 3.11 --extra dev --no-header --no-annotate pyproject.toml -o constraints.txt

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.peers/.installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .peers/all
	.peers/all/bin/python -m pip install --quiet --editable '.[charts,cluster,kafka,serve,sklearn]' --requirement benchmarks/requirements.txt
	$(PYTHON) -m venv .peers/other
	.peers/other/bin/python -m pip install --quiet lleaves 'llvmlite<0.45' quixstreams pyarrow
	touch $@
