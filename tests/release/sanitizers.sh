#!/usr/bin/env bash
# Runs tests on a build with gcc's sanitizers. Further arguments go to pytest.
#   quick    AddressSanitizer and UBSan, on the marked tests, with AVX2 or NEON
#   address  the same, on every test and instruction set
#   thread   ThreadSanitizer, on the tests that use the pool
set -euo pipefail
cd "$(dirname "$0")/../.."
mode=$1
shift

isa=$(python -c 'import fuelcpu; print(fuelcpu.supported_isas()[:2][-1])')
case $mode in
quick)
    options=(-Db_sanitize=address,undefined -Donly_isa="$isa")
    tests=(-m 'sanitized or emulated' --isa "$isa" --few-lengths)
    ;;
address)
    options=(-Db_sanitize=address,undefined)
    tests=(-m 'not (peers or packaging or exhaustive or measures_memory)')
    ;;
thread)
    options=(-Db_sanitize=thread -Donly_isa="$isa")
    tests=(-k 'thread or concurrent or fuzz' --isa "$isa")
    ;;
*)
    echo "sanitizers.sh: the mode is '$mode', expected quick, address or thread" >&2
    exit 2
    ;;
esac

# Checks as calls, and not inline, keep the unrolled kernels' build short.
flags='-w -g1 -fno-sanitize-recover=all --param=asan-instrumentation-with-call-threshold=0'
folder=build/sanitized-$mode
[ -f "$folder/build.ninja" ] ||
    CC=gcc meson setup "$folder" "${options[@]}" -Db_lundef=false -Doptimization=1 -Dc_args="$flags" >/dev/null
ninja --quiet -C "$folder"

# Python leaks at exit by design, and some tests ask for more memory than there is. libstdc++ is loaded
# with the runtime so that it can intercept the exceptions of C++ extensions.
[ "$mode" = thread ] && runtime=libtsan.so || runtime=libasan.so
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
ASAN_OPTIONS+=:detect_stack_use_after_return=0 # whose stacks may not be aligned for 64-byte vectors
export TSAN_OPTIONS=halt_on_error=1:allocator_may_return_null=1:ignore_noninstrumented_modules=1
PYTHONPATH=$PWD/$folder OPENBLAS_NUM_THREADS=1 LD_PRELOAD="$(gcc -print-file-name=$runtime) libstdc++.so.6" \
    python -m pytest -q -p no:cacheprovider --capture=sys "${tests[@]}" "$@"
