#!/usr/bin/env bash
# Builds and tests in a new environment, at one end of what pyproject.toml declares. Further arguments go to pytest.
#   oldest  gcc, the oldest Python, and the lowest version of each dependency, build tool and package of the examples
#   newest  clang, the newest Python, and the latest versions
# A Python that is not on the PATH comes from conda-forge, through micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."
end=$1
shift

declared() {
    python -c "import tomllib; file = tomllib.load(open('pyproject.toml', 'rb')); print(*$1, sep='\n')"
}
versions=$(declared "file['project']['classifiers']" | grep -oP 'Python :: \K3\.\d+' | sort -V)
needs=$(declared "file['project']['dependencies'] + file['project']['optional-dependencies']['numba'] + file['build-system']['requires']")
case $end in
oldest) compiler=gcc version=$(head -1 <<<"$versions") needs=${needs//>=/==} ;;
newest) compiler=clang version=$(tail -1 <<<"$versions") ;;
*)
    echo "portability.sh: the end is '$end', expected oldest or newest" >&2
    exit 2
    ;;
esac

folder=$PWD/build/$end
python=python$version
if ! "$python" -c '' 2>/dev/null; then
    python=$folder/python/bin/python
    [ -x "$python" ] || micromamba create -q -y -p "$folder/python" -c conda-forge "python=$version"
fi
"$python" -m venv --clear "$folder/venv"
export PATH=$folder/venv/bin:$PATH
unset PYTHONPATH
pip install -q -r <(echo "$needs") ninja pytest mpmath threadpoolctl
CC=$compiler pip install -q --no-build-isolation --no-deps -Cbuild-dir="$folder/out" -Csetup-args=-Dwerror=true .
python -m pytest -q -p no:cacheprovider "$@"

if [ "$end" = oldest ]; then
    pip install -q -r <(declared "file['project']['optional-dependencies']['examples']" | sed 's/>=/==/')
    # The examples' other tests need transformers, which asks for later versions.
    python -m pytest -q -p no:cacheprovider -m peers -k 'without_torch or a_gguf_file or a_photo' \
        tests/peers/test_generate.py tests/peers/test_siglip.py
fi
