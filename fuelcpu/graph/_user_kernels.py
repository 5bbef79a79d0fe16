"""Steps that run on the host's side: an entry of a dispatch table, or a function of NumPy."""

import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, Dtype, as_dtype
from fuelcpu._core.errors import FuelValueError, blaming
from fuelcpu._core.geometry import Shape
from fuelcpu._core.layout import Layout
from fuelcpu._core.native import ffi
from fuelcpu._core.routines import PACKET_HEAD
from fuelcpu._core.storage import CpuStorageBytes
from fuelcpu.dispatch import Entry, KernelTable, Storage
from fuelcpu.dispatch._entry import dtype_tag
from fuelcpu.graph._ir import form_of
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._runner import contiguous_copy, intake
from fuelcpu.ops._tracing import Symbolic, active_tracer
from fuelcpu.ops._types import Operands

_USER_ROUTINE = -1

_raised = threading.local()


def _keep(kind: object, error: BaseException, traceback: Any) -> None:
    _raised.error = error.with_traceback(traceback)


def reraise() -> None:
    """Raises what Python code raised inside this thread's replay, if any did."""
    if error := vars(_raised).pop("error", None):
        raise error


@dataclass(eq=False)
class HostCall:
    """Stands where a step has an op's `Call`. `function` takes the inputs and then the output."""

    function: Callable[..., object]
    shape: Shape
    dtype: Dtype
    entry: Entry | None = None
    fields: Any = None
    routine, strided, patches = None, 0, ()

    def record(self, inputs: Sequence[Any]) -> Any:
        self.results = [(self.shape, self.dtype)]
        function, forms = self.function, [form_of(x.shape, x.dtype) for x in (*inputs, self)]

        def through_python(data: Any, *_: Any) -> int:
            function(*(form.at(data[at]) for at, form in enumerate(forms)))
            return 0

        # A `try` would miss a KeyboardInterrupt, which is raised as the function is entered.
        self._callback = ffi.callback("int32_t(uintptr_t *, void *, void *)", through_python, 1, _keep)
        in_c = self.entry and self.entry._address
        address = in_c or int(ffi.cast("uintptr_t", self._callback))
        values = [scalars.real(name, value) for name, value in self.fields.items()] if in_c else []
        self.packet = PACKET_HEAD.pack(_USER_ROUTINE, 1, 0) + struct.pack(f"Q{len(values)}d", address, *values)
        return active_tracer().record(self, [*(f"inputs[{at}]" for at in range(len(inputs))), "out"], inputs)


def _record(inputs: Operands, step: HostCall) -> Any:
    return step.record(inputs)


def _as_node(name: str, inputs: Sequence[Any], step: HostCall) -> Any:
    return OpDef(_record, "host", name=name).public()(inputs, step)


def _run_numpy(function: Any, constants: dict[int, Any], options: dict[str, Any], *arrays: Array) -> None:
    *inputs, out = arrays
    for at, constant in constants.items():
        inputs.insert(at, constant)
    out[...] = function(*inputs, **options)


def on_host(function: Any, inputs: Sequence[Any], shape: Shape, dtype: Dtype, **options: Any) -> Any:
    constants = {at: x for at, x in enumerate(inputs) if not isinstance(x, Symbolic | np.ndarray)}
    step = HostCall(partial(_run_numpy, function, constants, options), shape, dtype)
    return _as_node(f"numpy.{function.__name__}", [x for at, x in enumerate(inputs) if at not in constants], step)


def _run_entry(entry: Entry, params: dict[str, Any], *arrays: Array) -> None:
    storages = [Storage(CpuStorageBytes.borrow(x), dtype_tag(x.dtype)) for x in arrays]
    entry(storages[:-1], storages[-1:], [Layout(x.shape) for x in arrays], params or None)


def call(table: KernelTable, op: str, *inputs: Any, shape: Any = None, dtype: Any = None, params: Any = None) -> Array:
    """Runs the table's first entry for `op` on arrays, and returns a new array, by default like the first input.

    In a compiled function it becomes a step. A numba cfunc is then called straight from C, without the GIL.
    """
    with blaming(op):
        values = [intake(f"inputs[{at}]", x) for at, x in enumerate(inputs)]
        if not values and (shape is None or dtype is None):
            raise FuelValueError("there is no input, so shape and dtype are expected")
        shape = values[0].shape if shape is None else scalars.sizes("shape", shape)
        dtype = values[0].dtype if dtype is None else as_dtype(dtype)
        entry, params = table.lookup(op, [*(dtype_tag(x.dtype) for x in values), dtype_tag(dtype)]), dict(params or {})
        if active_tracer():
            step = HostCall(partial(_run_entry, entry, params), shape, dtype, entry, params)
            return _as_node(op, values, step)  # type: ignore[no-any-return]
        out: Array = np.empty(shape, dtype)
        _run_entry(entry, params, *(x if x.flags.c_contiguous else contiguous_copy(x) for x in values), out)
    return out
