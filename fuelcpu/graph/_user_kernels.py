"""Steps that call code other than the built-in routines: an entry of a dispatch table, or a NumPy function."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fuelcpu._compiler import form_of
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, Dtype, as_dtype
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._core.geometry import Shape
from fuelcpu._core.layout import Layout
from fuelcpu._core.native import ffi, lib
from fuelcpu._core.routines import PACKET_HEAD
from fuelcpu._core.storage import CpuStorageBytes
from fuelcpu._runtime import as_callback
from fuelcpu.dispatch import Entry, KernelTable, Storage
from fuelcpu.dispatch._entry import dtype_tag
from fuelcpu.graph._traced_size import pinned
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._runner import as_operand, contiguous_copy
from fuelcpu.ops._tracing import Symbolic, active_tracer
from fuelcpu.ops._types import Operands


@dataclass(eq=False)
class HostKernel:
    """Describes a step that calls `function(*inputs, out)`. A lowering holds it in place of a planner's result."""

    function: Callable[..., object]
    shape: Shape
    dtype: Dtype
    entry: Entry | None = None
    fields: Any = None
    routine, strided, late_fields = None, 0, ()

    def record(self, inputs: Sequence[Any]) -> Any:
        """Adds the step to the active lowering. The function gets arrays of the traced shapes, so this pins them."""
        function, forms = self.function, [form_of((*map(int, x.shape),), x.dtype) for x in (*inputs, self)]
        self.results = [(forms[-1].shape, self.dtype)]
        self._callback = as_callback(lambda addresses: function(*(x.at(addresses[at]) for at, x in enumerate(forms))))
        in_c = self.entry and self.entry._address
        address = in_c or int(ffi.cast("uintptr_t", self._callback))
        values = [scalars.real(name, value) for name, value in self.fields.items()] if in_c else []
        self.packet = PACKET_HEAD.pack(lib.FC_USER_ROUTINE, 1, 0) + struct.pack(f"Q{len(values)}d", address, *values)
        return active_tracer().record(self, [*(f"inputs[{at}]" for at in range(len(inputs))), "out"], inputs)


def _record(inputs: Operands, step: HostKernel) -> Any:
    return step.record(inputs)


_HOST_STEP = OpDef(_record, "host", name="host step")


def _as_node(name: str, inputs: Sequence[Any], step: HostKernel) -> Any:
    """Records a host step, and labels its node with `name`.

    The label is only for display. Passes match on the op's name, which a user's kernel must not be able to take.
    """
    with error_prefix(name):
        result = (tracer := active_tracer()).apply(_HOST_STEP, (inputs, step), {})
    tracer.graph.nodes[-1].name = name
    return result


def _run_numpy(function: Any, constants: dict[int, Any], options: dict[str, Any], *arrays: Array) -> None:
    *inputs, out = arrays
    for at, constant in constants.items():
        inputs.insert(at, constant)
    out[...] = function(*inputs, **options)


def on_host(function: Any, inputs: Sequence[Any], shape: Shape, dtype: Dtype, **options: Any) -> Any:
    """Records a step that calls a NumPy function at run time, and whose result has the given shape and dtype."""
    inputs = [*map(pinned, inputs)]
    constants = {at: x for at, x in enumerate(inputs) if not isinstance(x, Symbolic | np.ndarray)}
    step = HostKernel(partial(_run_numpy, function, constants, options), shape, dtype)
    return _as_node(f"numpy.{function.__name__}", [x for at, x in enumerate(inputs) if at not in constants], step)


def _run_entry(entry: Entry, params: dict[str, Any], *arrays: Array) -> None:
    storages = [Storage(CpuStorageBytes.borrow(x), dtype_tag(x.dtype)) for x in arrays]
    entry(storages[:-1], storages[-1:], [Layout(x.shape) for x in arrays], params or None)


def call(table: KernelTable, op: str, *inputs: Any, shape: Any = None, dtype: Any = None, params: Any = None) -> Array:
    """Runs a dispatch table's first entry for `op` and the operands' dtypes, and returns the result as a new array.

    `shape` and `dtype` describe the result, and default to those of the first input. `params` is a mapping of the
    entry's parameters.

    Inside a compiled function, the call becomes a step of the plan. An entry that is a numba cfunc is then called
    straight from C, without the GIL.
    """
    with error_prefix(op):
        values = [as_operand(f"inputs[{at}]", x) for at, x in enumerate(inputs)]
        if not values and (shape is None or dtype is None):
            raise FuelValueError("there is no input, so shape and dtype are expected")
        shape = values[0].shape if shape is None else scalars.sizes("shape", shape)
        dtype = values[0].dtype if dtype is None else as_dtype(dtype)
        entry, params = table.lookup(op, [*(dtype_tag(x.dtype) for x in values), dtype_tag(dtype)]), dict(params or {})
        if active_tracer():
            step = HostKernel(partial(_run_entry, entry, params), shape, dtype, entry, params)
            return _as_node(op, values, step)  # type: ignore[no-any-return]
        out: Array = np.empty(shape, dtype)
        _run_entry(entry, params, *(x if x.flags.c_contiguous else contiguous_copy(x) for x in values), out)
    return out
