#!/usr/bin/env bash
# Makes .gpu-check/venv from the gathered wheels. spilltop itself runs from the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
venv=.gpu-check/venv
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
wheels=.gpu-check/inputs/wheels-$version

if [ ! -d "$wheels" ]; then
    echo "gpu-check: first, with a network: make gpu-check-inputs FOR_PYTHON=$version" >&2
    exit 2
fi
# By name, as a copy from another machine has new times.
wanted=$(echo "$wheels"/*.whl)
[ -e "$venv/installed" ] && [ "$(cat "$venv/installed")" = "$wanted" ] && exit 0
# Debian's Python cannot put pip in a venv without a further package. pip runs from its own wheel.
"$python" -m venv --clear --without-pip "$venv"
pip=$(echo "$wheels"/pip-*.whl)/pip
"$venv/bin/python" -I "$pip" install --quiet --no-index --no-deps "$wheels"/*.whl
echo "$wanted" >"$venv/installed"
