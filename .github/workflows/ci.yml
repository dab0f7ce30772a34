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

  # The GPU tests skip here, with their reason in the log.
  test:
    name: Python ${{ matrix.python }}, ${{ matrix.jax }} JAX
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        jax: [oldest, newest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test test-long
        env:
          PINS: ${{ matrix.jax == 'oldest' && 'jax==0.10.2 jaxlib==0.10.2' || '' }}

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
