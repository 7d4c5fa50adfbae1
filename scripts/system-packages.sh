#!/bin/sh
# Usage: system-packages.sh DEBIAN_PACKAGE... [--optional DEBIAN_PACKAGE...]
# Installs those that are missing or, where it may not, names them. It fails unless they are optional.
set -eu

has_header() {
  [ -e "/usr/include/$1" ] || echo "#include <$1>" | "${CXX:-c++}" -x c++ -M - >/dev/null 2>&1
}

# Looks for the thing itself where it can, so that other distributions and prefixes count too.
present() {
  case $1 in
    g++) command -v "${CXX:-c++}" >/dev/null ;;
    python3-venv) python3 -c 'import ensurepip, venv' 2>/dev/null ;;
    python3-dev) python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ;;
    libgtest-dev) has_header gtest/gtest.h ;;
    libbenchmark-dev) has_header benchmark/benchmark.h ;;
    libdnnl-dev) has_header oneapi/dnnl/dnnl_version.h ;;
    libxbyak-dev) [ "$(uname -m)" != x86_64 ] || has_header xbyak/xbyak_mnemonic.h ;;
    *) dpkg-query -W -f '${Status}' "$1" 2>/dev/null | grep -q 'ok installed' ;;
  esac
}

needed= optional= kind=needed
for package in "$@"; do
  case "$needed $optional " in *" $package "*) continue ;; esac
  if [ "$package" = --optional ]; then
    kind=optional
  elif ! present "$package"; then
    if [ $kind = needed ]; then needed="$needed $package"; else optional="$optional $package"; fi
  fi
done
[ -n "$needed$optional" ] || exit 0

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  [ -z "$needed" ] || echo "These system packages are missing (by their Debian names):$needed" >&2
  [ -z "$optional" ] || echo "Without these, some tests are skipped:$optional" >&2
  echo "To install them:  sudo apt-get install$needed$optional" >&2
  [ -z "$needed" ]
  exit
fi

apt_get() { DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@" >/dev/null; }
echo "Installing$needed$optional"
apt_get update || true # the lists at hand may still serve
# shellcheck disable=SC2086  # these are lists
[ -z "$needed" ] || apt_get install -y --no-install-recommends $needed
# shellcheck disable=SC2086
[ -z "$optional" ] || apt_get install -y --no-install-recommends $optional ||
  echo "Without these, some tests are skipped:$optional" >&2
