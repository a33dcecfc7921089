name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  dist:
    uses: ./.github/workflows/dist.yml
    with:
      nightly: true

  pre-release:
    needs: dist
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          path: target/artifacts
      - run: bash .ci/publish nightly
        env:
          GH_TOKEN: ${{ github.token }}
