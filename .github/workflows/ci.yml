name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 90
    steps:
      - run: apt-get update && apt-get install --yes bzip2 ca-certificates curl git procps python3-venv
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/koila/checks/tidy
          key: checks-${{ github.sha }}
          restore-keys: checks-
      - run: .ci/run

  release:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: write
    steps:
      - name: Make room for every torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache /usr/local/.ghcup
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        run: grep -F "project(koila VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - run: scripts/release
      - run: gh release create "$GITHUB_REF_NAME" dist/* --notes-file CHANGELOG.md
        env:
          GH_TOKEN: ${{ github.token }}
