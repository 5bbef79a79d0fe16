#!/usr/bin/env bash
# Runs tests on a build with sanitizers. Further arguments go to pytest.
#   quick    AddressSanitizer and UBSan, on the marked tests, with AVX2 and a model of AVX-VNNI, or with NEON
#   address  the same, on every test and on each instruction set that this CPU has
#   avx512   the same, on the marked tests, through SIMDe
#   neon     the same, on the marked tests, under qemu
#   thread   ThreadSanitizer, on the tests that use the pool
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/emulation/tools.sh
mode=$1
shift

isa=$(python -c 'import fuelcpu; print(fuelcpu.supported_isas()[:2][-1])')
# Checks as calls, and not inline, keep the unrolled kernels' build short.
compiler=gcc flags='--param=asan-instrumentation-with-call-threshold=0' runtime=$(gcc -print-file-name=libasan.so)
options=(-Db_sanitize=address,undefined)
case $mode in
quick)
    options+=(-Donly_isa="$isa" -Demulate_avx512=true)
    tests=(-m 'sanitized or emulated' --isa "$isa" --few-lengths)
    [ "$isa" != avx2 ] || tests+=(--isa avxvnni)
    ;;
address) tests=(-m 'not (peers or packaging or exhaustive or measures_memory)') ;;
avx512)
    install_packages libsimde-dev clang libclang-rt-dev
    # Unrolled as well as emulated, one file would take minutes.
    compiler=clang flags='-mllvm -asan-instrumentation-with-call-threshold=0 -D_Pragma(text)='
    runtime=$(clang -print-file-name=libclang_rt.asan-x86_64.so)
    options+=(-Donly_isa=avx512 -Demulate_avx512=true)
    tests=(-m emulated --isa avx512 --isa avx512bf16 --few-lengths)
    ;;
neon)
    unpack_arm_python
    options+=(-Donly_isa=neon --cross-file tests/emulation/aarch64.ini)
    tests=(-m emulated --isa neon --isa neonbf16 --few-lengths)
    ;;
thread)
    options=(-Db_sanitize=thread -Donly_isa="$isa") runtime=$(gcc -print-file-name=libtsan.so)
    tests=(-k 'thread or concurrent or fuzz' --isa "$isa")
    ;;
*)
    echo "sanitizers.sh: the mode is '$mode', expected quick, address, avx512, neon or thread" >&2
    exit 2
    ;;
esac

folder=$PWD/build/sanitized-$mode
CC=$compiler build "$folder" "${options[@]}" -Db_lundef=false -Doptimization=1 \
    -Dc_args="-w -g1 -fno-sanitize-recover=all $flags"

# Python leaks at exit by design, and some tests ask for more memory than there is. libstdc++ is loaded
# with the runtime so that it can intercept the exceptions of C++ extensions.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
ASAN_OPTIONS+=:detect_stack_use_after_return=0 # whose stacks may not be aligned for 64-byte vectors
export TSAN_OPTIONS=halt_on_error=1:allocator_may_return_null=1:ignore_noninstrumented_modules=1
pytest=(-m pytest -q -p no:cacheprovider --capture=sys "${tests[@]}" "$@")
if [ "$mode" = neon ]; then
    libraries=/usr/aarch64-linux-gnu/lib
    QEMU_SET_ENV=LD_PRELOAD=$(echo $libraries/libasan.so.?):$(echo $libraries/libubsan.so.?):libstdc++.so.6 \
        arm_python "$newest_arm" "$folder" "${pytest[@]}"
else
    PYTHONPATH=$folder OPENBLAS_NUM_THREADS=1 LD_PRELOAD="$runtime libstdc++.so.6" python "${pytest[@]}"
fi
