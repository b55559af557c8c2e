PYTHON ?= python3
BIN := .venv/bin
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test bounds lint accuracy benchmarks lock

demo: .venv/.installed
	$(BIN)/clickleaf demo

test: .venv/.installed
	$(BIN)/pytest $(PARALLEL)

bounds: .venv/.installed
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest $(PARALLEL)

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
