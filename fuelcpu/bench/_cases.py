"""The benchmark's cases, at the sizes of a small language model."""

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


def _attention(queries: int, keys: int) -> Case:
    def operands(new: Inputs) -> tuple[Array, ...]:
        return new.normal(1, 16, queries, 64), new.normal(1, 4, keys, 64), new.normal(1, 4, keys, 64)

    return Case(
        "attention", operands, _causal_attention, {"causal": True}, 2 * 16 * queries * keys * 64 * (queries > 1)
    )


CASES = [
    Case("add", _two, np.add),
    Case("mul", _two, np.multiply),
    Case("silu", _one, lambda x: x / (1 + np.exp(-x))),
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
    _linear(1, 2048, 8192),
    _linear(512, 576, 1536),
    _attention(512, 512),
    _attention(1, 4096),
]
