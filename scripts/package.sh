#!/usr/bin/env bash
# package.sh PROGRAMS_FOLDER OUT_FOLDER: the release archive, the charts, and their checksums. It needs helm.
set -euo pipefail

repository=$(dirname "$(dirname "$(readlink -f "$0")")")
version=$("$1/rayfleet" --version)
name=rayfleet-${version#* }-linux-$(uname -m)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

mkdir -p "$stage/$name/bin" "$2"
install --strip "$1"/rayfleet{,-agent,-control-plane,-gateway} "$stage/$name/bin/"
cp -RL "$repository"/{LICENSE,README.md,charts,docs,examples} "$stage/$name/"
mkdir "$stage/$name/proto" && cp -R "$repository/proto/rayfleet" "$stage/$name/proto/"
rm "$stage/$name/charts/shared.tpl"
if [ -n "${IMAGE_REPOSITORY:-}" ]; then
  sed -i "s|^  repository: .*|  repository: $IMAGE_REPOSITORY|" "$stage/$name"/charts/*/values.yaml
fi
helm package --destination "$2" "$stage/$name"/charts/*/ >/dev/null
tar --create --gzip --owner=0 --group=0 --sort=name --directory "$stage" --file "$2/$name.tar.gz" "$name"
(cd "$2" && sha256sum -- *.tar.gz *.tgz >SHA256SUMS)
echo "$2/$name.tar.gz"
