"""Converts other libraries' tensors to NumPy arrays, and arrays to PyTorch tensors, without copying."""

import sys
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array, Dtype, as_dtype, short_name
from fuelcpu._core.errors import FuelTypeError, FuelValueError, error_prefix
from fuelcpu._core.native import array_of_capsule, array_or_itself, know_tensors

_NARROW_FLOATS = {4 << 8 | 16: "bf16", 10 << 8 | 8: "f8e4m3", 12 << 8 | 8: "f8e5m2"}
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_DLPACK_HOSTS = (1, 3, 11)  # the CPU, and the pinned memory of CUDA and ROCm

_dtypes: dict[int, Dtype] = {6 << 8 | 8: np.dtype(bool)}
_plain_tensors: list[type] = []


def _from_dlpack(tensor: Any, writable: bool = False) -> Array:
    if tensor.__dlpack_device__()[0] not in _DLPACK_HOSTS:
        raise BufferError(f"it is on device {getattr(tensor, 'device', tensor.__dlpack_device__())}")
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = tensor.__dlpack__()
    while type(array := array_of_capsule(capsule, writable)) is int:
        code, bits = divmod(array, 256)
        if array not in _NARROW_FLOATS and code not in _DLPACK_KINDS:
            raise BufferError(f"it has DLPack's type code {code}")
        _dtypes[array] = as_dtype(_NARROW_FLOATS.get(array) or f"{_DLPACK_KINDS[code]}{bits}")
    return array  # type: ignore[no-any-return]


def _from_torch(tensor: Any, written: bool) -> Array:
    """Converts a PyTorch tensor in Python: the first tensor of each dtype, and any that C's fast path declines."""
    torch, tensor = sys.modules["torch"], tensor.detach()
    _plain_tensors[:] = torch.Tensor, torch.nn.Parameter
    if not tensor.is_cpu:
        raise BufferError(f"it is on device {tensor.device}")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise BufferError(f"a {type(tensor).__name__} does not hold its own values")
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        if written:
            raise BufferError("its values are not those in its memory, so pass a clone of it")
        tensor = tensor.clone()
    last = tensor.storage_offset() + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.numel() and (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise BufferError("its storage has been freed or shrunk")
    return _from_dlpack(tensor, writable=True)


def _is_torch_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ()))


def speaks_dlpack(value: Any) -> bool:
    """Whether this is an array or a tensor. NumPy's scalars do not count, though they have the method from 2.6 on."""
    return hasattr(value, "__dlpack__") and not isinstance(value, np.generic)


def _check_items(name: str, value: Any) -> None:
    """Checks the arrays inside a list, since NumPy would silently drop a mask or read a tensor's freed memory."""
    if isinstance(value, list | tuple):
        for item in () if {*map(type, value)} <= {int, float, bool} else value:
            _check_items(name, item)
    elif speaks_dlpack(value):
        _view_of_memory(name, value, written=False)


def _view_of_memory(name: str, value: Any, written: bool) -> Array:
    value = array_or_itself(value)
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and np.ma.is_masked(value):
            raise FuelTypeError(
                f"{name} has masked elements, expected a plain array: choose their value with .filled()"
            )
        return np.asarray(value)
    if not speaks_dlpack(value):
        raise FuelTypeError(f"{name} is a {type(value).__name__}, expected an array")
    try:
        return _from_torch(value, written) if _is_torch_tensor(value) else _from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        found, use = getattr(value, "dtype", type(value).__name__), "written" if written else "read"
        raise FuelTypeError(
            f"{name} ({found}) cannot be {use}, expected a CPU tensor of a supported dtype: {error}"
        ) from None


def as_view(name: str, value: Any) -> Array:
    """Converts an argument that will be written to. The result always shares the argument's memory."""
    array = _view_of_memory(name, value, written=True)
    refuse_repeats(name, array)
    return array


def refuse_repeats(name: str, array: Array) -> None:
    """Raises if a writable array has a stride of 0, so that several of its elements share memory."""
    if (
        0 in array.strides
        and array.size
        and array.flags.writeable
        and any(size > 1 and not step for size, step in zip(array.shape, array.strides, strict=True))
    ):
        raise FuelValueError(f"{name} is broadcast, expected memory of its own for each element")


def note_write(value: Any) -> None:
    """Increments a PyTorch tensor's version counter, so that autograd sees that the tensor has changed."""
    if type(value) in _plain_tensors or _is_torch_tensor(value):
        sys.modules["torch"].autograd.graph.increment_version((value,))


know_tensors(_dtypes, _plain_tensors, note_write)


def _from_python(name: str, value: Any, integral: bool) -> Array:
    _check_items(name, value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise FuelValueError(f"{name} is ragged, expected a rectangular array: {error}") from None
    except (TypeError, RuntimeError) as error:
        if isinstance(error, FuelTypeError):
            raise
        raise FuelTypeError(
            f"{name} is a {type(value).__name__} that NumPy cannot read, expected one array, so stack it: {error}"
        ) from None
    if not isinstance(value, list | tuple | int | float) and not array.dtype.hasobject and array.dtype.kind != "U":
        return array
    if array.dtype.kind not in "biuf" and short_name(array.dtype) not in _NARROW_FLOATS.values():
        raise FuelTypeError(
            f"{name} is a {type(value).__name__} that holds {array.dtype}, expected an array of numbers"
        )
    if integral:
        return array if array.size else array.astype(np.int64)
    return array.astype(np.float64)


def as_array(name: str, value: Any, integral: bool = False) -> Array:
    """Converts an argument that will be read to an array in native byte order.

    Python lists and numbers become f64, unless `integral` is set.
    """
    array = _view_of_memory(name, value, False) if speaks_dlpack(value) else _from_python(name, value, integral)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def to_torch(array: Any) -> Any:
    """Returns a PyTorch tensor that shares the array's memory. Unlike `torch.from_numpy`, it supports bf16 and fp8."""
    import torch

    with error_prefix("to_torch"):
        array = _view_of_memory("array", array, written=True)
        narrow = short_name(array.dtype) in _NARROW_FLOATS.values()
        try:
            tensor = torch.from_numpy(array.view(f"u{array.itemsize}") if narrow else array)
        except TypeError as error:
            raise FuelTypeError(f"array has dtype {array.dtype}, expected one that PyTorch has: {error}") from None
        except ValueError as error:
            raise FuelValueError(f"PyTorch cannot view this layout, so use ops.contiguize first: {error}") from None
    return tensor.view(getattr(torch, array.dtype.name)) if narrow else tensor
