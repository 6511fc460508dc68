PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test test-slow lint bench

demo: $(VENV)/.has-demo
	$(VENV)/bin/fnet demo

test: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest -n 2 $(ARGS)

test-slow: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest -n 2 -m slow $(ARGS)

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.has-bench
	$(VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# Installs the extra of that name, again whenever the requirements change.
$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
