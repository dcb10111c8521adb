# Each target installs what it needs into a virtual environment of its own first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-warn-conflicts

.PHONY: demo test test-bounds test-newest-numba coverage lint docs manual bench

demo: $(VENV)/.has-core
	$(BIN)/marginboost demo

test: $(VENV)/.has-test $(VENV)/node_modules/axe-core
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

# Compiles the kernels with a check of every index. A failed check aborts its test process.
test-bounds: $(VENV)/.has-test
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup -m "not slow" $(ARGS)

# Installs the newest Numba past the cap in pyproject.toml, into an environment of its own.
test-newest-numba:
	$(MAKE) VENV=$(VENV)-numba $(VENV)-numba/.has-test
	$(VENV)-numba/bin/python -m pip install --quiet --no-warn-conflicts --upgrade numba
	$(MAKE) VENV=$(VENV)-numba test

coverage: $(VENV)/.has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup --cov --cov-report term-missing:skip-covered

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build --strict

# Rewrites the output and the pictures that the manual shows. This needs Chromium.
manual: $(VENV)/.has-test
	$(BIN)/python scripts/refresh_manual.py $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The accessibility tests of the report are skipped without it, so a failure here is not fatal.
$(VENV)/node_modules/axe-core: | $(BIN)/python
	-npm install --silent --no-save --no-package-lock --no-audit --prefix $(VENV) axe-core

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

# imbalanced-learn works with scikit-learn 1.10, but its helper sklearn-compat declares otherwise.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[$*]"
	$(INSTALL) --no-deps "imbalanced-learn>=0.14.2" sklearn-compat
	touch $@
