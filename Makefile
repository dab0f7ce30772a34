# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as PINS="jax==0.10.2 jaxlib==0.10.2"; use a new VENV with them.
PINS ?=
ARGS ?=
BIN := $(VENV)/bin

# JAX's CUDA build goes in where there is an NVIDIA driver. CUDA 13 needs driver 580 and Turing,
# and CUDA 12 needs driver 525. The oldest drivers cannot be asked for compute_cap.
SMI := nvidia-smi --format=csv,noheader --query-gpu=driver_version
GPU := $(shell ($(SMI),compute_cap || $(SMI)) 2>/dev/null | grep -m 1 '^[0-9]')
CUDA := $(shell echo '$(GPU)' \
	| awk -F, '$$1 + 0 >= 525 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? ",cuda" : ",cuda12" }')
NO_CUDA = Installing without CUDA: JAX needs NVIDIA driver 525 or later, and this one is \
	$(shell echo '$(GPU)' | cut -d, -f1). To use the GPU, update the driver and delete $(VENV).

.PHONY: demo test test-gpu test-long test-full test-all lint docs bench check-wheel
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-gpu: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 tests/gpu --require-gpu $(ARGS)

test-long: $(VENV)/.has-test
	$(BIN)/python -m pytest tests/long $(ARGS)

# These need PyTorch, downloads, npm and Chromium.
test-full: $(VENV)/.has-test-all
	$(BIN)/python -m pytest -n 2 --dist loadfile tests/full $(ARGS)

test-all: test test-long test-full

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.whole
	$(BIN)/python -m benchmarks $(ARGS)

check-wheel:
	PYTHON=$(PYTHON) bash .ci/check-wheel

$(VENV)/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.made
	$(if $(GPU),$(if $(CUDA),,$(info $(NO_CUDA))))
	$(BIN)/python -m pip install --quiet --editable ".[$*$(CUDA)]" $(PINS)
	@touch $@
