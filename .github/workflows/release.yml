# When a version is tagged, builds a binary and a wheel for each system and a container image for each Linux, and attaches them
# to a draft release with the install script and the Homebrew formula.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # An older image, so that the binary runs with an older C library.
          - { os: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { os: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { os: macos-latest, target: aarch64-apple-darwin }
          - { os: windows-latest, target: x86_64-pc-windows-msvc, suffix: .exe }
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    env:
      TARGET: ${{ matrix.target }}
      BINARY: target/release/tensorweld${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build
        run: |
          rustup toolchain install stable --profile minimal
          cargo +stable build --locked --release
      - name: Compare its kernels with the reference
        run: |
          for model in bonsai2-pq2_0 glm-dsa; do
            "$BINARY" check "tests/fixtures/models/$model.gguf" --device cpu
          done
      - name: Pack
        run: packaging/pack "$BINARY" "$TARGET" dist
      - name: Build the container image, and check a model in it
        if: runner.os == 'Linux'
        run: |
          mkdir binary
          cp "$BINARY" binary
          docker build --file packaging/Dockerfile --build-context binary=binary --tag tensorweld \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm --volume "$PWD/tests/fixtures/models:/models:ro" tensorweld check /models/glm-dsa.gguf
          docker save tensorweld | gzip > "dist/tensorweld-image-$(dpkg --print-architecture).tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.target }}
          path: dist

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: stable
          manylinux: "2_28"
          args: --release --out dist
      - name: Test it
        if: runner.os != 'Windows'
        run: .ci/check-wheel dist/*.whl
      # The tests send signals and fork.
      - name: Try it
        if: runner.os == 'Windows'
        run: |
          pip install dist/*.whl
          tensorweld check tests/fixtures/models/glm-dsa.gguf --device cpu
          python -c "import tensorweld; tensorweld.load('tests/fixtures/models/glm-dsa.gguf', device='cpu').logits([5])"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: [build, wheel]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          packaging/assemble dist "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$GITHUB_REF_NAME"
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes dist/*
