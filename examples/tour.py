"""A short tour of fuelcpu: real kernels, checked against the float64 reference and timed. It downloads nothing."""

import sys
from typing import Any

import numpy as np

import fuelcpu
from fuelcpu import CpuStorageBytes, bench, dispatch, ops, reference


def check(title: str, got: Any, expected: Any) -> None:
    error = np.abs(got - expected).max() / np.abs(expected).max()
    print(f"{title:<58} error {error:.0e}")
    if not error < 1e-5:
        sys.exit("that is more than rounding can explain")


def main() -> int:
    print(f"Running on {fuelcpu.isa()} with {fuelcpu.get_num_threads()} threads.\n")
    rng = np.random.default_rng(0)
    x = rng.standard_normal((256, 576), np.float32)

    weight = ops.cast(rng.standard_normal((1536, 576)) / 24, "bf16")
    y = ops.linear(ops.rms_norm(x), ops.pack(weight), activation="silu")
    check(
        "RMS norm, then a packed bf16 layer with a fused SiLU",
        y,
        reference.linear(reference.rms_norm(x), weight, activation="silu"),
    )

    q, new = (rng.standard_normal((1, 9, 100, 64), np.float32), rng.standard_normal((1, 3, 100, 64), np.float32))
    cache = ops.write_slice(np.full((1, 3, 1024, 64), np.nan, np.float32), new, (0, 0, 0, 0))
    mixed = ops.attention(q, cache, cache, causal=True, k_len=100)
    check(
        "Causal GQA attention on a cache whose spare slots are NaN",
        mixed,
        reference.attention(q, new, new, causal=True),
    )

    source = dispatch.Storage(CpuStorageBytes.from_slice(x), "f32")
    result = dispatch.Storage(CpuStorageBytes.alloc(x.nbytes), "f32")
    layouts = [dispatch.Layout((576, 256), strides=(1, 576)), dispatch.Layout((576, 256))]
    dispatch.default_table().run("softmax_last_dim", [source], [result], layouts, {"outer_count": 576, "last_dim": 256})
    check(
        "Softmax of a transposed view, through the dispatch table",
        result.bytes.as_slice("f32"),
        reference.softmax(x.T).ravel(),
    )

    try:
        ops.linear(x, weight[:, :500])
    except fuelcpu.FuelError as error:
        print(f"\nA wrong call says why:\n  {error}\n")
    return bench.main(["silu", "cast", "softmax", "rms_norm", "rope", "contiguize", "linear", "attention"])


if __name__ == "__main__":
    sys.exit(main())
