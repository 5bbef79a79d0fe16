"""Ops that read shapes, or make a tensor from one, and casts."""

import math
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import BOOL, F64, I64, X, expanded
from fuelcpu._core.dtypes import Dtype
from fuelcpu._core.sizes import Size, has_sizes, sample_of
from fuelcpu.onnx._known import MOST_KNOWN, SymbolicArray, is_known, known
from fuelcpu.onnx._rules.common import axis_of, expect, full, positions, to
from fuelcpu.onnx._rules.table import Number, Numbers, Raw, Site, translates
from fuelcpu.onnx._types import dtype_of

_EXACT_SIZES = {np.dtype(name): 2**bits for name, bits in {"i4": 31, "i8": 63, "f4": 24, "f8": 53}.items()}


def is_small(shape: Any) -> bool:
    return not has_sizes(shape) and math.prod(shape) <= MOST_KNOWN


def checked_shape(shape: Any) -> tuple[Any, ...]:
    expect(all(size >= 0 for size in shape), f"the shape is {sample_of([*shape])}, expected no negative size")
    return (*shape,)


@translates("Shape")
def _shape(site: Site, x: Raw, *, start: int = 0, end: int | None = None) -> Any:
    return known([*x.shape[start:end]], I64)


@translates("Size")
def _size(site: Site, x: Raw) -> Any:
    return known(x.size, I64)


@translates("ConstantOfShape")
def _constant_of_shape(site: Site, shape: Numbers, *, value: Any = None) -> Any:
    element = np.zeros((), np.float32) if value is None else value.reshape(())
    shape = checked_shape(shape)
    return np.full(shape, element) if is_small(shape) else expanded(site.as_value(element), shape)


@translates("Range")
def _range(site: Site, start: Number, limit: Number, delta: Number, *, stash_type: int = 1) -> Any:
    dtype, numbers = site.inputs[0].dtype, (start, limit, delta)
    expect(delta != 0, "delta is 0, expected any other number")
    if all(type(x) in (int, Size) or float(x).is_integer() for x in numbers):
        start, limit, delta = (x if type(x) is Size else int(x) for x in numbers)
        count = max(-((start - limit) // delta), 0)
        if not has_sizes((start, count, delta)) and count <= MOST_KNOWN:
            return known([start + at * delta for at in range(count)], dtype)
        return to(ops.arange(count, I64, start, delta), dtype)
    return to(ops.arange(max(math.ceil((limit - start) / delta), 0), F64, float(start), float(delta)), dtype)


@translates("EyeLike")
def _eye(site: Site, x: Raw, *, dtype: int = 0, k: int = 0) -> X:
    rows, columns = x.shape
    return to(ops.eq(ops.arange(columns), ops.arange(rows, I64, k)[:, None]), dtype_of(dtype) if dtype else x.dtype)


@translates("OneHot")
def _one_hot(site: Site, indices: X, depth: Number, values: X, *, axis: int = -1) -> X:
    depth, axis = depth if type(depth) is Size else int(depth), axis_of(axis, indices.ndim + 1)
    indices = to(indices, I64).reshape((*indices.shape[:axis], 1, *indices.shape[axis:]))
    if site.node.opset >= 11:
        indices = ops.where(ops.lt(indices, 0), ops.add(indices, depth), indices)
    return ops.where(ops.eq(indices, positions(depth, axis, indices.ndim)), values[1], values[0])


def _converted(site: Site, x: Any, dtype: Dtype, saturate: int) -> Any:
    if x.dtype == dtype:
        return x
    if (
        type(x) is SymbolicArray
        and dtype in _EXACT_SIZES
        and all(abs(item) < _EXACT_SIZES[dtype] for item in x.items.flat)
    ):
        return SymbolicArray(x.items, dtype)
    if type(x) is SymbolicArray and dtype == BOOL:
        return x.items != 0
    if type(x) is np.ndarray and x.dtype.kind in "iub" and dtype.kind in "iub":
        return x.astype(dtype)
    made = ops.cast(site.as_value(x), dtype, bool(saturate))
    return site.elements(made) if is_known(x) and type(x) is not SymbolicArray else made


@translates("Cast")
def _cast(site: Site, x: Raw, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return _converted(site, x, dtype_of(to), saturate)


@translates("CastLike")
def _cast_like(site: Site, x: Raw, like: Raw, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return _converted(site, x, like.dtype, saturate)


@translates("BitCast")
def _bit_cast(site: Site, x: X, *, to: int) -> X:
    expect(dtype_of(to).itemsize == x.itemsize, f"{x.dtype} and {dtype_of(to)} differ in width")
    return x.view(dtype_of(to))


@translates("Dropout")
def _dropout(site: Site, x: Raw, ratio: Raw = None, training_mode: Number = None, *, seed: int = 0) -> Any:
    expect(not training_mode, "it is in training mode, which fuelcpu lacks")
    return x, full(x.shape, 1, BOOL if site.node.opset >= 10 else x.dtype)
