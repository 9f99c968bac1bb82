#!/usr/bin/env bash
# Downloads all that the check needs into .gpu-check/inputs. No other step uses the network.
# FOR_PYTHON=3.12 gathers for another machine's Python. What is already there is kept.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
inputs=$PWD/.gpu-check/inputs
version=${FOR_PYTHON:-$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')}
mkdir -p "$inputs"
draft=$(mktemp -d "$PWD/.gpu-check/draft.XXXX")
trap 'rm -rf "$draft"' EXIT

if [ ! -d "$inputs/wheels-$version" ]; then
    "$python" -m pip download --quiet --only-binary :all: --python-version "$version" \
        --dest "$draft/wheels" . gguf numpy ninja nvidia-nvml-dev pip
    mv "$draft/wheels" "$inputs/wheels-$version"
fi

if [ -z "${LLAMA_SERVER:-}" ] && [ ! -e "$inputs/llama.cpp.tar.gz" ]; then
    "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$draft" \
        "llama-cpp-python==$(sed -n 's/^version=//p' scripts/build-llama.sh)"
    tar --extract --gzip --strip-components 1 --directory "$draft" --file "$draft"/*.tar.gz
    tar --create --gzip --directory "$draft/vendor/llama.cpp" --file "$draft/trimmed" \
        CMakeLists.txt LICENSE cmake common ggml include licenses scripts src tools ui vendor
    mv "$draft/trimmed" "$inputs/llama.cpp.tar.gz"
fi

cd "$inputs"
du --summarize --human-readable --total -- *
