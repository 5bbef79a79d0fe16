"""Encodes layers as the quantising tools store them, code by code, from the formats' definitions."""

import numpy as np

from fuelcpu import ops

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(codes, bits):
    """Along the last axis, from the low end."""
    fields = codes.astype(np.uint32).reshape(len(codes), -1, 32 // bits)
    return np.bitwise_or.reduce(fields << np.arange(0, 32, bits, dtype=np.uint32), -1).view(np.int32)


def rounded(values, groups, bits):
    """Codes `[n, k]`, zero points and f16 scales `[n, groups]`, and the values that they stand for."""
    members = [values[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (np.stack([extreme(x, 1, initial=0) for x in members], 1) for extreme in (np.min, np.max))
    scales = np.float16((high - low) / (2**bits - 1) + 1e-6)
    zeros = np.rint(-low / scales).clip(0, 2**bits - 1)
    codes = (np.rint(values / scales[:, groups]) + zeros[:, groups]).clip(0, 2**bits - 1)
    return codes, zeros, scales, np.float32((codes - zeros[:, groups]) * scales[:, groups])


def gptq(values, size, bits=4, version=1, shuffled=False):
    """Gives the tensors by name, and their values."""
    k = values.shape[1]
    groups = (np.random.default_rng(0).permutation(k) if shuffled else np.arange(k)) // size
    codes, zeros, scales, meant = rounded(values, groups, bits)
    stored = (zeros - (version == 1)) % 2**bits
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(stored.T, bits), "scales": scales.T}
    return tensors | {"g_idx": np.int32(groups)}, meant


def awq(values, size):
    def interleaved(x):
        return words(x.T.reshape(x.shape[1], -1, 8)[..., AWQ_ORDER].reshape(x.shape[1], -1), 4)

    codes, zeros, scales, meant = rounded(values, np.arange(values.shape[1]) // size, 4)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, meant


def fp8(values, block):
    (n, k), (height, width) = values.shape, block
    tiles = [[values[r : r + height, c : c + width] for c in range(0, k, width)] for r in range(0, n, height)]
    scales = np.float32([[np.abs(tile).max() / 448 for tile in row] for row in tiles])
    spread = scales.repeat(height, 0).repeat(width, 1)[:n, :k]
    codes = ops.cast(values / spread, "f8e4m3")
    return {"weight": codes, "weight_scale_inv": scales}, codes.astype(np.float32) * spread
