name: Test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - name: Let the lab have its namespaces and its bridges
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          sudo modprobe -a bridge veth nf_tables
      - run: ./dev test
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: lab-logs
          path: /tmp/rayfleet-lab-*/logs
