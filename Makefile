PYTHON ?= python3
ASSEMBLERS ?= 13.0 13.1 13.2 13.3 13.4 13.5
BIN := .venv/bin
READY := .venv/.ready
C_FILES := $(shell find kfuse -name '*.[ch]' -not -path '*/include/*')

.PHONY: demo test test-slow golden fuzz roundings lint bench

demo: $(READY)
	$(BIN)/kfuse demo

# The tests start thousands of processes, which would each compile kfuse's modules if Python may not store them.
test test-slow: $(READY)
	$(BIN)/python -m compileall -q kfuse
	$(BIN)/pytest -q -n auto -m "$(if $(filter test,$@),not )slow"

golden: $(READY)
	PYTHONPATH=benchmarks $(BIN)/python tests/goldens.py

fuzz: $(READY)
	PYTHONPATH=.:tests $(BIN)/python -m fuzz $(SECONDS:%=--seconds %) $(PROGRAMS:%=--programs %) $(LOOPS:%=--loops %) \
		$(IDIOMS:%=--idioms %) $(RUNS:%=--runs %) \
		$(DEVICE:%=--device %) $(JOBS:%=--jobs %) $(SEED:%=--seed %) $(AUDIT:%=--audit)

roundings: $(READY)
	for release in $(ASSEMBLERS); do \
		$(BIN)/pip install --quiet --upgrade --target .venv/assembler "nvidia-nvjitlink==$$release.*" && \
		LD_PRELOAD=$(CURDIR)/.venv/assembler/nvidia/cu13/lib/libnvJitLink.so.13 KFUSE_CACHE_MB=0 \
			$(BIN)/python tests/backends/roundings.py || exit; done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	for file in $(filter %.c,$(C_FILES)); do \
		$(CC) -std=c11 -O2 -Wall -Wextra -Wpedantic -Werror -c $$file -o /dev/null || exit; done

bench: $(READY)
	$(BIN)/python benchmarks/run.py

$(READY): pyproject.toml setup.py $(wildcard build_support/*.py) $(C_FILES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@
