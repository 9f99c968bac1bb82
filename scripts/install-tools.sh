#!/usr/bin/env bash
# Installs the real programs that the tests drive, as far as this machine allows.
# A test whose program is absent skips with that reason, or fails under CI=true.
set -uo pipefail
cd "$(dirname "$0")/.."
tools=${SPILLTOP_TOOLS:-$PWD/.tools}
mkdir -p "$tools"

note() { echo "install-tools: $*" >&2; }

from_debian() {
    local wanted=()
    command -v cc >/dev/null || wanted+=(gcc libc6-dev)
    command -v c++ >/dev/null || wanted+=(g++)
    command -v cmake >/dev/null || wanted+=(cmake)
    command -v tmux >/dev/null || wanted+=(tmux)
    command -v ip >/dev/null || wanted+=(iproute2)
    command -v prometheus >/dev/null || wanted+=(prometheus)
    command -v openssl >/dev/null || wanted+=(openssl)
    command -v systemd-cat >/dev/null || wanted+=(systemd)
    command -v perf >/dev/null || wanted+=("$(perf_package)")
    compgen -G '/usr/share/vulkan/icd.d/lvp_icd*' >/dev/null || wanted+=(mesa-vulkan-drivers)
    [ ${#wanted[@]} -gt 0 ] || return 0
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        note "some tests need: sudo apt-get install ${wanted[*]}"
        return 0
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${wanted[@]}" \
        >/dev/null || note "could not install ${wanted[*]}"
}

perf_package() {
    if grep -qs '^ID=ubuntu' /etc/os-release; then echo "linux-tools-$(uname -r)"; else echo linux-perf; fi
}

from_conda_forge() {
    local folder=$tools/$1
    shift
    [ -e "$folder/installed" ] && return 0
    if ! command -v micromamba >/dev/null; then
        note "no micromamba, so no $1"
        return 0
    fi
    note "installing $*"
    if micromamba create -q -y -p "$folder" --override-channels -c conda-forge "$@" >/dev/null; then
        touch "$folder/installed"
    else
        note "could not install $*"
    fi
}

from_source() {
    local folder
    if folder=$(scripts/build-llama.sh); then
        ln -sfn "$folder" "$tools/llama-current"
    else
        note "could not build current llama.cpp"
    fi
}

from_debian
[ -n "${LLAMA_SERVER:-}" ] || from_source
from_conda_forge llama-9222 'llama.cpp=9222=cpu*'
from_conda_forge llama-8224 'llama.cpp=8224=cpu*'
from_conda_forge llama-5649 'llama.cpp=5649=cpu*'
from_conda_forge ollama 'ollama=0.24.0=cpu*'
from_conda_forge llama-cpp-python llama-cpp-python=0.3.16 'llama.cpp=6191=cpu*' python=3.12
