# Builds the wheels on Linux, as `make wheels` does anywhere, and tests each on its own system.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - run: make wheels
      - uses: actions/upload-artifact@v6
        with:
          name: wheels
          path: dist/*.whl

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v7
        with:
          name: wheels
          path: dist
      - run: python -m pip install --no-index --no-deps --find-links dist fuelcpu
      - run: python -m pip install numpy cffi ml_dtypes safetensors msgspec numba pytest mpmath threadpoolctl
      # The tests must find the wheel's package, and not the checkout's.
      - run: git rm -rq fuelcpu
      - run: python -m pytest -q --few-lengths
