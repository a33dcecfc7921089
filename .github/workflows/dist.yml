name: Archives and wheels

on:
  workflow_dispatch:
  workflow_call:
    inputs:
      nightly:
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  dist:
    strategy:
      fail-fast: false
      matrix:
        # Each on its own platform, so that every smoke test runs.
        include:
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-24.04 }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-24.04-arm }
          - { target: x86_64-pc-windows-msvc, runner: windows-2025 }
          - { target: aarch64-apple-darwin, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.target == 'x86_64-unknown-linux-gnu'
      - run: rustup update --no-self-update stable
      - run: cargo xtask dist --target ${{ matrix.target }} ${{ inputs.nightly && '--nightly' || '' }}
      - run: cargo xtask audit
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: target/dist
          if-no-files-found: error
