"""Matrix products, and the ops that are built on them: Einsum and STFT."""

import math
from collections import Counter
from functools import lru_cache
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler import Value
from fuelcpu._compiler.arrays import X, broadcast_shape, expanded, is_float
from fuelcpu.onnx._rules.common import expect, to, widened
from fuelcpu.onnx._rules.table import Number, Site, translates


def product(a: X, b: X) -> X:
    """Multiplies matrices. Integer products must wrap, so they are elementwise products and a sum."""
    if is_float(a.dtype):
        return ops.matmul(a, b)
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    expect(left.shape[-1] == right.shape[-2], "the inner sizes differ")
    made = to(ops.sum(ops.mul(left[..., None], right[..., None, :, :]), -2), a.dtype)
    return made[..., slice(None) if a.ndim > 1 else 0, slice(None) if b.ndim > 1 else 0]


def scaled(x: X, factor: float) -> X:
    if factor == 1:
        return x
    return ops.mul(x, factor) if is_float(x.dtype) else to(ops.mul(to(x, np.dtype(float)), factor), x.dtype)


@translates("MatMul")
def _matmul(site: Site, a: X, b: X) -> X:
    return product(a, b)


@translates("Gemm")
def gemm(
    site: Site, a: X, b: X, c: X = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> X:
    made = scaled(product(a.mT if transA and a.ndim > 1 else a, b.mT if transB else b), alpha)
    return made if c is None or not beta else ops.add(made, scaled(c, beta))


def _labelled(term: str, x: X) -> tuple[list[Any], X]:
    """Returns the distinct labels of an Einsum term, and a view of x with an axis for each.

    The axes of an ellipsis are labelled by negative numbers, counted from its end. A repeated label takes a diagonal.
    """
    before, dots, after = term.partition("...")
    spare = x.ndim - len(before) - len(after)
    expect(spare >= 0 if dots else spare == 0, f"{term!r} does not fit {x.ndim} axes")
    sizes, strides = dict[Any, Any](), Counter[Any]()
    for label, size, stride in zip([*before, *range(-spare, 0), *after], x.shape, x.strides, strict=True):
        expect(sizes.setdefault(label, size) == size, f"the axes of {label!r} differ in size")
        strides[label] = strides[label] + stride
    return [*sizes], x.viewed([*sizes.values()], [*strides.values()])


def _summed(labels: list[Any], x: X, needed: set[Any]) -> tuple[list[Any], X]:
    axes = tuple(at for at, label in enumerate(labels) if label not in needed)
    return [label for label in labels if label in needed], to(ops.sum(x, axes), x.dtype) if axes else x


def _contracted(left: tuple[list[Any], X], right: tuple[list[Any], X], needed: set[Any]) -> tuple[list[Any], X]:
    """Multiplies two labelled Einsum operands, and sums over the labels that are not `needed`."""
    (of_a, a), (of_b, b) = _summed(*left, needed | {*right[0]}), _summed(*right, needed | {*left[0]})
    batch, inner = ([x for x in of_a if x in of_b and (x in needed) == kept] for kept in (True, False))
    rows, columns = [x for x in of_a if x not in of_b], [x for x in of_b if x not in of_a]
    a, b = (
        a.transpose([*map(of_a.index, batch + rows + inner)]),
        b.transpose([*map(of_b.index, batch + columns + inner)]),
    )
    outer = [x.shape[len(batch) : x.ndim - len(inner)] for x in (a, b)]
    depth = (
        broadcast_shape(*(x[(0,) * (x.ndim - len(inner))] for x in (a, b)))
        if a.size and b.size
        else a.shape[a.ndim - len(inner) :]
    )
    a, b = (
        expanded(x, (*x.shape[: x.ndim - len(inner)], *depth)).reshape(
            (*x.shape[: len(batch)], math.prod(sizes), math.prod(depth))
        )
        for x, sizes in zip((a, b), outer, strict=True)
    )
    made = product(a, b.mT)
    return batch + rows + columns, made.reshape((*made.shape[:-2], *outer[0], *outer[1]))


@translates("Einsum")
def _einsum(site: Site, *inputs: X, equation: str) -> X:
    sources, arrow, target = equation.replace(" ", "").partition("->")
    terms = [_labelled(term, x) for term, x in zip(sources.split(","), inputs, strict=True)]
    spare = sorted({label for labels, _ in terms for label in labels if type(label) is int})
    if not arrow:
        target = "..." + "".join(sorted(x for x in sources if x.isalpha() and sources.count(x) == 1))
    before, dots, after = target.partition("...")
    wanted = [*before, *(spare if dots else ()), *after]
    made, *rest = terms
    while rest:
        other, *rest = rest
        made = _contracted(made, other, {*wanted}.union(*(labels for labels, _ in rest)))
    labels, x = _summed(*made, {*wanted})
    return x.transpose([*map(labels.index, wanted)])


@lru_cache(8)
def _fourier_basis(length: int, bins: int, dtype: Any) -> Value:
    """Returns the DFT matrix, from the real and imaginary parts of each sample to those of each frequency bin."""
    turns = np.outer(np.arange(length), np.arange(bins)) % length
    cos, sin = np.cos(2 * np.pi * turns / length), np.sin(2 * np.pi * turns / length)
    cos[4 * turns % (2 * length) == length], sin[2 * turns % length == 0] = 0, 0
    parts = np.stack([np.stack([cos, 0 - sin], -1), np.stack([sin, cos], -1)], 1)
    return Value.holding(parts.astype(dtype).reshape(length, 2, 2 * bins))


@translates("STFT")
def _stft(site: Site, signal: X, step: Number, window: X = None, length: Number = None, *, onesided: int = 1) -> X:
    x = widened(signal if signal.ndim == 3 else signal[..., None])
    (batch, samples, parts), length = x.shape, int(window.shape[0] if window else length)
    expect(0 < length <= samples and step > 0, "a frame does not fit the signal")
    count, bins = (samples - length) // step + 1, length // 2 + 1 if onesided else length
    frames = x.viewed((batch, count, length, parts), (x.strides[0], step * x.strides[1], *x.strides[1:]))
    basis: X = _fourier_basis(length, bins, x.dtype)[:, :parts]
    basis = ops.mul(basis, widened(window)[:, None, None]) if window else basis
    spectra = ops.matmul(frames.reshape((batch, count, length * parts)), basis.reshape((length * parts, 2 * bins)))
    return to(spectra, signal.dtype).reshape((batch, count, bins, 2))
