"""Quantised weights of random bytes."""

import numpy as np

from fuelcpu import QuantizedWeight, ops

# Format: elements and bytes in a block, and where its f16 scales are.
BLOCKS = {
    "q4_0": (32, 18, [0]), "q4_1": (32, 20, [0, 2]), "q5_0": (32, 22, [0]), "q5_1": (32, 24, [0, 2]),
    "q8_0": (32, 34, [0]), "q8_1": (32, 36, [0]), "q2_k": (256, 84, [80, 82]), "q3_k": (256, 110, [108]),
    "q4_k": (256, 144, [0, 2]), "q5_k": (256, 176, [0, 2]), "q6_k": (256, 210, [208]),
}  # fmt: skip


def random_weight(format, n, k):
    rng = np.random.default_rng(0)
    if format == "f8e4m3":
        return ops.quantize(rng.standard_normal((n, k)), format, scale=0.011)
    if format == "int8":
        return QuantizedWeight.from_int8(rng.integers(-128, 128, (n, k), np.int8), rng.random(n, np.float32) / 64)
    if format == "nf4":
        return QuantizedWeight.from_nf4(rng.bytes(n * k // 2), rng.random(n * k // 64, np.float32), (n, k))
    size, width, scales = BLOCKS[format]
    blocks = rng.integers(0, 256, (n * k // size, width), np.uint8)
    for at in scales:
        blocks[:, at : at + 2] = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    return QuantizedWeight.from_ggml(blocks, format, (n, k))
