"""Measures this CPU's FMA peak on one thread, and a large matmul's share of it, in turns so that both see one clock.

python bench/fma_peak.py
"""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import fuelcpu
from fuelcpu import ops

VECTOR_BYTES = {"avx2": 32, "avx512": 64, "avx512vnni": 64, "avx512bf16": 64}.get(fuelcpu.isa(), 16)
CHAINS, SIZE, ROUNDS = 12, 2048, 10

SOURCE = f"""
typedef float vector __attribute__((vector_size({VECTOR_BYTES})));
float spin(long rounds, float factor) {{
    vector sums[{CHAINS}], total = {{0}};
    for (int chain = 0; chain < {CHAINS}; chain++) sums[chain] = (float)chain + total;
    while (rounds--)
        for (int chain = 0; chain < {CHAINS}; chain++) sums[chain] = sums[chain] * factor + factor;
    for (int chain = 0; chain < {CHAINS}; chain++) total += sums[chain];
    return total[0] + total[1] + total[{VECTOR_BYTES // 4 - 1}];
}}
"""


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    fuelcpu.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "cc",
            "-O3",
            "-march=native",
            "-ffp-contract=fast",
            "-shared",
            "-fPIC",
            "-xc",
            "-",
            "-o",
            f"{folder}/spin.so",
        ]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        spin = ctypes.CDLL(f"{folder}/spin.so").spin
    for dtype in (np.float32, np.float64):
        a = np.random.default_rng(0).standard_normal((SIZE, SIZE)).astype(dtype)
        rounds = SIZE**3 * a.itemsize // (CHAINS * VECTOR_BYTES)
        calls = partial(spin, ctypes.c_long(rounds), ctypes.c_float(0.5)), partial(ops.matmul, a, a, out=a.copy())
        peak, ours = 2 * SIZE**3 / np.min([[seconds(call) for call in calls] for _ in range(ROUNDS)], 0) / 1e9
        print(f"{a.dtype}: peak {peak:.1f} GFLOP/s, matmul {SIZE}^3 {ours:.1f} GFLOP/s, {ours / peak:.0%}")


if __name__ == "__main__":
    main()
