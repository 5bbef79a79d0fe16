#!/usr/bin/env bash
# Runs the tests marked `emulated` on the instruction sets that this x86-64 CPU lacks: AVX-512 on SIMDe, and NEON
# under qemu. The AVX-512 build uses clang, which splits 64-byte vectors far better than gcc, and so tests clang too.
#   run.sh [avx512] [neon]
set -euo pipefail
cd "$(dirname "$0")/../.."
targets=" ${*:-avx512 neon} "

install_packages() {
    if ! dpkg -s "$@" >/dev/null 2>&1; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
    fi
}

build() {
    local folder=$1
    shift
    [ -f "$folder/build.ninja" ] || meson setup "$folder" -Dwerror=true "$@" >/dev/null
    ninja --quiet -C "$folder"
}

run_avx512() {
    CC=clang build build/avx512 -Demulate_avx512=true -Donly_isa=avx512
    PYTHONPATH=build/avx512 python -m pytest -q -p no:cacheprovider -m emulated --isa avx512 --isa avx512vnni --isa avx512bf16
}

# An arm64 Python and our dependencies, unpacked into a folder. It needs neither multiarch nor binfmt.
unpack_arm_python() {
    local arm=$1
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
               -o "Dir::State::Lists=$arm/lists" -o "Dir::State::Status=$arm/status" -o "Dir::Cache=$arm/cache")
    mkdir -p "$arm/lists/partial" "$arm/cache/archives/partial"
    touch "$arm/status"
    "${apt[@]}" update
    "${apt[@]}" -y --download-only --no-install-recommends install python3 libstdc++6 >/dev/null
    for package in "$arm"/cache/archives/*.deb; do dpkg -x "$package" "$arm/root"; done
    local version
    version=$(readlink "$arm/root/usr/bin/python3")
    pip install -q --target "$arm/site" --only-binary :all: --python-version "${version#python}" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy cffi ml_dtypes pytest mpmath
    touch "$arm/ready"
}

run_neon() {
    local arm=$PWD/build/arm
    [ -f "$arm/ready" ] || unpack_arm_python "$arm"
    build "$arm/out" --cross-file tests/emulation/aarch64.ini -Donly_isa=neon
    local python=(-L "$arm/root" "$arm/root/usr/bin/python3")
    export PYTHONPATH=$arm/out:$arm/site OPENBLAS_NUM_THREADS=1
    unset OPENBLAS_CORETYPE
    qemu-aarch64 -cpu neoverse-n1 "${python[@]}" -m pytest -q -p no:cacheprovider -m emulated --isa neon --few-lengths
    # A core without SDOT must fall back.
    qemu-aarch64 -cpu cortex-a72 "${python[@]}" -c 'import fuelcpu; assert fuelcpu.supported_isas() == ["generic"]'
}

# The two run side by side.
avx512=
if [[ $targets == *" avx512 "* && $(python -c 'import fuelcpu; print(fuelcpu.supported_isas()[-1])') != avx512bf16 ]]; then
    install_packages libsimde-dev clang
    avx512=yes
fi
[[ $targets != *" neon "* ]] || install_packages qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross

jobs=()
if [[ $avx512 ]]; then run_avx512 & jobs+=($!); fi
if [[ $targets == *" neon "* ]]; then run_neon & jobs+=($!); fi
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit $status
