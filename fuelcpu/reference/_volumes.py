"""Convolution and pooling of volumes, one tap at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, wide
from fuelcpu.reference._elementwise import activated


def _taps(x: Array, kernel: Any, stride: Any, padding: Any, dilation: Any, fill: float) -> Iterator[tuple[Any, Array]]:
    """Yields each tap (a position in the kernel), and the input element that it reads in every window."""
    kernel, stride, padding, dilation = (np.broadcast_to(z, 3) for z in (kernel, stride, padding, dilation))
    x = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)], constant_values=fill)
    spans = x.shape[2:] - (kernel - 1) * dilation
    for tap in np.ndindex(*kernel):
        met: Any = (..., *map(slice, tap * dilation, tap * dilation + spans, stride))
        yield tap, x[met]


@op
def conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | None = None,
    *,
    winograd: bool = True,
) -> Any:
    x, weight, y = wide(x), wide(weight), np.zeros(())
    outputs, inputs = len(weight) // groups, weight.shape[1]
    for tap, met in _taps(x, weight.shape[2:], stride, padding, dilation, 0):
        filters = weight[(..., *tap)].reshape(groups, outputs, inputs)
        mixed = filters @ met.reshape(len(x), groups, inputs, np.prod(met.shape[2:]))
        y = y + mixed.reshape(len(x), len(weight), *met.shape[2:])
    return activated(y if bias is None else y + wide(bias)[:, None, None, None], activation)


@op
def max_pool3d(x: Any, kernel: Any, stride: Any = None, padding: Any = 0, *, nan: str = "skip") -> Any:
    taps = [met for _, met in _taps(wide(x), kernel, kernel if stride is None else stride, padding, 1, -np.inf)]
    return (np.maximum if nan == "propagate" else np.fmax).reduce(taps, initial=-np.inf)


@op
def avg_pool3d(x: Any, kernel: Any, stride: Any = None, padding: Any = 0, count_include_pad: bool = True) -> Any:
    def total(values: Array, fill: float) -> Any:
        return sum(met for _, met in _taps(values, kernel, kernel if stride is None else stride, padding, 1, fill))

    return total(wide(x), 0) / total(np.ones_like(wide(x)), count_include_pad)
