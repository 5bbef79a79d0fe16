"""Arrays on their way in from other libraries, and out to PyTorch, with no copy."""

from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array, as_dtype, short_name
from fuelcpu._core.errors import FuelTypeError, FuelValueError, blaming
from fuelcpu._core.native import relabel_dlpack

_DLPACK_CPU = 1
_DLPACK_PINNED = (3, 11)  # host memory of CUDA and ROCm

# DLPack's codes for the floats that NumPy refuses.
_DLPACK_FLOATS = {4: "bf16", 10: "f8e4m3", 12: "f8e5m2"}


class _Exported:
    """Hands NumPy a capsule that has been taken already."""

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0


def _from_dlpack(name: str, tensor: Any) -> Array:
    try:
        if tensor.__dlpack_device__()[0] not in (_DLPACK_CPU, *_DLPACK_PINNED):
            raise BufferError(f"it is on device {getattr(tensor, 'device', tensor.__dlpack_device__())}")
        if hasattr(tensor, "resolve_neg"):  # PyTorch will not export a gradient, and would drop a lazy sign.
            tensor = tensor.detach().resolve_neg()
        try:
            capsule = tensor.__dlpack__(max_version=(1, 0))
        except TypeError:
            capsule = tensor.__dlpack__()
        dtype = _DLPACK_FLOATS.get(relabel_dlpack(capsule, _DLPACK_FLOATS))
        array: Array = np.from_dlpack(_Exported(capsule))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        found = getattr(tensor, "dtype", type(tensor).__name__)
        raise FuelTypeError(
            f"{name} ({found}) cannot be read, expected a CPU tensor of a supported dtype: {error}"
        ) from None
    return array.view(as_dtype(dtype)) if dtype else array


def as_view(name: str, value: Any) -> Array:
    """The memory of an array or tensor itself, as something that is written to needs it."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(name, value)
    raise FuelTypeError(f"{name} is a {type(value).__name__}, expected an array")


def _from_python(name: str, value: Any, integral: bool) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise FuelValueError(f"{name} is ragged, expected a rectangular array: {error}") from None
    if not isinstance(value, list | tuple | int | float) and not array.dtype.hasobject and array.dtype.kind != "U":
        return array
    if array.dtype.kind not in "biuf" and short_name(array.dtype) not in _DLPACK_FLOATS.values():
        raise FuelTypeError(
            f"{name} is a {type(value).__name__} that holds {array.dtype}, expected an array of numbers"
        )
    if integral:
        return array if array.size else array.astype(np.int64)
    return array.astype(np.float64)


def as_array(name: str, value: Any, integral: bool = False) -> Array:
    """A NumPy array in native byte order. Lists become f64, unless they are `integral` indices or masks."""
    array = as_view(name, value) if hasattr(value, "__dlpack__") else _from_python(name, value, integral)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def to_torch(array: Any) -> Any:
    """A PyTorch tensor on the array's own memory, for bf16 and fp8 too."""
    import torch

    with blaming("to_torch"):
        array = as_view("array", array)
        narrow = short_name(array.dtype) in _DLPACK_FLOATS.values()
        try:
            tensor = torch.from_numpy(array.view(f"u{array.itemsize}") if narrow else array)
        except TypeError as error:
            raise FuelTypeError(f"array has dtype {array.dtype}, expected one that PyTorch has: {error}") from None
        except ValueError as error:
            raise FuelValueError(f"PyTorch cannot view this layout, so use ops.contiguize first: {error}") from None
    return tensor.view(getattr(torch, array.dtype.name)) if narrow else tensor
