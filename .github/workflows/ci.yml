# Runs the jobs of .ci/run, one per machine.
name: ci

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # torch is unpinned, so a new release can fail without a commit
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    name: ${{ matrix.job }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { job: full, python: "3.14" }
          - { job: newest, python: "3.15" }
          - { job: oldest, python: "3.12" }
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # the runners have no GPU
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run ${{ matrix.job }}
