"""The CPU quotas of Linux's control groups, in version 1 or 2."""

import os
import re
from collections.abc import Iterator


def read_bytes(path: bytes) -> bytes:
    """Reads a file, or returns b"" on failure. The path is bytes because a cgroup's name need not be valid text."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _parts(path: bytes) -> list[bytes]:
    return [part for part in path.split(b"/") if part]


def _unescaped(path: bytes) -> bytes:
    """Decodes mountinfo's octal escapes. Few paths have one, so the slow regex is compiled only when needed."""
    return re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), path) if b"\\" in path else path


def _mounts(root: bytes, controllers: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields the root cgroup and the mount point of each mount of a hierarchy. Version 2 has empty `controllers`."""
    if not (table := read_bytes(root + b"/proc/self/mountinfo")):
        yield b"/", b"/sys/fs/cgroup/" + controllers
    for line in table.split(b"\n"):
        mount, _, system = (half.split(b" ") for half in line.partition(b" - "))
        if system[0] == (b"cgroup" if controllers else b"cgroup2") and (
            not controllers or b"cpu" in system[-1].split(b",")
        ):
            top, folder = map(_unescaped, mount[3:5])
            yield top, folder


def _folders(root: bytes) -> Iterator[bytes]:
    """Yields the folders of this process's cgroups, and of their visible ancestors."""
    for line in (read_bytes(root + b"/proc/self/cgroup") or b"0::/").split(b"\n"):
        controllers, colon, group = line.partition(b":")[2].partition(b":")
        if not colon or (controllers and b"cpu" not in controllers.split(b",")):
            continue
        for top, folder in _mounts(root, controllers):
            above, parts = _parts(top), _parts(group)
            below = parts[len(above) :]
            if parts[: len(above)] == above and b".." not in below:
                yield from (b"/".join([root + folder, *below[:depth]]) for depth in range(len(below) + 1))


def quotas(root: str = "") -> Iterator[int]:
    """Yields the CPU quota of each cgroup that has one, rounded down to whole cores but at least 1."""
    for folder in _folders(os.fsencode(root)):
        words = read_bytes(folder + b"/cpu.max").split()
        words = words or [read_bytes(folder + b"/cpu.cfs_%s_us" % name).strip() for name in (b"quota", b"period")]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            yield max(int(words[0]) // int(words[1]), 1)
