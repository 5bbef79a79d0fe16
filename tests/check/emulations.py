"""Kernels as a device might write them, in NumPy: honest ones, and ones with a fault."""

import numpy as np

from fuelcpu import ops, reference
from tests.harness import DTYPES, Inputs, to_dtype, wide

F32 = np.float32


def f32(x):
    return np.asarray(x).astype(F32)


def cut_bits(x, kept):
    return (f32(x).view(np.uint32) & np.uint32(0xFFFFFFFF << 23 - kept & 0xFFFFFFFF)).view(F32)


def truncated(values, dtype):
    nearest = wide(values.astype(dtype))
    bits = values.astype(dtype).view(np.uint16)
    return (bits - (np.abs(nearest) > np.abs(values))).astype(np.uint16).view(dtype)


def serial_matmul(a, b, step=1, accumulator=F32):
    sums = np.zeros((len(a), b.shape[1]), accumulator)
    for at in range(0, len(b), step):
        sums = (f32(sums) + f32(a[:, at : at + step]) @ f32(b[at : at + step])).astype(accumulator)
    return sums.astype(a.dtype)


def flash(q, k, v, causal=False, narrow=False, rescale=True, shift=0):
    top, total, out = np.full((*q.shape[:3], 1), -1e30, F32), F32(0), F32(0)
    visible = np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2] + shift, bool) | (not causal)
    for some in (slice(at, at + 32) for at in range(0, k.shape[2], 32)):
        scores = np.where(visible[:, some], f32(q) @ f32(k[:, :, some]).mT * F32(q.shape[3] ** -0.5), F32(-np.inf))
        top, before = np.maximum(top, scores.max(-1, keepdims=True)), top
        p, decay = np.exp(scores - top), np.exp(before - top)
        total = total * decay + p.sum(-1, keepdims=True)
        out = out * (decay if rescale else 1) + (f32(p.astype(q.dtype)) if narrow else p) @ f32(v[:, :, some])
    return (out / np.maximum(total, F32(1e-30))).astype(q.dtype)


def winograd(x, w, tile):
    """F(tile x tile, 3x3) in f32, from the Toom-Cook matrices of the usual points. It takes no padding."""
    points, size = np.array([0, 1, -1, 2, -2][: tile + 1], float), tile + 2

    def powers(count):
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    scales = np.append([np.prod([p - q for q in points if q != p]) for p in points], 1)[:, None]
    a, g, b = f32(powers(tile).T), f32(powers(3) / scales), f32(np.linalg.inv(powers(size)).T * scales)
    tiles = np.lib.stride_tricks.sliding_window_view(f32(x), (size, size), (2, 3))[:, :, ::tile, ::tile]
    y = a @ np.einsum("bcyxij,ocij->boyxij", b @ tiles @ b.T, g @ f32(w) @ g.T) @ a.T
    return y.swapaxes(3, 4).reshape(len(x), len(w), x.shape[2] - 2, x.shape[3] - 2).astype(x.dtype)


def norm(x, eps=1e-5, ddof=0, outside=False, one_pass=False):
    z, mean = f32(x), f32(x).mean(-1, keepdims=True)
    variance = (z * z).mean(-1, keepdims=True) - mean * mean if one_pass else z.var(-1, keepdims=True, ddof=ddof)
    return ((z - mean) / (np.sqrt(variance) + F32(eps) if outside else np.sqrt(variance + F32(eps)))).astype(x.dtype)


def softmax(x, counted=slice(None)):
    exponentials = np.exp(f32(x) - f32(x).max(-1, keepdims=True))
    return (exponentials / exponentials[..., counted].cumsum(-1)[..., -1:]).astype(x.dtype)


def honest(dtype):
    """(label, op, got, arguments, keywords)"""
    new = Inputs(dtype)
    for k in (7, 300, 2500):
        for kind, (a, b) in {
            "normal": (new(24, k), new(k, 20)),
            "positive": (new.positive(24, k), new.positive(k, 20)),
            "constant": (to_dtype(np.full((8, k), 0.1), dtype), to_dtype(np.full((k, 8), 0.7), dtype)),
        }.items():
            yield f"serial {kind} {k}", "matmul", serial_matmul(a, b), (a, b), {}
        x = new(16, k, scale=3)
        yield f"serial {k}", "softmax", softmax(x), (x,), {}
        yield f"two-pass {k}", "layer_norm", norm(x := to_dtype(wide(x) + 20, dtype)), (x,), {}
    q, k, v = new(3, 1, 2, 150, 32)
    yield "flash", "attention", flash(q, k, v, True), (q, k, v), {"causal": True}
    yield "flash, narrow", "attention", flash(q, k, v, narrow=True), (q, k, v), {"profile": "tensor_core"}
    if dtype == "f32":
        a, b = new(2, 64, 64)
        yield "tf32", "matmul", cut_bits(a, 10) @ cut_bits(b, 10), (a, b), {"profile": "tf32"}


def spoiled(got, where, value):
    got = got.copy()
    got[where] = value
    return got


def faulty(dtype, seed=0):
    """The same, where the label starts with the likely cause if the report should name one."""
    new, kind, half = Inputs(dtype, seed), DTYPES[dtype], dtype != "f32"

    def rounded(op, *args, **keywords):
        return getattr(reference, op)(*args, **keywords).astype(kind)

    for k in (67, 1027):
        a, b = new(48, k), new(k, 48)
        right = ops.matmul(a, b)
        yield "a dropped tail: 3", "matmul", ops.matmul(a[:, :-3], b[:-3]), (a, b), {}
        yield "a transposed result", "matmul", right.T, (a, b), {}
        yield "never written: last rows", "matmul", spoiled(right, slice(-2, None), 0), (a, b), {}
        yield "- one stale element", "matmul", spoiled(right, (5, 7), right[5, 6]), (a, b), {}
        yield (
            "a narrow accumulator",
            "matmul",
            serial_matmul(a, b, 4, kind if half else np.float16).astype(F32).astype(kind)
            if half
            else f32(serial_matmul(a, b, 1, DTYPES["bf16"])) * F32(1 + 2**-20),
            (a, b),
            {},
        )
        if half:
            yield "truncation", "matmul", truncated(reference.matmul(a, b), kind), (a, b), {}
        else:
            yield "TF32", "matmul", cut_bits(a, 10) @ cut_bits(b, 10), (a, b), {}
        x = new(32, k)
        yield "a dropped tail: 3", "sum", rounded("sum", x[:, :-3], 1), (x, 1), {}
        yield "- last term left out of the sum", "softmax", softmax(x, slice(-1)), (x,), {}
        yield "- sample variance", "layer_norm", norm(x, ddof=1), (x,), {}
        yield "- eps outside the root", "layer_norm", norm(x := new(32, k, scale=0.01), outside=True), (x,), {}
        yield "another eps", "rms_norm", rounded("rms_norm", x, eps=1e-5), (x,), {}
    x, bias = new(64, 64, scale=2), new(64)
    yield "the other GELU", "gelu_erf", rounded("gelu_tanh", x), (x,), {}
    yield "the other GELU", "bias_gelu", rounded("bias_gelu", x, bias, "none"), (x, bias), {}
    yield "the other RoPE", "rope", rounded("rope", x, x, x, True), (x, x, x), {}
    yield "- a lost NaN", "relu", np.fmax(y := spoiled(x, (3, 3), np.nan), 0).astype(kind), (y,), {}
    yield "- sigmoid GELU", "gelu_tanh", (wide(x) / (1 + np.exp(-1.702 * wide(x)))).astype(kind), (x,), {}
    if half:
        yield "truncation", "cast", truncated(y := new(999, dtype="f32"), kind), (y, dtype), {}
    else:
        yield "- one-pass variance", "layer_norm", norm(y := x + F32(300), one_pass=True), (y,), {}
    q, (k, v), tensor_core = new(1, 4, 70, 32), new(2, 1, 4, 100, 32), {"profile": "tensor_core"}
    causal = {"causal": True, **tensor_core}
    yield "a shifted mask", "attention", flash(q, k, v, True, shift=1), (q, k, v), causal
    yield "a shifted mask", "attention", flash(q, k, v, True, shift=-1), (q, k, v), causal
    yield "a shifted mask", "attention", flash(q, k, v, True, shift=-30), (q, k, v), causal
    yield "a dropped tail: 4", "attention", flash(q, k[:, :, :96], v[:, :, :96]), (q, k, v), tensor_core
    yield "- no rescaling", "attention", flash(q, k, v, rescale=False), (q, k, v), tensor_core
    yield "- one head's values", "attention", flash(q, k, v[:, [0, 1, 3, 3]]), (q, k, v), tensor_core
    x, w, bias = new(2, 8, 12, 12), new(6, 8, 3, 3), new(6)
    yield "a missing bias", "conv2d", rounded("conv2d", x, w), (x, w, bias), {}
    yield "- a flipped kernel", "conv2d", rounded("conv2d", x, w[..., ::-1]), (x, w), {}
    edge = ops.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "replicate")
    yield "- replicated padding", "conv2d", rounded("conv2d", edge, w), (x, w), {"padding": 1}
