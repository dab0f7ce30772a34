name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint docs check-wheel

  # The GPU tests skip here, with their reason in the log. Python 3.11 gets no JAX after 0.10.
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, JAX ${{ matrix.jax }}
    runs-on: ${{ matrix.os }}
    continue-on-error: ${{ matrix.os != 'ubuntu-latest' }} # until they have passed once
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", jax: "0.10.2" }
          - { os: ubuntu-latest, python: "3.12", jax: "0.11.2" } # the one that has run on a GPU
          - { os: ubuntu-latest, python: "3.13", jax: newest }
          - { os: macos-latest, python: "3.13", jax: newest }
          - { os: windows-latest, python: "3.13", jax: newest }
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # What `make test test-long` runs. Windows has no make.
      - run: python -m pip install --editable ".[test]" $PINS
        env:
          PINS: ${{ matrix.jax != 'newest' && format('jax=={0} jaxlib=={0}', matrix.jax) || '' }}
      - run: python -m pytest -n auto --maxprocesses 4 --dist worksteal
      - run: python -m pytest tests/long

  full:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: CHROMIUM="$(command -v google-chrome)" make test-full

  # Set the repository variable GPU_RUNNER to the label of a runner with an NVIDIA GPU.
  gpu:
    if: vars.GPU_RUNNER != '' && github.event_name == 'push'
    runs-on: ${{ vars.GPU_RUNNER }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test-gpu
