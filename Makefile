PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test sweep lint docs

demo: $(VENV)/.demo
	$(BIN)/python -m secateur.tools.demo build/demo

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2

sweep: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m sweep

docs: $(VENV)/.dev
	$(BIN)/python -m secateur.tools.ops_table > docs/ops.md

# mypy and import-linter need a folder that is named like the package.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$(CURDIR)" "$$links/secateur" \
	&& cd "$$links" \
	&& "$(abspath $(BIN))/mypy" --config-file secateur/pyproject.toml \
		--cache-dir "$(CURDIR)/.mypy_cache" secateur/*.py \
		secateur/compiler secateur/frontends secateur/passes secateur/tools \
	&& "$(abspath $(BIN))/lint-imports" secateur/pyproject.toml --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
