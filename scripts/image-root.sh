#!/usr/bin/env bash
# image-root.sh PROGRAMS_FOLDER NEW_FOLDER: all that the image holds. That is the programs, the libraries that they
# load, and the system's CAs.
set -euo pipefail

mkdir "$2" "$2/bin"
for program in rayfleet rayfleet-agent rayfleet-control-plane rayfleet-gateway; do
  install --strip "$1/$program" "$2/bin/"
done
for file in $(ldd "$2"/bin/* | grep '^\s' | grep -o '/[^ ]*' | sort -u) /etc/ssl/certs/ca-certificates.crt; do
  install -D "$file" "$2$file"
done
chmod -R a+rX "$2"
