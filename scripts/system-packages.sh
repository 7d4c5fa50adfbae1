#!/bin/sh
# Usage: system-packages.sh DEBIAN_PACKAGE...
# Installs those that are missing or, where it may not, names them and fails.
set -eu

has_header() { echo "#include <$1>" | "${CXX:-c++}" -x c++ -M - >/dev/null 2>&1; }

# Looks for the thing itself where it can, so that other distributions and prefixes count too.
present() {
  case $1 in
    g++) command -v "${CXX:-c++}" >/dev/null ;;
    python3-venv) python3 -c 'import ensurepip, venv' 2>/dev/null ;;
    libgtest-dev) has_header gtest/gtest.h ;;
    libbenchmark-dev) has_header benchmark/benchmark.h ;;
    libdnnl-dev) has_header oneapi/dnnl/dnnl_version.h ;;
    libxbyak-dev) [ "$(uname -m)" != x86_64 ] || has_header xbyak/xbyak_mnemonic.h ;;
    *) dpkg-query -W -f '${Status}' "$1" 2>/dev/null | grep -q 'ok installed' ;;
  esac
}

missing=
for package in "$@"; do
  present "$package" || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "These system packages are missing (by their Debian names):$missing" >&2
  echo "Install them and try again:  sudo apt-get install$missing" >&2
  exit 1
fi
export DEBIAN_FRONTEND=noninteractive
apt-get -qq -o DPkg::Lock::Timeout=300 update
# shellcheck disable=SC2086  # $missing is a list
apt-get -qq -o DPkg::Lock::Timeout=300 install -y --no-install-recommends $missing
