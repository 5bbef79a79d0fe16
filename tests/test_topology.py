"""The default thread count, on tables laid out as Linux and Windows give them for some well-known machines."""

import struct

import pytest

from fuelcpu._core import topology


def span(first, count):
    return f"{first}-{first + count - 1}"


def server(nodes, cores):
    """Linux numbers every core's first thread, and then their siblings."""
    total = nodes * cores
    files = {
        f"system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % total},{cpu % total + total}"
        for cpu in range(2 * total)
    }
    files |= {
        f"system/node/node{at}/cpulist": f"{span(at * cores, cores)},{span(total + at * cores, cores)}"
        for at in range(nodes)
    }
    return files | {"system/node/has_cpu": span(0, nodes)}


RAPTOR_LAKE = {
    f"system/cpu/cpu{cpu}/topology/thread_siblings_list": span(cpu // 2 * 2, 2) if cpu < 16 else cpu
    for cpu in range(32)
}
RAPTOR_LAKE["cpu_atom/cpus"] = "16-31"


def arm(*capacities):
    return {f"system/cpu/cpu{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate(capacities)}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        pytest.param(server(1, 16), range(32), 16, id="Ryzen 9 7950X"),
        pytest.param(server(2, 32), range(128), 32, id="two Xeon 8358"),
        pytest.param(server(2, 32), [0, 64, 40, 41, 42, 104], 3, id="part of them"),
        pytest.param(RAPTOR_LAKE, range(32), 8, id="Core i9-13900K"),
        pytest.param(RAPTOR_LAKE, range(20, 24), 4, id="only its efficiency cores"),
        pytest.param(arm(*[1024] * 64), range(64), 64, id="Graviton3"),
        pytest.param(arm(*[414] * 4, *[1024] * 4), range(8), 4, id="RK3588"),
        pytest.param({}, range(6), 6, id="no sysfs"),
    ],
)
def test_linux(files, allowed, expected, tmp_path):
    for name, text in files.items():
        (path := tmp_path / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert topology.linux_cores(allowed, str(tmp_path)) == expected


def core(mask, group=0, efficiency_class=0):
    return struct.pack("<IIBB20xHQH6x", 0, 48, mask.bit_count() > 1, efficiency_class, 1, mask, group)


def node(number, mask, group=0):
    return struct.pack("<III18xHQH6x", 1, 48, number, 1, mask, group)


CACHE, ALL = struct.pack("<II48x", 2, 56), 2**64 - 1
HYBRID = (
    [core(3 << 2 * at, 0, 1) + CACHE for at in range(8)]
    + [core(1 << at) for at in range(16, 32)]
    + [node(0, 2**32 - 1)]
)
TWO_GROUPS = [core(3 << 2 * at, group) for group in (0, 1) for at in range(32)]


@pytest.mark.parametrize(
    ("records", "mask", "expected"),
    [
        pytest.param(HYBRID, 0, 8, id="Core i9-13900K"),
        pytest.param(HYBRID, 0b111, 2, id="part of it"),
        pytest.param([*TWO_GROUPS, node(0, ALL), node(1, ALL, 1)], 0, 32, id="two sockets"),
        pytest.param([*TWO_GROUPS, node(0, ALL)], 0, 32, id="Threadripper 3990X"),
        pytest.param([], 0, 0, id="no answer"),
    ],
)
def test_windows(records, mask, expected):
    assert topology.windows_cores(b"".join(records), mask) == expected
