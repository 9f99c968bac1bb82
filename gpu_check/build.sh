#!/usr/bin/env bash
# Builds .gpu-check/build/bin/llama-server for this machine's cards. Run again, it resumes.
# Arguments go to the build tool: -n only lists the steps.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/.gpu-check
archive=$work/inputs/llama.cpp.tar.gz
export PATH=$PATH:$work/venv/bin:/usr/local/cuda/bin:/opt/cuda/bin

refuse() { echo "gpu-check: $*" >&2; exit 2; }

[ -e "$archive" ] || refuse "first, with a network: make gpu-check-inputs"
for program in c++ cmake nvcc; do
    command -v $program >/dev/null ||
        refuse "no $program: install it, or name a CUDA build with LLAMA_SERVER=PATH"
done
# CMake knows "native" only from 3.24 on.
architectures=${CUDAARCHS:-$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader |
    sed 's/\.//; s/$/-real/' | sort -u | paste -sd';')} || refuse "nvidia-smi finds no card"

checksum=$(cksum <"$archive")
if [ ! -e "$work/source/unpacked" ] || [ "$(cat "$work/source/unpacked")" != "$checksum" ]; then
    rm -rf "$work/source" "$work/build"
    mkdir "$work/source"
    tar --extract --gzip --touch --no-same-owner --directory "$work/source" --file "$archive"
    echo "$checksum" >"$work/source/unpacked"
fi

# A toolkit from pip lacks some headers and libraries. These places are searched after its own.
major=$(nvcc --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
"${PYTHON:-python3}" gpu_check/toolkit.py "$work/toolkit" "$major"
export CUDA_PATH=$work/toolkit
headers=$(printf -- '-Xcompiler=-idirafter%s ' "$CUDA_PATH/include" \
    "$work"/venv/lib/python*/site-packages/nvidia/*/include)

# Left to itself, llama.cpp would take its build number from spilltop's git history.
cmake -S "$work/source" -B "$work/build" -G Ninja --log-level=WARNING \
    -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_NUMBER=1 -DLLAMA_BUILD_COMMIT=unknown \
    -DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$architectures" -DGGML_CUDA_NCCL=OFF \
    -DCMAKE_CUDA_FLAGS="$headers" \
    -DGGML_CUDA_FA_QUANTS='f16-f16;q8_0-q8_0' -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF ||
    refuse "CMake failed. The CUDA toolkit must have cuBLAS, or Python must have PyTorch"

# One run of nvcc can take 2 GiB.
jobs=$(awk -v cores="$(nproc)" '/^MemAvailable/ {
    room = int($2 / 2^21); print (room < 1 ? 1 : room < cores ? room : cores) }' /proc/meminfo)
cmake --build "$work/build" --parallel "$jobs" --target llama-server -- "$@"
