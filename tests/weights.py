"""Quantised weights of random bytes."""

import numpy as np

from fuelcpu import QuantizedWeight, ops
from fuelcpu._core.weight_formats import Coding

# Format: elements and bytes in a block, and where its f16 scales are.
BLOCKS = {
    "q4_0": (32, 18, [0]), "q4_1": (32, 20, [0, 2]), "q5_0": (32, 22, [0]), "q5_1": (32, 24, [0, 2]),
    "q8_0": (32, 34, [0]), "q8_1": (32, 36, [0]), "q2_k": (256, 84, [80, 82]), "q3_k": (256, 110, [108]),
    "q4_k": (256, 144, [0, 2]), "q5_k": (256, 176, [0, 2]), "q6_k": (256, 210, [208]),
    "iq4_nl": (32, 18, [0]), "iq4_xs": (256, 136, [0]), "mxfp4": (32, 17, []), "nvfp4": (64, 36, []),
    "tq1_0": (256, 54, [52]), "tq2_0": (256, 66, [64]),
}  # fmt: skip
SCALED = ["fp4", "e2m1", "affine4", "affine8", "f8e4m3_blocks"]


def scaled_weight(format, n, k, block_size):
    rng, coding = np.random.default_rng(0), Coding(format, (n, k), min(block_size, k))
    codes, extras = (
        rng.integers(0, 256, (n, coding.row_bytes()), np.uint8),
        rng.random((n, coding.row_extras()), np.float32),
    )
    extras /= 64
    if "affine" in format:
        extras[:, 1::2] = rng.integers(0, 1 << coding.kind.code_bits, extras[:, 1::2].shape)
    return QuantizedWeight._of(coding, np.where(codes & 127 == 127, 0, codes) if "f8" in format else codes, extras)


def random_weight(format, n, k):
    rng = np.random.default_rng(0)
    if format == "f8e4m3":
        return ops.quantize(rng.standard_normal((n, k)), format, scale=0.011)
    if format == "int16":
        return ops.quantize(rng.standard_normal((n, k)), format)
    if format == "int8":
        return QuantizedWeight.from_int8(rng.integers(-128, 128, (n, k), np.int8), rng.random(n, np.float32) / 64)
    if format == "nf4":
        return QuantizedWeight.from_nf4(rng.bytes(n * k // 2), rng.random(n * k // 64, np.float32), (n, k))
    if format in SCALED:
        return scaled_weight(format, n, k, 96)
    size, width, scales = BLOCKS[format]
    blocks = rng.integers(0, 256, (n * k // size, width), np.uint8)
    for at in scales:
        blocks[:, at : at + 2] = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if format == "mxfp4":
        blocks[:, 0] = rng.integers(115, 122, len(blocks))
    return QuantizedWeight.from_ggml(blocks, format, (n, k))
