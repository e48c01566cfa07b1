# For a tag such as v1.2.3: tests the commit, and publishes the static binaries, the images, the chart
# and the Python and Node packages. A run that is started by hand builds and tests them, and publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The last release is built from the history.
          persist-credentials: false
      - run: .ci/run

  binary:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the images, and take the binary out of one
        run: |
          docker build --tag "leasehold:debian-$ARCH" .
          docker build --tag "leasehold:static-$ARCH" --target static .
          mkdir dist
          docker run --rm --user "$UID" --volume "$PWD/dist:/out" "leasehold:static-$ARCH" install /out
      - run: LEASEHOLD_BIN=dist/leasehold scripts/test-static
      - name: Pack them
        run: |
          tar -czf "dist/leasehold-linux-$ARCH.tar.gz" LICENSE-APACHE LICENSE-MIT -C dist leasehold
          rm dist/leasehold
          docker save --output "dist/images-$ARCH.tar" "leasehold:debian-$ARCH" "leasehold:static-$ARCH"
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.arch }}
          path: dist

  packages:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Pack the chart and the Python and Node packages
        run: |
          version=$(scripts/package dist "ghcr.io/${GITHUB_REPOSITORY,,}")
          if [[ $GITHUB_REF_TYPE == tag && $GITHUB_REF_NAME != "v$version" ]]; then
            echo "the tag must be v$version, as in Cargo.toml" >&2
            exit 1
          fi
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist

  publish:
    if: github.event_name == 'push'
    needs: [test, binary, packages]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Push the images and the chart
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for file in images-*.tar; do docker load --input "$file" && rm "$file"; done
          push() {
            for arch in amd64 arm64; do
              docker tag "leasehold:$1-$arch" "$2-$arch"
              docker push "$2-$arch"
            done
            docker buildx imagetools create --tag "$2" "$2-amd64" "$2-arm64"
          }
          push debian "$image:$version"
          push static "$image:$version-static"
          helm push "leasehold-$version.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
      - name: Make the release
        run: |
          sha256sum leasehold-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes leasehold-* SHA256SUMS
