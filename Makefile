PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test golden fuzz lint bench

demo: $(READY)
	$(BIN)/kfuse demo

test: $(READY)
	$(BIN)/pytest -q -n auto

golden: $(READY)
	PYTHONPATH=benchmarks $(BIN)/python tests/goldens.py

fuzz: $(READY)
	PYTHONPATH=.:tests $(BIN)/python -m fuzz $(SECONDS:%=--seconds %) $(PROGRAMS:%=--programs %) \
		$(DEVICE:%=--device %) $(JOBS:%=--jobs %) $(SEED:%=--seed %) $(AUDIT:%=--audit)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/run.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@
