#!/usr/bin/env bash
# Installs a wheel from dist/ outside the checkout, and runs the README's first example on it.
#   linux    in a new environment, with the manual's PyTorch and ONNX examples; then the same from the git URL
#   arm      under qemu, and then the products' tests
#   windows  under wine, and then the tests. Further arguments go to pytest
#   macos    which cannot be run, so its headers, symbols and libraries are read
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/emulation/tools.sh
system=$1 root=$PWD place=$(mktemp -d)
shift
trap 'rm -rf "$place"' EXIT
unset PYTHONPATH

# The tests go along, but not the package.
cp -r tests examples docs bench tools native kernels dispatch README.md pyproject.toml "$place"
awk '/^```python$/ { inside = 1; next } inside && /^```$/ { exit } inside' README.md >"$place/first.py"
echo "import fuelcpu; print('The example ran on', fuelcpu.isa(), 'from', fuelcpu.__file__)" >>"$place/first.py"
cd "$place"

needs_glibc_2_28_at_most() {
    auditwheel show "$1" | tr '\n' ' ' | grep -oP 'platform tag: +"manylinux_2_(17|2[0-8])_\w+'
}

case $system in
linux)
    needs_glibc_2_28_at_most "$root"/dist/*manylinux*x86_64.whl
    python -m venv venv
    venv/bin/pip install -q torch==2.13.0 onnx onnxscript pytest
    for source in "$root"/dist/*manylinux*x86_64.whl "git+file://$root"; do
        venv/bin/pip uninstall -qy fuelcpu
        venv/bin/pip install -q "$source"
        venv/bin/python first.py
        venv/bin/python -m pytest -q -m peers -k 'README or pytorch or onnx' tests/test_docs.py
    done
    ;;
arm)
    needs_glibc_2_28_at_most "$root"/dist/*aarch64.whl
    unpack_arm_python
    install_for_arm site --no-deps "$root"/dist/*aarch64.whl
    arm_python cortex-a72 site first.py
    arm_python "$newest_arm" site first.py
    arm_python "$newest_arm" site -m pytest -q -m emulated --isa neoni8mm --few-lengths --only-levels "$@"
    ;;
windows)
    install_packages wine wine64
    folder=$root/build/wheels/windows
    # Wine's own C runtime lacks functions that NumPy needs, and conda's Python brings Microsoft's.
    export WINEPREFIX=$folder/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=d;ucrtbase=n,b'
    export WINEPATH="Z:$place/python;Z:$place/python/Library/bin;Z:$place/python/Scripts"
    cp -r "$folder/python" python
    python -m ziglang cc -target x86_64-windows-gnu -shared -o python/bcryptprimitives.dll tests/release/bcryptprimitives.c -ladvapi32
    pip install -q --no-warn-conflicts --target python/Lib/site-packages --only-binary :all: --python-version 3.11 --platform win_amd64 \
        pip numpy cffi ml_dtypes safetensors msgspec numba pytest mpmath colorama threadpoolctl meson
    # Python takes a file for an invalid handle, so its output goes through a pipe.
    windows() { wine "$@" </dev/null 2>&1 | cat; }
    windows python/python.exe -m pip install -q --no-index --no-deps "Z:$(echo "$root"/dist/*win_amd64.whl)"
    windows python/python.exe first.py
    for command in bench check pool; do windows "python/Scripts/fuelcpu-$command.exe" --help | grep usage:; done
    (windows python/python.exe -m mesonbuild.mesonmain setup out "Z:$root" || true) | grep LLVM-MinGW
    windows python/python.exe -m pytest -q --few-lengths "$@"
    ;;
macos)
    install_packages llvm
    python -m zipfile -e "$root"/dist/*macosx*.whl site
    module=site/_fuelcpu_native.abi3.so
    llvm-objdump --macho --private-headers $module >headers
    grep -q ARM64 headers && grep -q LC_CODE_SIGNATURE headers && grep -q 'minos 12.0' headers
    [ "$(llvm-objdump --macho --dylibs-used $module | grep -c '^\s*/')" = 1 ] # libSystem
    llvm-nm -g $module >symbols
    for symbol in 'T _PyInit__fuelcpu_native' 'T _fc_set_num_threads' 'U _pthread_attr_set_qos_class_np'; do
        grep "$symbol" symbols
    done
    # Only Python's own symbols are left for the loader to find.
    if llvm-nm -m -u $module | grep 'dynamically looked up' | grep -v ' _*Py'; then exit 1; fi
    ;;
*)
    echo "wheels.sh: the system is '$system', expected linux, arm, windows or macos" >&2
    exit 2
    ;;
esac
