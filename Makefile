PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long test-quick test-floors lint docs

demo: .venv/installed
	$(BIN)/cove evaluate

test: .venv/installed
	$(BIN)/pytest -q -n 2 -m "not long"

test-long: .venv/installed
	$(BIN)/pytest -q -n 2 -m long

test-quick: .venv/installed
	$(BIN)/pytest -q -n 2 -m "not slow and not download and not long"

test-floors: .venv-floors/installed
	.venv-floors/bin/pytest -q -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every page is read afresh, since Sphinx reports a broken link only in a page that has changed.
docs: .venv/installed
	rm -rf build/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/docs

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The floors are installed first and then held, so that the install fails if this package would upgrade one.
.venv-floors/installed: pyproject.toml tests/floors.txt
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/pip install --quiet --requirement tests/floors.txt
	.venv-floors/bin/pip install --quiet --constraint tests/floors.txt --editable ".[dev]"
	touch $@
