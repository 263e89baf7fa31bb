name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    uses: ./.github/workflows/test.yaml
  e2e:
    uses: ./.github/workflows/nightly.yaml
  publish:
    needs: [test, e2e]
    # The oldest glibc on offer, so that the archive runs on the most systems.
    runs-on: ubuntu-22.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      # A repository variable, such as REGISTRY_HOST/OWNER.
      REGISTRY: ${{ vars.REGISTRY }}
      REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
      REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - name: Build the archive and the charts
        run: |
          IMAGE_REPOSITORY="${REGISTRY:?set the repository variable REGISTRY}/rayfleet" ./dev package
          test "$(target/release/rayfleet --version)" = "rayfleet ${GITHUB_REF_NAME#v}"
      - name: Publish the image and the charts
        run: |
          image=$REGISTRY/rayfleet:${GITHUB_REF_NAME#v}
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          scripts/image-root.sh target/release "$RUNNER_TEMP/root"
          docker buildx build --build-context "root=$RUNNER_TEMP/root" --tag "$image" --push .
          for chart in target/dist/*.tgz; do helm push "$chart" "oci://$REGISTRY/charts"; done
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes target/dist/*
