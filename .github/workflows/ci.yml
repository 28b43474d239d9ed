name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session: [test, test-ascend-host, test-vllm, build-cuda, demo]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run "$SESSION"
        env:
          SESSION: ${{ matrix.session }}

  # These sessions fetch their compilers with Debian's apt and with micromamba.
  vendors:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session: [test-portable, build-rocm, build-xpu]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
