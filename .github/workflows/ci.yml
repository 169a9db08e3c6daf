name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      # .ci/run installs Debian's browsers. Ubuntu's are snaps.
      image: python:3.11-bookworm
      # Tests kill processes, which an init must reap. Loader workers need more than Docker's 64 MB of shared memory.
      options: --init --shm-size 2g
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: .ci/run
