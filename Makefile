PYTHON ?= python3.15
BIN := .venv/bin
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test bounds lint accuracy benchmarks lock

demo: .venv/.installed
	$(BIN)/clickleaf demo

test: .venv/.installed
	$(BIN)/pytest $(PARALLEL)

# Kernels check no bounds unless told to. `make bounds TESTS=tests` checks them under every test, not the parsers' alone.
TESTS ?= tests/data
bounds: .venv/.installed
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest $(PARALLEL) $(TESTS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two read the public logs from the folder that CLICKLEAF_DATA names.
accuracy: .venv/.installed
	$(BIN)/python benchmarks/accuracy.py

benchmarks: .peers/.installed
	.peers/ours/bin/python benchmarks/everything.py

lock:
	uv pip compile --universal --upgrade --extra dev --no-header --no-annotate pyproject.toml -o constraints.txt

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# CatBoost, Vowpal Wabbit, YDF and ONNX Runtime have no build for Python 3.15. lleaves and vtreat need older libraries.
.peers/.installed: benchmarks/requirements.txt benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .peers/ours
	.peers/ours/bin/pip install --quiet --constraint constraints.txt --editable '.[test]' --requirement benchmarks/requirements.txt
	python3.14 -m venv .peers/others
	.peers/others/bin/pip install --quiet --requirement benchmarks/peers/requirements.txt
	python3.13 -m venv .peers/older
	.peers/older/bin/pip install --quiet lleaves 'llvmlite<0.45' vtreat==1.3.1 'scikit-learn<1.10'
	touch $@
