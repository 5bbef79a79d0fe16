#!/usr/bin/env bash
# Runs the tests marked `emulated` on the instruction sets that this x86-64 CPU lacks: AVX-512 on SIMDe, and NEON
# under qemu. The AVX-512 build uses clang, which splits 64-byte vectors far better than gcc, and so tests clang too.
#   run.sh [avx512] [neon]
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/emulation/tools.sh
targets=" ${*:-avx512 neon} "
marked=(-m pytest -q -p no:cacheprovider -m emulated)

run_avx512() {
    CC=clang build build/avx512 -Dwerror=true -Demulate_avx512=true -Donly_isa=avx512
    PYTHONPATH=build/avx512 python "${marked[@]}" --isa avx512 --isa avx512vnni --isa avx512bf16
}

run_neon() {
    build "$arm/out" -Dwerror=true --cross-file tests/emulation/aarch64.ini -Donly_isa=neon
    arm_python "$newest_arm" "$arm/out" "${marked[@]}" --isa neonbf16 --few-lengths --only-levels &
    arm_python neoverse-n1 "$arm/out" "${marked[@]}" --isa neon --few-lengths
    wait $!
    # A core without an extension must fall back.
    arm_python neoverse-n1 "$arm/out" -c 'import fuelcpu; assert fuelcpu.supported_isas() == ["generic", "neon"]'
    arm_python cortex-a72 "$arm/out" -c 'import fuelcpu; assert fuelcpu.supported_isas() == ["generic"]'
}

# The two run side by side.
avx512=
if [[ $targets == *" avx512 "* && $(python -c 'import fuelcpu; print(fuelcpu.supported_isas()[-1])') != avx512bf16 ]]; then
    install_packages libsimde-dev clang
    avx512=yes
fi
[[ $targets != *" neon "* ]] || unpack_arm_python

jobs=()
if [[ $avx512 ]]; then run_avx512 & jobs+=($!); fi
if [[ $targets == *" neon "* ]]; then run_neon & jobs+=($!); fi
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit $status
