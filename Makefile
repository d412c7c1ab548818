PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bounds docs package oldest gpu install

demo: install
	$(BIN)/voxgrove demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Runs the kernel tests and the model file fuzzer with numba's bounds checks enabled.
bounds: install
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest --numprocesses 2 tests/tree tests/imaging tests/sarf tests/metrics \
		tests/persistence/test_fuzzing.py

# Also executes the gallery examples.
docs: install
	$(BIN)/sphinx-build --fail-on-warning --quiet docs build/html

package: install
	.ci/package

oldest:
	PYTHON=$(PYTHON) .ci/oldest

gpu: install
	$(BIN)/pytest tests/deepforest -k cuda
	$(BIN)/python -m tests.benchmarks.deepforest.gpu

install: .venv/installed

.venv/installed: pyproject.toml .ci/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint .ci/constraints.txt --editable ".[dev]"
	touch $@
