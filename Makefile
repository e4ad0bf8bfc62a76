PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint docs

serve: .venv/installed
	$(BIN)/partywall serve --config examples/partywall.yaml $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/installed-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/generate.py

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "partywall needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-tests: .venv/installed
	$(BIN)/pip install --quiet --editable '.[otel,postgres,valkey]' --group test --group lint
	touch $@
