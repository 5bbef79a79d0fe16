"""NumPy's operators and methods on traced values.

Each is recorded as a fuelcpu op if one has the same meaning, and otherwise as a step that calls NumPy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core.dtypes import FLOATS, Dtype, short_name
from fuelcpu.graph._user_kernels import on_host

# These go by name, since an op may be mocked while this is imported.
_OP_NAMES: dict[Any, str] = {
    np.add: "add", np.subtract: "sub", np.multiply: "mul", np.true_divide: "div", np.matmul: "matmul", np.power: "pow",
    np.remainder: "rem", np.equal: "eq", np.not_equal: "ne", np.less: "lt", np.less_equal: "le", np.greater: "gt",
    np.greater_equal: "ge", np.negative: "neg", np.absolute: "abs",
}  # fmt: skip
# NumPy takes a divisor of 0 with a warning, so divisions of integers stay with it.
_ON_INTEGERS = {
    ufunc: op for ufunc, op in _OP_NAMES.items() if ufunc not in (np.true_divide, np.matmul, np.power, np.remainder)
}
_ON_BOOLS: dict[Any, str] = {
    np.bitwise_and: "logical_and", np.bitwise_or: "logical_or", np.bitwise_xor: "logical_xor", np.invert: "logical_not",
    np.equal: "eq", np.not_equal: "ne",
}  # fmt: skip
# NumPy sums the narrow types in their own precision, and lets fp8 overflow.
_WIDE, _SIXTEEN_OR_MORE = ("f32", "f64"), tuple(name for name in FLOATS if not name.startswith("f8"))


def _is_float(x: Any) -> bool:
    return "float" in str(x.dtype)


def means_the_same_to_torch(ufunc: np.ufunc, inputs: Sequence[Any]) -> bool:
    """Whether PyTorch gives this operator NumPy's result type. It may not if types are mixed, or integers divided."""
    arrays = [x for x in inputs if hasattr(x, "dtype") and type(x) is not np.float64]
    if len({str(x.dtype).removeprefix("torch.") for x in arrays}) > 1:
        return False
    return _is_float(arrays[0]) or (ufunc is not np.true_divide and not any(isinstance(x, float) for x in inputs))


def _integer_op_name(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Dtype) -> Any:
    """The name of the op for a ufunc on integers or bools, or a false value if there is none.

    Every input must be an array of `dtype`, or a Python number that `dtype` can hold.
    """
    if dtype.kind not in "iub" or not dtype.isnative or any(getattr(x, "dtype", dtype) != dtype for x in inputs):
        return None
    numbers = [x for x in inputs if not hasattr(x, "dtype")]
    if dtype.kind == "b":
        return all(type(x) is bool for x in numbers) and _ON_BOOLS.get(ufunc)
    limits = np.iinfo(dtype)
    return all(type(x) is int and limits.min <= x <= limits.max for x in numbers) and _ON_INTEGERS.get(ufunc)


def record_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Dtype | None, for_tensors: bool) -> Any:
    """Records a ufunc, and returns its traced result. `dtype` is that of the `out` array, if there is one."""
    inputs = [np.asarray(x) if isinstance(x, list | tuple) else x for x in inputs]
    if for_tensors and ufunc in _OP_NAMES and all(_is_float(x) for x in inputs if hasattr(x, "dtype")):
        return getattr(ops, _OP_NAMES[ufunc])(*inputs)
    # NumPy picks the type, and refuses what it would refuse.
    samples = [np.ones((0, 0), x.dtype) if hasattr(x, "dtype") else x for x in inputs]
    result, arrays = ufunc(*samples).dtype, [x for x in samples if isinstance(x, np.ndarray)]
    if dtype is not None:
        ufunc(*samples, out=np.ones((0, 0), dtype))
    own = arrays[0].dtype
    if ufunc in _OP_NAMES and short_name(own) in _SIXTEEN_OR_MORE and all(x.dtype == own for x in arrays):
        with np.errstate(over="ignore"):
            if result == own or (result == np.bool_ and own.kind == "f"):
                return getattr(ops, _OP_NAMES[ufunc])(
                    *(x if hasattr(x, "dtype") else float(own.type(x)) for x in inputs)
                )
    if op := _integer_op_name(ufunc, inputs, own):
        return getattr(ops, op)(*inputs)
    shapes = [getattr(x, "shape", ()) for x in inputs]
    shape = (
        np.broadcast_shapes(*shapes) if ufunc is not np.matmul else ufunc(*(np.zeros(x, bool) for x in shapes)).shape
    )
    return on_host(ufunc, inputs, shape, result)


def record_astype(x: Any, dtype: Dtype) -> Any:
    """Records `x.astype(dtype)`. The axes keep their order in memory, as in NumPy."""
    long_axes = [axis for axis in range(x.ndim) if x.shape[axis] != 1 and not x._value.form.is_dense]
    places = dict(zip(long_axes, sorted(long_axes, key=lambda axis: -abs(x.strides[axis])), strict=True))
    if (order := [places.get(axis, axis) for axis in range(x.ndim)]) != sorted(order):
        return _dense_astype(x.transpose(order), dtype).transpose(np.argsort(order))
    return _dense_astype(x, dtype)


def _dense_astype(x: Any, dtype: Dtype) -> Any:
    source, target = short_name(x.dtype), short_name(dtype)
    if source == target or (source in FLOATS and target in _SIXTEEN_OR_MORE and (source, target) != ("f64", "bf16")):
        return ops.contiguize(x) if x.dtype == dtype else ops.cast(x, dtype)
    if x.dtype.kind in "iub" and (dtype.kind in "iub" or target in _WIDE) and dtype.isnative:
        return ops.cast(x, dtype)
    return on_host(np.astype, [x, dtype], x.shape, dtype)


def record_reduction(name: str, x: Any, axis: Any, keepdims: bool) -> Any:
    """Records the NumPy reduction of that name, such as "sum"."""
    if name in ("sum", "mean", "max", "min") and short_name(x.dtype) in _WIDE and x.size:
        return getattr(ops, name)(x, axis, keepdims, *["propagate"] * (name in ("max", "min")))
    if (name in ("any", "all", "sum") and x.dtype.kind in "iub") or (
        name in ("max", "min") and x.dtype.kind in "iu" and x.size
    ):
        return getattr(ops, name)(x, axis, keepdims)
    function = getattr(np, name)
    like = function(np.broadcast_to(np.zeros((), x.dtype), x.shape), axis, keepdims=keepdims)
    return on_host(function, [x, axis], like.shape, like.dtype, keepdims=keepdims)
