# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as PINS="jax==0.10.2 jaxlib==0.10.2"; use a new VENV with them.
PINS ?=
ARGS ?=
BIN := $(VENV)/bin

# JAX's CUDA build goes in where there is an NVIDIA driver. CUDA 13 needs driver 580 and Turing.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? ",cuda" : ",cuda12" }')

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
	$(BIN)/python -m benchmarks $(ARGS)

check-wheel:
	PYTHON=$(PYTHON) bash .ci/check-wheel

$(VENV)/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.made
	$(BIN)/python -m pip install --quiet --editable ".[$*$(CUDA)]" $(PINS)
	@touch $@
