name: GPU self-test

# Only by hand, so that no pull request runs code on the self-hosted machine.
on:
  workflow_dispatch:
    inputs:
      backend:
        description: The backend, which is also the runner's label
        type: choice
        options: [cuda, rocm, xpu]

permissions:
  contents: read

jobs:
  self-test:
    runs-on: [self-hosted, "${{ inputs.backend }}"]
    timeout-minutes: 60
    env:
      BACKEND: ${{ inputs.backend }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # Naming the device makes a missing GPU a failure.
      - run: cargo run --locked --release -p bnb-cli --features "$BACKEND" -- doctor --self-test --device "$BACKEND"
        shell: bash
