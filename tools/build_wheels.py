"""Builds the wheels for every system into dist/, on Linux x86-64. It needs micromamba.

Linux gets gcc on the headers of glibc 2.28: on x86-64 version 12, for which the kernels are tuned.
The others get zig's clang.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Target(NamedTuple):
    tag: str
    system: str
    cpu: str
    conda: str
    """conda-forge's name for the platform."""
    zig: str = ""
    numpy_tag: str = ""


TARGETS = {
    "linux-x86_64": Target("manylinux_2_28_x86_64", "linux", "x86_64", "linux-64"),
    "linux-aarch64": Target("manylinux_2_28_aarch64", "linux", "aarch64", "linux-aarch64"),
    "windows": Target("win_amd64", "windows", "x86_64", "win-64", "-target x86_64-windows-gnu"),
    "macos": Target(
        "macosx_12_0_arm64",
        "darwin",
        "aarch64",
        "osx-arm64",
        "-target aarch64-macos.12.0 -mcpu=apple_m1",
        "macosx_14_0_arm64",
    ),
}


def run(*command: object, **environment: str) -> None:
    subprocess.run([*map(str, command)], check=True, env=os.environ | environment)


def python(*arguments: object, **environment: str) -> None:
    run(sys.executable, "-m", *arguments, **environment)


def conda_prefix(folder: Path, platform: str, *packages: str) -> Path:
    if not (folder / "conda-meta").exists():
        run("micromamba", "create", "-qy", "-p", folder, "--platform", platform, "-c", "conda-forge", *packages)
    return folder


def target_python(target: Target, folder: Path) -> Path:
    """Its headers and NumPy's, and for Windows its import library."""
    prefix = conda_prefix(folder / "python", target.conda, "python=3.11")
    if not (prefix / "site/numpy").exists():
        only = "--only-binary", ":all:", "--python-version", "3.11", "--platform", target.numpy_tag or target.tag
        python("pip", "install", "-q", "--target", prefix / "site", *only, "numpy")
    return prefix


def binaries(target: Target, folder: Path) -> dict[str, list[str]]:
    if target.zig:
        import ziglang

        zig = str(Path(ziglang.__file__).with_name("zig"))
        return {"c": [zig, "cc", *target.zig.split()], "ar": [zig, "ar"]}
    packages = f"gcc_impl_{target.conda}={12 if target.cpu == 'x86_64' else 14}", f"sysroot_{target.conda}=2.28"
    tools = conda_prefix(folder / "gcc", "linux-64", *packages) / f"bin/{target.cpu}-conda-linux-gnu"
    return {"c": [f"{tools}-gcc"], "ar": [f"{tools}-ar"]}


def cross_file(target: Target, folder: Path) -> Path:
    machine = {"system": target.system, "cpu_family": target.cpu, "cpu": target.cpu, "endian": "little"}
    sections: dict[str, dict[str, Any]] = {
        "binaries": binaries(target, folder),
        "host_machine": machine,
        "properties": {"needs_exe_wrapper": True},
        # zig cannot use meson's precompiled headers, and adds debug information unless it is told to strip.
        "built-in options": {"b_pch": not target.zig, "c_link_args": ["-s"], "c_args": ["-g0"], "werror": True},
        "project options": {"target_python": str(target_python(target, folder))},
    }
    lines = (
        line
        for name, values in sections.items()
        for line in (
            f"[{name}]",
            *(f"{key} = {str(x).lower() if type(x) is bool else repr(x)}" for key, x in values.items()),
        )
    )
    (path := folder / "cross.ini").write_text("\n".join(lines) + "\n")
    return path


def remove_search_path(wheel: Path, folder: Path) -> None:
    """conda-forge's gcc points the module at its own libraries."""
    python("wheel", "unpack", "-d", folder / "unpacked", wheel)
    (module,) = folder.glob("unpacked/*/_fuelcpu_native.abi3.so")
    run("patchelf", "--remove-rpath", module)
    python("wheel", "pack", "-d", wheel.parent, module.parent)
    run("rm", "-r", folder / "unpacked")


def build(name: str, destination: Path) -> None:
    target, folder = TARGETS[name], ROOT / "build/wheels" / name
    folder.mkdir(parents=True, exist_ok=True)
    settings = f"-Cbuild-dir={folder / 'out'}", f"-Csetup-args=--cross-file={cross_file(target, folder)}"
    run("rm", "-rf", raw := folder / "raw")
    cache = {"ZIG_GLOBAL_CACHE_DIR": str(folder.parent / "zig"), "ZIG_LOCAL_CACHE_DIR": str(folder.parent / "zig")}
    python("pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", raw, *settings, ROOT, **cache)
    python("wheel", "tags", "--remove", "--platform-tag", target.tag, *raw.iterdir())
    (wheel,) = raw.iterdir()
    if target.system == "linux":
        remove_search_path(wheel, folder)
    wheel.replace(destination / wheel.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    (destination := ROOT / "dist").mkdir(exist_ok=True)
    for name in parser.parse_args().only:
        build(name, destination)


if __name__ == "__main__":
    main()
