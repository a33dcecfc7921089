name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  dist:
    uses: ./.github/workflows/dist.yml

  release:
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
      - run: bash .ci/publish release "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}

  private-index:
    needs: release
    if: vars.PRIVATE_INDEX_URL != ''
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          path: target/artifacts
      - run: bash .ci/publish index "$INDEX"
        env:
          INDEX: ${{ vars.PRIVATE_INDEX_URL }}
          TWINE_USERNAME: ${{ secrets.PRIVATE_INDEX_USERNAME }}
          TWINE_PASSWORD: ${{ secrets.PRIVATE_INDEX_PASSWORD }}
