name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 4 * * 1" # a new Triton or PyTorch can break a kernel with no commit here
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: Python ${{ matrix.python }}, ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", torch: "torch==2.11.*", checks: make test } # the oldest supported, with Triton 3.6
          - { python: "3.12", torch: torch, checks: .ci/run }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Pin PyTorch for every install that make runs
        run: |
          echo "${{ matrix.torch }}" > "$RUNNER_TEMP/constraints.txt"
          echo "PIP_CONSTRAINT=$RUNNER_TEMP/constraints.txt" >> "$GITHUB_ENV"
      - run: ${{ matrix.checks }}
        env:
          PIP_NO_CACHE_DIR: "1" # PyTorch's CUDA wheels would fill the disk twice

  compile-check:
    name: Compile for sm_${{ matrix.arch }}
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        arch: [80, 86, 89, 90, 100, 120]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make compile-check ARGS="--candidates --arch ${{ matrix.arch }}"
        env:
          PIP_NO_CACHE_DIR: "1"
