#!/bin/sh
# Usage: test-on-every-torch.sh PYTHON FOLDER PYTEST_ARGUMENT...
# Runs test-on-torch.sh on each release of torch that pip lists as newer than PYTHON's. One that pip
# cannot install is named and passed over. Each takes gigabytes, so its environment is not kept.
set -eu
python=$1 folder=$2
shift 2

listing=$("$python" -m pip index versions torch)
own=$("$python" -c 'from importlib.metadata import version; print(version("torch").split("+")[0])')
newer=$({ echo "$own"; echo "$listing" | sed -n 's/^Available versions://p' | tr , '\n'; } |
  tr -d ' ' | cut -d+ -f1 | sort -Vu | awk -v own="$own" 'found; $0 == own "" { found = 1 }')

passed= failed= absent=
for version in $newer; do
  status=0
  "$(dirname "$0")/test-on-torch.sh" "$python" "$folder/$version" "$version" "$@" || status=$?
  rm -rf "${folder:?}/$version"
  case $status in
    0) passed="$passed $version" ;;
    69) absent="$absent $version" ;;
    *) failed="$failed $version" ;;
  esac
done
echo "torch after $own. Passed:${passed:- none}. Failed:${failed:- none}. Not installable:${absent:- none}."
[ -z "$failed" ] && { [ -n "$passed" ] || [ -z "$newer" ]; }
