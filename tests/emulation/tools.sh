# What the scripts that run other platforms' code share. They start in the checkout's root.

install_packages() {
    if ! dpkg -s "$@" >/dev/null 2>&1; then
        # apt fails if another of these scripts is using it.
        flock /var/lib/apt apt-get update -qq
        DEBIAN_FRONTEND=noninteractive flock /var/lib/apt apt-get install -y -qq --no-install-recommends "$@" >/dev/null
    fi
}

build() {
    local folder=$1
    shift
    [ -f "$folder/build.ninja" ] || meson setup "$folder" "$@" >/dev/null
    ninja --quiet -C "$folder"
}

arm=$PWD/build/arm

# An arm64 Python and our dependencies, unpacked into a folder. It needs neither multiarch nor binfmt.
unpack_arm_python() {
    install_packages qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    mkdir -p "$arm"
    {
        flock 9
        unpack_arm_python_once
    } 9>"$arm/lock"
}

# The mark holds the list of packages, so that a longer list is installed again.
unpack_arm_python_once() {
    local packages=(numpy cffi ml_dtypes safetensors msgspec pytest mpmath)
    [ "$(cat "$arm/ready" 2>/dev/null)" != "${packages[*]}" ] || return 0
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
               -o "Dir::State::Lists=$arm/lists" -o "Dir::State::Status=$arm/status" -o "Dir::Cache=$arm/cache")
    mkdir -p "$arm/lists/partial" "$arm/cache/archives/partial"
    touch "$arm/status"
    "${apt[@]}" update
    "${apt[@]}" -y --download-only --no-install-recommends install python3 libstdc++6 >/dev/null
    for package in "$arm"/cache/archives/*.deb; do dpkg -x "$package" "$arm/root"; done
    install_for_arm "$arm/site" --upgrade "${packages[@]}"
    echo "${packages[*]}" >"$arm/ready"
}

install_for_arm() {
    local version
    version=$(readlink "$arm/root/usr/bin/python3")
    pip install -q --no-warn-conflicts --only-binary :all: --python-version "${version#python}" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --target "$@"
}

# arm_python CPU FOLDER ARGUMENTS..., where the folder has our module. qemu's own settings come from QEMU_SET_ENV.
arm_python() {
    local cpu=$1 folder=$2
    shift 2
    env -u OPENBLAS_CORETYPE PYTHONPATH="$folder:$arm/site" OPENBLAS_NUM_THREADS=1 \
        qemu-aarch64 -cpu "$cpu" -L "$arm/root" "$arm/root/usr/bin/python3" "$@"
}

# Without its vector extension, which we do not use, qemu's fullest core runs several times as fast.
newest_arm=max,sve=off,pauth-impdef=on
