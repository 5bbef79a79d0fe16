"""The table of our own kernels, derived from the kernel list."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from fuelcpu._core.dtypes import ITEM_BYTES, NARROW_FLOATS
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.layout import Layout
from fuelcpu.dispatch._entry import Cost, Params, Precision, Storage
from fuelcpu.dispatch._kernels import KERNELS, Kernel, Key
from fuelcpu.dispatch._kernels.call import call_kernel
from fuelcpu.dispatch._kernels.entry import keys
from fuelcpu.dispatch._table import KernelTable, key_dtypes


def _storages_by_name(kernel: Kernel, key: Key, inputs: Sequence[Storage], output: Storage) -> dict[str, Any]:
    """Maps the kernel's buffer names to the storages of a dispatch call."""
    *names, output_name = kernel.buffers.split()
    storages: dict[str, Any] = {output_name: output.bytes}
    if names and names[0].startswith("*"):
        return storages | {names[0][1:]: [storage.bytes for storage in inputs]}
    # The key says whether the optional inputs are there.
    expected = max(sum(not name.endswith("?") for name in names), min(len(key) - 1, len(names)))
    if len(inputs) != expected:
        raise FuelValueError(f"got {len(inputs)} inputs, expected {expected}")
    if len(inputs) == len(required := [name for name in names if not name.endswith("?")]):
        names = required
    return storages | {name.rstrip("?"): storage.bytes for name, storage in zip(names, inputs, strict=False)}


def _call(
    kernel: Kernel,
    key: Key,
    inputs: Sequence[Storage],
    outputs: Sequence[Storage],
    layouts: Sequence[Layout],
    params: Params,
) -> None:
    if len(outputs) > (most := 1 + len(kernel.further_outputs)):
        raise FuelValueError(f"got {len(outputs)} outputs, expected {'at most ' * (most > 1)}{most}")
    storages = _storages_by_name(kernel, key, inputs, outputs[0])
    further = keys(" ".join(kernel.further), key[:1])[0]
    for name, dtype, output in zip(kernel.further_outputs, further, outputs[1:], strict=False):
        if output.dtype != dtype:
            raise FuelTypeError(f"{name} has dtype {output.dtype}, expected {dtype}")
        storages[name] = output.bytes
    if (given := key_dtypes(kernel.op, inputs, outputs)) != key:
        raise FuelTypeError(f"the operands are {list(given)}, expected {list(key)}")
    implied = kernel.dispatch_implied(key, layouts)
    for at, layout in enumerate(layouts):
        if (layout.offset or not layout.is_contiguous) and not (at == 0 and "layout" in implied):
            raise FuelValueError(f"layouts[{at}] is {layout}, expected a contiguous one at offset 0")
    call_kernel(kernel.op, kernel, key, storages, {**(params or {}), **implied})


def _cost(kernel: Kernel, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[str], params: Params) -> Cost:
    *inputs, output = (math.prod(shape) for shape in shapes)
    read = sum(count * ITEM_BYTES[dtypes[min(at, len(dtypes) - 2)]] for at, count in enumerate(inputs or [output]))
    # A write into part of a destination moves only what the source holds.
    written = min(inputs[0], output) if kernel.buffers.endswith("dest") else output
    try:
        flops = (
            kernel.flops(shapes, params or {})
            if kernel.flops
            else kernel.routine.count_flops(dict(params or {}), shapes)
        )
    except KeyError as name:
        raise FuelTypeError(f"params lacks {name}, expected it for the cost") from None
    return Cost(flops, read + written * ITEM_BYTES[dtypes[-1]], kernel.routine.overhead_ns)


def default_table() -> KernelTable:
    """Returns a new table with all of fuelcpu's kernels. Registering in it affects no other table."""
    table = KernelTable()
    for kernel in KERNELS:
        for key in kernel.keys:
            # A few ULP of f32 vanish in the last rounding to a narrow type.
            narrowed = kernel.max_ulp and key[-1] in NARROW_FLOATS and kernel.op != "cast"
            precision = Precision(max_ulp=1 if narrowed else kernel.max_ulp, notes=kernel.notes)
            table.register(
                kernel.op,
                key,
                partial(_call, kernel, key),
                cost=partial(_cost, kernel),
                precision=precision,
                source="portable-cpu",
            )
    table.finalize()
    return table
