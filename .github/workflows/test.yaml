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
      - uses: ./.github/actions/prepare-lab
      - run: ./dev test
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: lab-logs
          path: /tmp/rayfleet-lab-*/logs
