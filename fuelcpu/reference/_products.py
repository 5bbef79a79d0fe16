"""Matrix products."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, exported, op, plain, wide
from fuelcpu.reference._elementwise import activated
from fuelcpu.reference._formats import decode_nf4


@exported
def pack(w: Any) -> Array:
    return wide(w)


@op
def matmul(a: Any, b: Any, *, bias: Any = None, activation: str | None = None) -> Any:
    dtype, a, b = plain(a).dtype, wide(a), wide(b)
    for axis in range(-min(a.ndim, b.ndim), -2):
        if a.shape[axis] > b.shape[axis] > 1:
            b = b.repeat(a.shape[axis] // b.shape[axis], axis)
    if dtype.char in "bB":  # float64 holds any sum of byte products exactly.
        return np.clip(a @ b, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return activated(a @ b if bias is None else a @ b + wide(bias), activation)


@op
def fused_linear(a: Any, b: Any, bias: Any) -> Any:
    return matmul(a, b, bias=bias)


@op
def linear(x: Any, w: Any, bias: Any = None, activation: str | None = None, *, residual: Any = None) -> Any:
    y = wide(x) @ wide(w).T + (0.0 if bias is None else wide(bias))
    return activated(y if residual is None else y + wide(residual), activation)


@op
def grouped_linear(x: Any, w: Any, ids: Any, bias: Any = None) -> Any:
    x, w, ids = wide(x), wide(w), plain(ids)
    rows = np.broadcast_to(x if x.ndim > ids.ndim else x[..., None, :], (*ids.shape, w.shape[2]))
    out = np.empty((*ids.shape, w.shape[1]))
    for expert in np.unique(ids).astype(np.int64):
        out[ids == expert] = linear(rows[ids == expert], w[expert], None if bias is None else wide(bias)[expert])
    return out


@exported
def quantize(w: Any, format: str, block_size: int = 64, scale: float | None = None) -> Array:
    """Returns `w` in float64: the values that a quantiser aims at. How near it gets is the quantiser's own choice."""
    return wide(w)


@op
def dequantize(w: Any) -> Any:
    return wide(w)


@op
def qmatmul(x: Any, w: Any) -> Any:
    """Returns the float64 product of x and the decoded weights. The activations x are not quantised."""
    return linear(x, w)


@op
def nf4_matmul(x: Any, packed: Any, absmax: Any, block_size: int = 64) -> Any:
    return linear(x, decode_nf4(plain(packed), wide(absmax), block_size))
