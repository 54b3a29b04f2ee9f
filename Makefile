PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu test-hub lint field

demo: .venv/base.installed
	$(BIN)/normfuse demo

test: .venv/dev.installed
	$(BIN)/pytest --numprocesses=2 --dist=loadfile
	$(BIN)/python -m tests.emulator $(BIN)/pytest tests/gpu

test-gpu: .venv/dev.installed
	$(BIN)/pytest tests/gpu

test-hub: .venv/dev.installed
	$(BIN)/pytest -m hub

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

field: .venv/field.installed
	$(BIN)/python -m benchmarks.field

# The demo needs no torch, so it does not wait for it.
.venv/base.installed: PACKAGE = .
.venv/dev.installed: PACKAGE = .[torch,cuda,dev]
.venv/field.installed: PACKAGE = .[torch,cuda,dev,field]

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '$(PACKAGE)'
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("normfuse needs Python 3.11 or newer, so run make with PYTHON set to one.")'
	$(PYTHON) -m venv .venv
