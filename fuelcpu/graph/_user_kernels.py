"""Calls an entry of a dispatch table on arrays, by itself or as a step of a plan."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtypes import Array, Dtype, as_dtype
from fuelcpu._errors import FuelValueError, blaming
from fuelcpu._geometry import Shape
from fuelcpu._layout import Layout
from fuelcpu._native import PACKET_HEAD
from fuelcpu._storage import CpuStorageBytes
from fuelcpu.dispatch import Entry, KernelTable, Storage
from fuelcpu.dispatch._entry import dtype_tag
from fuelcpu.ops._runner import contiguous_copy, intake
from fuelcpu.ops._tracing import active_tracer

_USER_ROUTINE = -1
_Kernel = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p
)

_raised = threading.local()


def reraise() -> None:
    """Raises what a Python kernel raised inside this thread's replay, if one did."""
    if error := vars(_raised).pop("error", None):
        raise error


def _run(entry: Entry, buffers: Sequence[Any], kinds: Sequence[tuple[Shape, Dtype]], params: dict[str, Any]) -> None:
    storages = [
        Storage(CpuStorageBytes.borrow(x), dtype_tag(dtype)) for x, (_, dtype) in zip(buffers, kinds, strict=True)
    ]
    entry(storages[:-1], storages[-1:], [Layout(shape) for shape, _ in kinds], params or None)


class _UserCall:
    """Stands where a step has an op's `Call`."""

    routine, strided, extras, patches = "user", 0, (), ()

    def __init__(self, entry: Entry, kinds: Sequence[tuple[Shape, Dtype]], params: dict[str, Any]) -> None:
        self.entry, self.fields, (self.shape, self.dtype) = entry, params, kinds[-1]

        def through_python(data: Any, lengths: Any, _: Any) -> int:
            try:
                _run(
                    entry,
                    [(ctypes.c_char * lengths[at]).from_address(data[at]) for at in range(len(kinds))],
                    kinds,
                    params,
                )
            except BaseException as error:
                _raised.error = error
                return 1
            return 0

        self._callback = None if entry._address else _Kernel(through_python)
        address = entry._address or ctypes.cast(self._callback, ctypes.c_void_p).value  # type: ignore[arg-type]
        values = [_scalars.real(name, value) for name, value in params.items()] if entry._address else []
        self.packet = PACKET_HEAD.pack(_USER_ROUTINE, 1, 0) + struct.pack(f"Q{len(values)}d", address, *values)


def call(table: KernelTable, op: str, *inputs: Any, shape: Any = None, dtype: Any = None, params: Any = None) -> Array:
    """Runs the table's first entry for `op` on arrays, and returns a new array, by default like the first input.

    In a compiled function it becomes a step. A numba cfunc is then called straight from C, without the GIL.
    """
    values = [intake(op, f"inputs[{at}]", x) for at, x in enumerate(inputs)]
    with blaming(op):
        if not values and (shape is None or dtype is None):
            raise FuelValueError("there is no input, so shape and dtype are expected")
        result = (
            values[0].shape if shape is None else _scalars.sizes("shape", shape),
            values[0].dtype if dtype is None else as_dtype(dtype),
        )
        kinds = [*((x.shape, x.dtype) for x in values), result]
        entry, params = table.lookup(op, [dtype_tag(kind) for _, kind in kinds]), dict(params or {})
        if tracer := active_tracer():
            names = [*(f"inputs[{at}]" for at in range(len(values))), "out"]
            return tracer.record(op, _UserCall(entry, kinds, params), names, values, None)  # type: ignore[no-any-return]
    out: Array = np.empty(*result)
    _run(entry, [*(x if x.flags.c_contiguous else contiguous_copy(op, x) for x in values), out], kinds, params)
    return out
