name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu  # PyPI's torch for Linux is a 3 GB CUDA build

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - uses: mamba-org/setup-micromamba@v3
      - name: Install what needs root
        run: sudo apt-get update -qq && sudo apt-get install -y -qq dicom3tools dcmtk dcm2niix
      - run: .ci/run
      - run: make check-install
