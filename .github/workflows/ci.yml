name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The runners have no GPU, so the kernels run on the emulator.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"] # These take the oldest supported JAX and the newest.
    env:
      JAX_RWKV_CUDA: "0"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: astral-sh/setup-uv@v6
      - name: Install llama.cpp
        run: PATH=$PATH:$CONDA/bin .ci/install-llama "$RUNNER_TEMP/llama"
      - run: ./run lint
        if: matrix.python == '3.11'
      - run: env -u CI .ci/oldest-dependencies
        if: matrix.python == '3.11'
      # The official checkpoints are not in the repository: with CI unset, their tests skip.
      - run: env -u CI PATH="$PATH:$RUNNER_TEMP/llama/bin" ./run test -q -rs

  wheel:
    runs-on: ubuntu-24.04
    container: python:3.12-bookworm # Its glibc sets the wheel's platform tag.
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: ./run release
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  install:
    needs: wheel
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        python: ["3.12", "3.13"]
    container: python:${{ matrix.python }}-slim-bookworm # No compiler, no driver, no checkout.
    timeout-minutes: 15
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - name: Install the wheel and check it
        shell: bash
        run: |
          pip install ./*.whl
          jax-rwkv info | tee info.txt
          grep -q "^kernels: .*sm_120" info.txt
