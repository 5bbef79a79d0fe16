"""The cases that are made of multiplications and additions, and those that prepare their weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fuelcpu import ops, pbp, pool, reference
from fuelcpu._conv_geometry import PBP_DTYPES, PBP_LAYOUTS
from fuelcpu._dtype_names import BATCH_NORM_INPUTS, GGML_FORMATS, QUANTIZED_INPUTS
from fuelcpu._dtypes import Array
from fuelcpu.bench._case import Case, Inputs, Job

Build = Callable[..., Job]


def _linear(rows: int, depth: int, columns: int, format: str | None = None) -> Build:
    def build(new: Inputs, m: int = rows, k: int = depth, n: int = columns) -> Job:
        w = new.normal(n, k)
        return Job(new.normal(m, k), ops.quantize(w, format) if format else w, flops=2 * m * k * n)

    return build


def _matmul(new: Inputs, m: int = 768, k: int = 768, n: int = 768) -> Job:
    return Job(new.normal(m, k), new.normal(k, n), flops=2 * m * k * n)


def _integer_matmul(new: Inputs, m: int = 768, k: int = 768, n: int = 768) -> Job:
    return Job(*(new.rng.integers(-1, 2, shape, np.int8) for shape in [(m, k), (k, n)]), flops=2 * m * k * n)


def _batched(new: Inputs, batch: int = 64, m: int = 64, k: int = 32, n: int = 64) -> Job:
    return Job(new.normal(batch, m, k), new.normal(batch, k, n), flops=2 * batch * m * k * n)


def _fused_linear(new: Inputs, m: int = 16, k: int = 2048, n: int = 2048) -> Job:
    return Job(new.normal(m, k), new.normal(k, n), new.normal(n), flops=2 * m * k * n)


def _nf4(new: Inputs, m: int = 1, k: int = 2048, n: int = 2048) -> Job:
    w = ops.quantize(new.normal(n, k), "nf4")
    return Job(new.normal(m, k), w.data, w.absmax, flops=2 * m * k * n)


def _weight(format: str | None = None, looked_up: bool = False, /, **options: Any) -> Build:
    def build(new: Inputs, n: int = 1024, k: int = 1024) -> Job:
        w = new.normal(n, k)
        return Job(ops.quantize(w, format) if format else w, *[new.indices(n, n)] * looked_up, **options)

    return build


def _attention(new_tokens: int, context: int, masked: bool = False) -> Build:
    def build(
        new: Inputs,
        heads: int = 16,
        kv_heads: int = 4,
        queries: int = new_tokens,
        keys: int = context,
        head_dim: int = 64,
    ) -> Job:
        qkv = new.normal(1, heads, queries, head_dim), *new.normal(2, 1, kv_heads, keys, head_dim)
        if masked:
            return Job(*qkv, mask=new.mask(queries, keys) | (np.arange(keys) == 0), flops=4 * qkv[0].size * keys)
        return Job(*qkv, causal=True, flops=4 * qkv[0].size * max(keys - queries / 2, keys / 2))

    return build


def _attention_backward(new: Inputs, heads: int = 8, tokens: int = 512, head_dim: int = 64) -> Job:
    return Job(*new.normal(4, 1, heads, tokens, head_dim), causal=True, flops=5 * heads * tokens**2 * head_dim)


def _paged(
    new: Inputs, batch: int = 8, heads: int = 16, kv_heads: int = 4, keys: int = 1024, head_dim: int = 64
) -> Job:
    table = new.rng.permutation(batch * -(-keys // 16)).reshape(batch, -1)
    q, caches = new.normal(batch, heads, 1, head_dim), new.normal(2, table.size, 16, kv_heads, head_dim)
    return Job(q, *caches, table, np.full(batch, keys), flops=4 * q.size * keys)


def _selective(new: Inputs, tokens: int = 256, width: int = 1536, state: int = 16) -> Job:
    operands = *new.normal(2, 1, tokens, width), -new.positive(width, state), *new.normal(2, 1, tokens, state)
    return Job(*operands, delta_softplus=True, flops=16 * tokens * width * state)


def _ssd(new: Inputs, tokens: int = 256, heads: int = 24, head_dim: int = 64, state: int = 128) -> Job:
    x, steps = new.normal(1, tokens, heads, head_dim), ops.mul(new.positive(1, tokens, heads), 0.02)
    return Job(x, steps, -new.positive(heads), *new.normal(2, 1, tokens, 1, state), flops=4 * x.size * state)


def _causal_conv(new: Inputs, channels: int = 1536, tokens: int = 512) -> Job:
    return Job(new.normal(1, channels, tokens), new.normal(channels, 4), activation="silu")


def _convolution(job: Callable[..., Job]) -> Build:
    """From `job(new, images, channels)`."""
    return lambda new, batch=4, channels=64, side=28: job(new, new.normal(batch, channels, side, side), channels)


def _sliding(x: Array, w: Array, **options: Any) -> Job:
    return Job(x, w, flops=2 * x.size // x.shape[1] * w.size, **options)


def _weight_gradient(new: Inputs, x: Array, channels: int) -> Job:
    return Job(
        x, new.normal(*x.shape), weight_shape=(channels, channels, 3, 3), padding=1, flops=18 * x.size * channels
    )


def _pbp(op: str, layout: str) -> Case:
    def job(new: Inputs, x: Array, channels: int) -> Job:
        plain = _sliding(x, new.normal(channels, channels, 3, 3))
        codes = zip((x, plain.operands[1], x), ("bf01", "oi01", "bf01"), layout.split("_"), strict=True)
        arrays = (array.transpose([*map(usual.index, code)]).copy() for array, usual, code in codes)
        return Job(*arrays, padding=((1, 1), (1, 1)), flops=plain.flops)

    def function(img: Array, filter: Array, out: Array, padding: Any) -> Array:
        getattr(pbp, op)(img, filter, out, padding)
        return out

    def exactly(img: Array, filter: Array, out: Array, padding: Any) -> Any:
        return reference.conv2d(img, filter, padding=padding, layout=layout)

    return Case("pbp", _convolution(job), op, layout, dtypes=PBP_DTYPES, function=function, reference=exactly)


def _batch_norm(new: Inputs, batch: int = 32, channels: int = 128, side: int = 56) -> Job:
    return Job(new.normal(batch, channels, side, side), *new.rng.standard_normal((2, channels), np.float32))


def _batch_norm_backward(new: Inputs, batch: int = 8, channels: int = 128, side: int = 56) -> Job:
    x, dy = new.normal(2, batch, channels, side, side)
    return Job(x, dy, *new.rng.uniform(0.5, 2, (3, channels)).astype(np.float32))


def _exact_batch_norm(x: Array, gamma: Array, beta: Array) -> Any:
    x = reference.contiguize(x)
    x = x - x.mean((0, 2, 3), keepdims=True)
    return x * (gamma / np.sqrt((x * x).mean((0, 2, 3)) + 1e-5))[:, None, None] + beta[:, None, None]


def _exact_batch_norm_backward(*operands: Array) -> Any:
    x, dy, gamma, mean, variance = (reference.contiguize(x[:, None, None] if x.ndim == 1 else x) for x in operands)
    average, inverse = partial(np.mean, axis=(0, 2, 3), keepdims=True), (variance + 1e-5) ** -0.5
    normal = (x - mean) * inverse
    return gamma * inverse * (dy - average(dy) - normal * average(dy * normal))


_quantized = partial(Case, dtypes=QUANTIZED_INPUTS, lossy=1e-6)
_qmatmul = partial(_quantized, "qmatmul", kernels="qmatmul pack_blocks", packs=1, arithmetic="int8", lossy=0.02)
_conv2d = partial(Case, "conv2d", packs=1)

PRODUCT_CASES = [
    Case("matmul", _matmul),
    Case("matmul", _batched, variant="batched"),
    Case("matmul", _integer_matmul, variant="i8", arithmetic="int8", dtypes=["f32"]),
    Case("fused_linear", _fused_linear),
    Case("linear", _linear(1, 2048, 4096), variant="decode", packs=1),
    Case("linear", _linear(512, 576, 1536), variant="prompt", packs=1),
    Case("pack", _weight()),
    Case("index_select", _weight(None, True), "packed_rows", "packed", packs=0),
    _quantized("index_select", _weight("q4_k", True), "packed_block_rows", "q4_k", packs=0),
    _quantized("index_select", _weight("nf4", True), "panel_rows", "nf4", packs=0),
    *(_qmatmul(_linear(1, 2048, 1024, format), variant=f"{format} decode") for format in GGML_FORMATS),
    *(_qmatmul(_linear(128, 2048, 1024, format), variant=f"{format} prompt") for format in ("q4_0", "q8_0", "q4_k")),
    _quantized("nf4_matmul", _nf4),
    _quantized("quantize", _weight(format="q4_k"), variant="q4_k", lossy=0.1),
    _quantized("quantize", _weight(format="nf4"), "nf4_quantize", "nf4", lossy=0.2),
    _quantized("dequantize", _weight("q4_k"), variant="q4_k"),
    _quantized("dequantize", _weight("nf4"), "nf4_dequantize", "nf4"),
    Case("attention", _attention(512, 512), "flash_attn", "prompt"),
    Case("attention", _attention(1, 4096), "flash_attn", "decode"),
    Case("attention", _attention(256, 512, masked=True), "masked_attn", "masked"),
    Case("attention_backward", _attention_backward, " ".join(f"flash_attn_backward_{which}" for which in "qkv")),
    Case("paged_attention", _paged, "paged_attn"),
    _conv2d(
        _convolution(lambda new, x, c: _sliding(x, new.normal(c, c, 3, 3), padding=1)), "conv2d winograd_filters", "3x3"
    ),
    _conv2d(_convolution(lambda new, x, c: _sliding(x, new.normal(4 * c, c, 1, 1))), variant="1x1"),
    _conv2d(
        _convolution(lambda new, x, c: _sliding(x, new.normal(c, 1, 3, 3), padding=1, groups=c)), variant="depthwise"
    ),
    Case("conv_transpose2d", _convolution(lambda new, x, c: _sliding(x, new.normal(c, 32, 4, 4), stride=2, padding=1))),
    Case(
        "conv2d_backward_input",
        _convolution(lambda new, x, c: _sliding(x, new.normal(c, c, 3, 3), input_shape=x.shape, padding=1)),
        "conv_transpose2d",
    ),
    Case("conv2d_backward_weight", _convolution(_weight_gradient)),
    *(_pbp(op, layout) for op, layout in PBP_LAYOUTS.items()),
    Case("max_pool2d", _convolution(lambda new, x, _: Job(x, kernel=3, stride=2, padding=1))),
    Case("max_pool2d_backward", _convolution(lambda new, x, _: Job(x, ops.neg(ops.max_pool2d(x, 2)), kernel=2))),
    Case("selective_scan", _selective, arithmetic="f64"),
    Case("ssd_chunk_scan", _ssd, arithmetic="f64"),
    Case("causal_conv1d", _causal_conv),
    Case(
        "batch_norm", _batch_norm, "bn_stats bn_aggregate bundle_store",
        dtypes=BATCH_NORM_INPUTS, function=pool.batch_norm, reference=_exact_batch_norm,
    ),
    Case(
        "batch_norm_backward", _batch_norm_backward, "bn_gradient_sums bn_backprop bundle_load",
        dtypes=BATCH_NORM_INPUTS, function=pool.batch_norm_backward, reference=_exact_batch_norm_backward,
    ),
]  # fmt: skip
