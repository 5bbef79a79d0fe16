"""The benchmark's cases, at the sizes of a small language model."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import ops
from fuelcpu._dtypes import Array


class Inputs:
    """Seeded operands of one float type."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self.rng = dtype, np.random.default_rng(0)

    def normal(self, *shape: int) -> Array:
        return ops.cast(self.rng.standard_normal(shape), self.dtype)

    def positive(self, *shape: int) -> Array:
        return ops.cast(self.rng.uniform(0.1, 4, shape), self.dtype)

    def indices(self, limit: int, *shape: int) -> Array:
        return self.rng.integers(0, limit, shape)

    def mask(self, *shape: int) -> Array:
        return self.rng.random(shape) < 0.5


class Case(NamedTuple):
    op: str
    operands: Callable[[Inputs], tuple[Any, ...]]
    numpy: Callable[..., Any] | None
    """What a NumPy user would write, from the same operands."""
    options: Mapping[str, Any] = {}
    flops: float = 0
    """With none, the rate is in bytes."""
    packs: bool = False
    """Our second operand is packed before timing."""
    lossy: float = 0
    """The error that quantising may add. Such a case runs only in the types that quantised weights work with."""


def _softmax(x: Array) -> Any:
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def _rms_norm(x: Array, weight: Array) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def _rope(x: Array, cos: Array, sin: Array) -> Any:
    low, high = np.split(x, 2, -1)
    return x * cos + np.concatenate([-high, low], -1) * sin


def _causal_attention(q: Array, k: Array, v: Array) -> Any:
    (batch, _, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    scores = q.reshape(batch, kv_heads, -1, queries, head_dim) @ k[:, :, None].swapaxes(-1, -2) * head_dim**-0.5
    return _softmax(np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)) @ v[:, :, None]


def _write_slice(dest: Array, source: Array) -> Array:
    dest[:, 256 : 256 + source.shape[1]] = source
    return dest


def _write_rows(dest: Array, source: Array, indices: Array) -> Array:
    dest[indices] = source
    return dest


def _add_at(base: Array, places: Any, src: Array) -> Array:
    result = base.copy()
    np.add.at(result, places, src)
    return result


def _gelu(x: Array) -> Any:
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def _centred(x: Array) -> Any:
    return x - x.mean(-1, keepdims=True)


def _layer_norm(x: Array) -> Any:
    return _centred(x) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _norm_backward(x: Array, grad: Array, eps: float) -> Any:
    square = (x * x).mean(-1, keepdims=True) + eps
    return (grad - x * (grad * x).mean(-1, keepdims=True) / square) / np.sqrt(square)


def _logits(new: Inputs) -> tuple[Array, Array]:
    return new.normal(32, 49152), new.indices(49152, 32)


def _positive(new: Inputs) -> tuple[Array]:
    return (new.positive(1024, 1024),)


def _one(new: Inputs) -> tuple[Array]:
    return (new.normal(1024, 1024),)


def _two(new: Inputs) -> tuple[Array, Array]:
    return new.normal(1024, 1024), new.normal(1024, 1024)


def _linear(m: int, k: int, n: int) -> Case:
    return Case(
        "linear",
        lambda new: (new.normal(m, k), new.normal(n, k)),
        lambda x, w: x @ w.T,
        flops=2 * m * k * n * (m > 1),
        packs=True,
    )


def _qmatmul(m: int, format: str) -> Case:
    def operands(new: Inputs) -> tuple[Any, ...]:
        return new.normal(m, 2048), ops.quantize(new.normal(2048, 2048), format)

    return Case("qmatmul", operands, None, flops=2 * m * 2048**2 * (m > 1), packs=True, lossy=0.02)


def _nf4(new: Inputs) -> tuple[Any, ...]:
    w = ops.quantize(new.normal(2048, 2048), "nf4")
    return new.normal(1, 2048), w.data, w.absmax


def _attention(queries: int, keys: int) -> Case:
    def operands(new: Inputs) -> tuple[Array, ...]:
        return new.normal(1, 16, queries, 64), new.normal(1, 4, keys, 64), new.normal(1, 4, keys, 64)

    return Case(
        "attention", operands, _causal_attention, {"causal": True}, 2 * 16 * queries * keys * 64 * (queries > 1)
    )


def _paged(new: Inputs) -> tuple[Array, ...]:
    table = new.rng.permutation(512).reshape(8, 64)
    return new.normal(8, 16, 1, 64), new.normal(512, 16, 4, 64), new.normal(512, 16, 4, 64), table, np.full(8, 1024)


def _selective(new: Inputs) -> tuple[Array, ...]:
    return *new.normal(2, 1, 256, 1536), -new.positive(1536, 16), *new.normal(2, 1, 256, 16)


def _ssd(new: Inputs) -> tuple[Array, ...]:
    steps = ops.mul(new.positive(1, 256, 24), 0.02)
    return new.normal(1, 256, 24, 64), steps, -new.positive(24), *new.normal(2, 1, 256, 1, 128)


def _conv(op: str, first: tuple[int, ...], second: tuple[int, ...], taps: int, **options: Any) -> Case:
    def operands(new: Inputs) -> tuple[Array, ...]:
        return new.normal(*first), new.normal(*second)

    return Case(op, operands, None, options, 2 * math.prod(first) * taps, packs=op == "conv2d")


_IMAGES, _FILTERS = (4, 64, 28, 28), (64, 64, 3, 3)

_Functions = dict[str, Callable[..., Any] | None]

_BINARY: _Functions = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rem": np.remainder,
    "maximum": np.fmax, "minimum": np.fmin, "relu_backward": lambda y, grad: np.where(y > 0, grad, 0),
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
_UNARY: _Functions = {
    "neg": np.negative, "abs": np.abs, "sqr": np.square, "sign": np.sign, "step": lambda x: np.heaviside(x, 0),
    "floor": np.floor, "ceil": np.ceil, "round": np.rint, "relu": lambda x: np.maximum(x, 0),
    "exp": np.exp, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "erf": None, "gelu_erf": None, "gelu_tanh": _gelu,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}  # fmt: skip
_POSITIVE: _Functions = {"sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "recip": np.reciprocal, "log": np.log}
_PADDING = ((0, 0), (2, 2), (2, 2))

CASES = [
    *(Case(op, _two, function) for op, function in _BINARY.items()),
    *(Case(op, _one, function) for op, function in _UNARY.items()),
    *(Case(op, _positive, function) for op, function in _POSITIVE.items()),
    Case("pow", lambda new: (*_positive(new), *_one(new)), np.power),
    Case("where", lambda new: (new.mask(1024, 1024), *_two(new)), np.where),
    Case("affine", _one, lambda x: 2 * x + 3, {"mul": 2, "add": 3}),
    Case("clamp", _one, lambda x: x.clip(-1, 1), {"min": -1, "max": 1}),
    Case("powi", _one, lambda x: x * x * x, {"n": 3}),
    Case("powi_backward", _two, lambda x, grad: 3 * x * x * grad, {"n": 3}),
    Case("bias_gelu", lambda new: (*_one(new), new.normal(1024)), lambda x, bias: _gelu(x + bias)),
    Case("sum", _one, lambda x: x.sum(0), {"axis": 0}),
    Case("mean", _one, lambda x: x.mean(1), {"axis": 1}),
    Case("max", _one, lambda x: x.max(1), {"axis": 1}),
    Case("min", _one, lambda x: x.min(0), {"axis": 0}),
    Case("sum_to", _one, lambda x: x.sum(1), {"shape": (1024, 1)}),
    Case("max_to", _one, lambda x: x.max(0), {"shape": (1024,)}),
    Case(
        "max_to_backward",
        lambda new: (*_one(new), new.normal(1024, 1)),
        lambda x, grad: (x == x.max(1, keepdims=True)) * grad,
    ),
    Case("cumsum", _one, lambda x: x.cumsum(-1)),
    Case("argmin", _one, lambda x: x.argmin(0), {"axis": 0}),
    Case("log_softmax", _one, lambda x: np.log(_softmax(x))),
    Case("softmax_backward", _two, lambda y, grad: y * (grad - (y * grad).sum(-1, keepdims=True))),
    Case("log_softmax_backward", _two, lambda y, grad: grad - np.exp(y) * grad.sum(-1, keepdims=True)),
    Case("layer_norm", _one, _layer_norm),
    Case("add_layer_norm", _two, lambda x, residual: _layer_norm(x + residual)),
    Case("rms_norm_backward", _two, lambda x, grad: _norm_backward(x, grad, 1e-6)),
    Case("layer_norm_backward", _two, lambda x, grad: _norm_backward(_centred(x), _centred(grad), 1e-5)),
    Case("cross_entropy", _logits, lambda x, at: -np.log(_softmax(x)[range(len(x)), at]).mean()),
    Case(
        "cross_entropy_backward", _logits, lambda x, at: (_softmax(x) - (np.arange(x.shape[1]) == at[:, None])) / len(x)
    ),
    Case(
        "gather",
        lambda new: (*_one(new), new.indices(1024, 1024, 1024)),
        lambda x, at: np.take_along_axis(x, at, 1),
        {"axis": 1},
    ),
    Case("index_add", lambda new: (*_one(new), new.indices(1024, 1024), *_one(new)), _add_at, {"axis": 0}),
    Case(
        "scatter_add",
        lambda new: (*_one(new), new.indices(1024, 1024, 1024), *_one(new)),
        lambda x, at, src: _add_at(x, (np.arange(1024)[:, None], at), src),
        {"axis": 1},
    ),
    Case("flip", _one, lambda x: x[:, ::-1].copy(), {"axis": 1}),
    Case("roll", _one, lambda x: np.roll(x, 100, 1), {"shift": 100, "axis": 1}),
    Case("concat", lambda new: (list(_two(new)),), lambda arrays: np.concatenate(arrays, 1), {"axis": 1}),
    Case("triu", _one, np.triu),
    Case("tril", _one, np.tril),
    Case(
        "masked_fill",
        lambda new: (*_one(new), new.mask(1024, 1024)),
        lambda x, mask: np.where(mask, 2, x),
        {"value": 2},
    ),
    Case(
        "pad",
        lambda new: (new.normal(256, 56, 56),),
        lambda x: np.pad(x, _PADDING, "reflect"),
        {"padding": _PADDING, "mode": "reflect"},
    ),
    Case("pad_backward", lambda new: (new.normal(256, 60, 60),), None, {"padding": _PADDING, "mode": "reflect"}),
    Case(
        "write_slice_rotating",
        lambda new: (*_one(new), new.normal(512, 1024)),
        lambda dest, source: _write_rows(dest, source, np.arange(768, 1280) % 1024),
        {"position": 768},
    ),
    Case("write_rows", lambda new: (*_one(new), new.normal(512, 1024), new.indices(1024, 512)), _write_rows),
    Case("silu_mul", _two, lambda gate, up: gate / (1 + np.exp(-gate)) * up),
    Case("cast", _one, lambda x: x.astype(np.float16), {"dtype": "f16"}),
    Case("argmax", lambda new: (new.normal(32, 49152),), lambda x: x.argmax(-1)),
    Case("softmax", _one, _softmax),
    Case("rms_norm", lambda new: (new.normal(256, 4096), new.normal(4096)), _rms_norm),
    Case("rope", lambda new: (new.normal(32, 256, 128), new.normal(256, 128), new.normal(256, 128)), _rope),
    Case("contiguize", lambda new: (new.normal(1024, 1024).T,), np.ascontiguousarray),
    Case("index_select", lambda new: (new.normal(4096, 576), new.indices(4096, 4096)), lambda x, at: x.take(at, 0)),
    Case(
        "write_slice",
        lambda new: (new.normal(8, 1024, 128), new.normal(8, 512, 128)),
        _write_slice,
        {"start": (0, 256, 0)},
    ),
    Case("pack", _one, None),
    Case("matmul", lambda new: (new.normal(768, 768), new.normal(768, 768)), np.matmul, flops=2 * 768**3),
    Case("matmul", lambda new: (new.normal(64, 64, 32), new.normal(64, 32, 64)), np.matmul, flops=2 * 64**3 * 32),
    Case(
        "fused_linear",
        lambda new: (new.normal(16, 2048), new.normal(2048, 2048), new.normal(2048)),
        lambda a, b, bias: a @ b + bias,
        flops=2 * 16 * 2048**2,
    ),
    _linear(1, 2048, 8192),
    _linear(512, 576, 1536),
    _qmatmul(1, "q4_0"),
    _qmatmul(128, "q4_k"),
    Case("nf4_matmul", _nf4, None, lossy=1e-6),
    Case("quantize", _one, None, {"format": "q4_k"}, lossy=0.1),
    Case("dequantize", lambda new: (ops.quantize(*_one(new), "q4_k"),), None, lossy=1e-6),
    _attention(512, 512),
    _attention(1, 4096),
    Case(
        "attention_backward",
        lambda new: tuple(new.normal(4, 1, 8, 512, 64)),
        None,
        {"causal": True},
        5 * 8 * 512**2 * 64,
    ),
    Case("paged_attention", _paged, None),
    _conv("conv2d", _IMAGES, _FILTERS, 576, padding=1),
    _conv("conv2d", _IMAGES, (256, 64, 1, 1), 256),
    _conv("conv2d", _IMAGES, (64, 1, 3, 3), 9, padding=1, groups=64),
    _conv("conv_transpose2d", _IMAGES, (64, 32, 4, 4), 512, stride=2, padding=1),
    _conv("conv2d_backward_input", _IMAGES, _FILTERS, 576, input_shape=_IMAGES, padding=1),
    _conv("conv2d_backward_weight", _IMAGES, _IMAGES, 576, weight_shape=_FILTERS, padding=1),
    Case("max_pool2d", lambda new: (new.normal(4, 64, 56, 56),), None, {"kernel": 3, "stride": 2, "padding": 1}),
    Case("max_pool2d_backward", lambda new: (new.normal(4, 64, 56, 56), new.normal(*_IMAGES)), None, {"kernel": 2}),
    Case("selective_scan", _selective, None, {"delta_softplus": True}, 16 * 256 * 1536 * 16),
    Case("ssd_chunk_scan", _ssd, None, flops=4 * 256 * 24 * 64 * 128),
    Case("causal_conv1d", lambda new: (new.normal(1, 1536, 512), new.normal(1536, 4)), None, {"activation": "silu"}),
]
