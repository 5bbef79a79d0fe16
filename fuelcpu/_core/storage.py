"""`CpuStorageBytes`: an untyped, aligned, copy-on-write run of bytes."""

import builtins
import pickle
import weakref
from typing import Any, Self, SupportsIndex

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, as_dtype
from fuelcpu._core.errors import FuelMemoryError, FuelTypeError, FuelValueError, error_prefix
from fuelcpu._core.interop import as_array, speaks_dlpack
from fuelcpu._core.native import ffi

_ALIGNMENT = 64
_PICKLE_VERSION = 1


def _address(data: Array) -> int:
    return int(ffi.cast("uintptr_t", ffi.from_buffer(data)))


def _aligned_zeros(length: int) -> Array:
    try:
        padded = np.zeros(length + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise FuelMemoryError(f"CpuStorageBytes: could not allocate {length} bytes") from None
    # Two steps, because NumPy gives an empty slice its parent's address.
    return padded[-_address(padded) % _ALIGNMENT :][:length]


def _aligned_copy(data: Array) -> Array:
    copy = _aligned_zeros(data.size)
    copy[:] = data
    return copy


def _raw_bytes(source: Any, *, may_copy: bool) -> Array:
    """The bytes of an array, a tensor or anything with the buffer protocol."""
    if isinstance(source, CpuStorageBytes):
        source = source.bytes()
    if not speaks_dlpack(source):
        try:
            view = memoryview(source)
        except TypeError:
            raise FuelTypeError(f"got a {type(source).__name__}, expected an array or a buffer") from None
        source = np.frombuffer(view, np.uint8) if view.c_contiguous else np.asarray(view)
    array = np.asarray(source) if isinstance(source, np.ndarray) else as_array("the source", source)
    if array.dtype.hasobject:
        raise FuelTypeError("got an array of Python objects, expected plain data")
    if not (may_copy or array.flags.c_contiguous):
        raise FuelValueError(f"got strides {array.strides} for shape {array.shape}, expected contiguous memory")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class _Allocation:
    """A buffer, and the `CpuStorageBytes` handles that share it. Views keep `data` alive, but are not handles."""

    __slots__ = ("borrowed", "data", "handles")

    def __init__(self, data: Array, borrowed: bool = False) -> None:
        self.data, self.borrowed = data, borrowed
        self.handles: weakref.WeakSet[CpuStorageBytes] = weakref.WeakSet()


class CpuStorageBytes:
    """An untyped run of bytes whose address is a multiple of 64. It knows neither dtype nor shape.

    Clones share their bytes until one of them asks for a writable view. Do not use a writable view after
    its storage has been cloned.
    """

    __slots__ = ("__weakref__", "_allocation")
    _allocation: _Allocation

    def __init__(self) -> None:
        """Creates an empty storage. Use the class methods to create one with contents."""
        self._hold(_Allocation(_aligned_zeros(0)))

    def _hold(self, allocation: _Allocation) -> Self:
        self._allocation = allocation
        allocation.handles.add(self)
        return self

    @classmethod
    def _of(cls, allocation: _Allocation) -> Self:
        return cls.__new__(cls)._hold(allocation)

    @classmethod
    def from_zero_bytes(cls, n: int) -> Self:
        """Allocates `n` bytes, all zero."""
        with error_prefix("CpuStorageBytes"):
            return cls._of(_Allocation(_aligned_zeros(scalars.size("n", n))))

    @classmethod
    def alloc(cls, n: int) -> Self:
        """Allocates `n` bytes, all zero. This is another name for `from_zero_bytes`."""
        return cls.from_zero_bytes(n)

    @classmethod
    def from_bytes(cls, b: Any) -> Self:
        """Copies the bytes of any buffer or array into a new storage."""
        with error_prefix("CpuStorageBytes"):
            return cls._of(_Allocation(_aligned_copy(_raw_bytes(b, may_copy=True))))

    @classmethod
    def from_slice(cls, typed: Any) -> Self:
        """Copies an array's elements into a new storage, in row-major order and native byte order."""
        with error_prefix("CpuStorageBytes"):
            return cls.from_bytes(as_array("typed", typed))

    @classmethod
    def borrow(cls, buffer: Any) -> Self:
        """Wraps someone else's contiguous memory, at any alignment, with no copy now or on write."""
        with error_prefix("CpuStorageBytes.borrow"):
            return cls._of(_Allocation(_raw_bytes(buffer, may_copy=False), borrowed=True))

    def len_bytes(self) -> int:
        """The size in bytes."""
        return self._allocation.data.size

    def __len__(self) -> int:
        return self.len_bytes()

    def align(self) -> int:
        """Returns the address's alignment in bytes. This is 64, except that borrowed memory may have less."""
        address = _address(self._allocation.data) | _ALIGNMENT
        return address & -address

    def clone(self) -> Self:
        """Returns a second handle on the same allocation, in constant time."""
        return self._of(self._allocation)

    __copy__ = clone

    def is_uniquely_owned(self) -> bool:
        """Whether no other live handle shares the allocation."""
        return len(self._allocation.handles) == 1

    def bytes(self) -> memoryview:
        """Returns a read-only view of the bytes, without copying."""
        return self._allocation.data.data.toreadonly()

    def bytes_mut(self) -> memoryview:
        """Returns a writable view. If a clone shares the bytes, this handle first moves to a private copy.

        Borrowed memory is never copied.
        """
        held = self._allocation
        if not held.data.flags.writeable:
            raise FuelValueError("CpuStorageBytes: the borrowed memory is read-only, expected writable memory")
        if not (held.borrowed or self.is_uniquely_owned()):
            self._hold(_Allocation(_aligned_copy(held.data)))
            held.handles.discard(self)
        return self._allocation.data.data

    def _element_type(self, dtype: Any) -> Any:
        with error_prefix("CpuStorageBytes"):
            element = as_dtype(dtype)
            if element.hasobject or not element.itemsize:
                raise FuelTypeError(f"dtype is {element}, expected plain data of a fixed size")
            if len(self) % element.itemsize:
                raise FuelValueError(
                    f"holds {len(self)} bytes, expected a multiple of {element.itemsize} for {element}"
                )
        return element

    def as_slice(self, dtype: Any) -> Array:
        """Returns the bytes as a read-only one-dimensional array of `dtype`, without copying."""
        return np.frombuffer(self.bytes(), self._element_type(dtype))

    def as_slice_mut(self, dtype: Any) -> Array:
        """Returns the bytes as a writable one-dimensional array of `dtype`. It copies on write as `bytes_mut` does."""
        element = self._element_type(dtype)
        return np.frombuffer(self.bytes_mut(), element)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        payload = pickle.PickleBuffer(self.bytes()) if int(protocol) >= 5 else builtins.bytes(self.bytes())
        return CpuStorageBytes, (), (_PICKLE_VERSION, payload)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with error_prefix("CpuStorageBytes"):
            scalars.one_of("the pickle's format version", state[0], [_PICKLE_VERSION])
        self._hold(_Allocation(_aligned_copy(_raw_bytes(state[1], may_copy=True))))

    def __deepcopy__(self, memo: Any) -> Self:
        return self.from_bytes(self.bytes())

    def __repr__(self) -> str:
        return f"<CpuStorageBytes of {len(self)} {'borrowed ' * self._allocation.borrowed}bytes>"
