#!/bin/sh
# Usage: test-on-torch.sh PYTHON FOLDER TORCH_VERSION PYTEST_ARGUMENT...
# Makes a wheel of what `make build` built against PYTHON's torch, and tests it on another release,
# in an environment in FOLDER that borrows every other package from PYTHON's. Exits with 69 if
# that release cannot be installed.
set -eu
python=$1 folder=$2 version=$3
shift 3
unset PYTHONPATH

site() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
other=$folder/bin/python
if [ ! -x "$other" ]; then
  "$python" -m venv --without-pip "$folder"
  site "$python" >"$(site "$other")/borrowed.pth"
fi
"$other" scripts/python-packages.py --torch "$version" || exit 69

rm -rf "$folder/wheel"
WOQ_BUILD_DIR=$PWD/build "$python" -m pip wheel -q --no-deps --no-build-isolation -w "$folder/wheel" .
"$other" -m pip install -q --no-deps --ignore-installed "$folder"/wheel/*.whl
"$other" -c "
import sys, torch, woqgemm
assert torch.__version__.startswith('$version'), torch.__version__
assert woqgemm.__file__.startswith(sys.prefix), woqgemm.__file__"
"$other" -m pytest "$@"
