# Builds an sdist, and CPU wheels from it, and tests each wheel away from the source.
name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: [cp314, cp315]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: sdist
      - run: pipx run cibuildwheel kanext-*.tar.gz
        env:
          CIBW_BUILD: ${{ matrix.python }}-manylinux_*
          CIBW_BEFORE_TEST: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.runner }}-${{ matrix.python }}
          path: wheelhouse/*.whl
