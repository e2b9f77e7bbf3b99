#!/usr/bin/env bash
# unpack_packages.sh FOLDER PACKAGE... unpacks Debian or Ubuntu packages into a new folder. None of
# their scripts runs, so no service is started or enabled. An existing folder is left as it is.
set -euo pipefail

folder=$1
shift
[[ -d $folder ]] && exit 0
if ! command -v apt-get >/dev/null; then
  echo "This system has no apt, so the tests that need these are skipped: $*" >&2
  exit 0
fi

draft=$(mktemp -d "$folder.XXXXXX")
trap 'rm -rf "$draft"' EXIT
(cd "$draft" && apt-get -qq -o APT::Sandbox::User=root download "$@")
for package in "$draft"/*.deb; do
  dpkg --extract "$package" "$draft/root"
done
# Slurm's daemons get their usual names from the packages' scripts.
shopt -s nullglob
for program in "$draft"/root/usr/sbin/*-wlm; do
  ln -s "${program##*/}" "${program%-wlm}"
done
mv "$draft/root" "$folder"
