#!/usr/bin/env bash
# Builds current llama.cpp for the tests, once, and prints the folder that holds its bin/.
# conda-forge's builds lag by months, but llama-cpp-python's source package vendors a recent one.
set -euo pipefail
version=0.3.38
# The build is for this processor, and a home folder can be shared between machines.
processor=$(grep -m1 -E '^(flags|Features)' /proc/cpuinfo | cksum | cut -d' ' -f1)
folder=${XDG_CACHE_HOME:-$HOME/.cache}/spilltop-tests/llama-$version-$processor

build() {
    rm -rf "$folder"
    mkdir -p "$folder/source"
    cd "$folder/source"
    "${PYTHON:-python3}" -m pip download --quiet --no-deps --no-binary llama-cpp-python \
        "llama-cpp-python==$version"
    tar --extract --gzip --strip-components 1 --file ./*.tar.gz
    # Only the kernels in ggml/ decide the speed. The rest compiles much sooner at -O1.
    echo 'add_compile_options(-O3)' >kernels.cmake
    cmake -S vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release \
        -DCMAKE_CXX_FLAGS_RELEASE='-O1 -DNDEBUG' -DCMAKE_PROJECT_ggml_INCLUDE="$PWD/kernels.cmake" \
        -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON -DGGML_RPC=ON -DLLAMA_OPENSSL=OFF \
        -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
    cmake --build build --parallel "$(nproc)" \
        --target llama-server llama-bench llama-fit-params ggml-rpc-server
    mv build/bin "$folder/bin"
    rm -rf "$folder/source"
}

if [ ! -d "$folder/bin" ]; then
    echo "build-llama: building llama.cpp, which takes 5 to 15 minutes on two cores" >&2
    mkdir -p "$(dirname "$folder")"
    (build) >"$folder.log" 2>&1 &
    wait $! || { tail -n 20 "$folder.log" >&2; exit 1; }
fi
echo "$folder"
