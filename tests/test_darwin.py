"""A Mac's count of cores, from native/system/darwin.c on a stand-in for its `sysctlbyname`."""

import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="it needs cc and GNU's linker"
)

HEADER = """
#pragma once
#include <pthread.h>
enum { QOS_CLASS_USER_INITIATED };
int pthread_attr_set_qos_class_np(pthread_attr_t *, int, int);
void *pthread_get_stackaddr_np(pthread_t);
size_t pthread_get_stacksize_np(pthread_t);
int sysctlbyname(const char *, void *, size_t *, void *, size_t);
"""
PROGRAM = """
#include <stdlib.h>
#include "native/system/darwin.c"

int sysctlbyname(const char *name, void *value, size_t *bytes, void *new_value, size_t new_bytes) {
    const char *text = getenv(name);
    if (!text) return -1;
    int number = atoi(text);
    size_t needed = number ? sizeof number : strlen(text) + 1;
    if (needed > *bytes) return -1;
    memcpy(value, number ? (const void *)&number : text, *bytes = needed);
    return 0;
}

int main(void) { printf("%d", fc_count_own_cores()); }
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("darwin")
    for name, text in {"pthread/qos.h": HEADER, "sys/sysctl.h": "", "main.c": PROGRAM}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    drop_unused = ["-ffunction-sections", "-Wl,--gc-sections"]
    subprocess.run(["cc", "-I.", f"-I{ROOT}", *drop_unused, "main.c", "-o", "count"], cwd=folder, check=True)
    return folder / "count"


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([("Super", 6), ("Performance", 12)], 18),
        ([("Super", 4), ("Efficiency", 6)], 4),
        ([("Performance", 8), ("Efficiency", 2)], 8),
        ([("Super", 2), ("Performance", 4), ("Efficiency", 6)], 6),
        ([(None, 4), (None, 4)], 4),
        ([("Standard", 3)], 3),
        ([], 0),
    ],
)
def test_all_but_efficiency_cores_count(program, levels, expected):
    settings = {"hw.nperflevels": str(len(levels))} if levels else {}
    for at, (name, cores) in enumerate(levels):
        settings |= {f"hw.perflevel{at}.physicalcpu": str(cores)} | ({f"hw.perflevel{at}.name": name} if name else {})
    assert int(subprocess.check_output([program], env=settings)) == expected
