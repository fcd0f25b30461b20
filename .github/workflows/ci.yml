# Runs .ci/run on every push and pull request.
name: ci

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    # .ci/run installs Debian's packages.
    container: rust:1-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          # The released programs are read from the history.
          fetch-depth: 0
          persist-credentials: false
      - name: Install the linters and Python
        run: |
          git config --global --add safe.directory "$PWD"
          rustup component add clippy rustfmt
          apt-get update -qq
          apt-get install -y -qq python3-venv
      # .ci/run installs MPICH with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
