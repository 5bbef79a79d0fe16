"""Sorts what a function closes over into constants, state and scratch, and packs the constant weights."""

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu._dtype_names import FLOATS, ITEM_BYTES
from fuelcpu._dtypes import as_dtype
from fuelcpu.graph._ir import Buffer, Kind, Step, View
from fuelcpu.graph._traced import TracingError
from fuelcpu.graph._tracer import Tracer
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._quantized import Coding, QuantizedWeight

_WIDEST_VECTOR = 16


def _was_made_by_the_function(buffer: Buffer) -> bool:
    """Whether nothing but the buffer holds its array, now that the function has returned."""
    alone = Buffer(Kind.CONSTANT, 0, np.empty(0))
    return bool(buffer.owner.flags.owndata) and sys.getrefcount(buffer.owner) <= sys.getrefcount(alone.owner)


def _make_temporary(buffer: Buffer) -> None:
    buffer.kind, buffer.owner, buffer.address = Kind.TEMPORARY, None, 0


def settle_constants(tracer: Tracer) -> None:
    """Drops the steps that were run while tracing, unless they touch something that changes."""
    changing = {buffer for buffer in tracer.closed_over.values() if any(map(buffer.may_share_memory, tracer.written))}
    steps, computed = [], set()
    for step in tracer.steps:
        if step._folded and any(v.buffer in changing or v.buffer.kind is Kind.TEMPORARY for v in step._views()):
            computed |= {view.buffer for view in step._results}
            changing |= computed
        elif step._folded:
            continue
        steps.append(step)
    for buffer in changing & tracer.frozen.keys():
        raise TracingError(f"{tracer.frozen[buffer]}: the function writes to w, expected a constant: use w itself")
    if changing - computed:
        gc.collect()
    for buffer in [buffer for buffer in tracer.closed_over.values() if buffer in changing]:
        if buffer not in computed and _was_made_by_the_function(buffer):
            # Scratch, such as np.zeros(...), starts each call as it was made.
            start = View(
                Buffer(Kind.CONSTANT, buffer.nbytes, buffer.owner, buffer.address),
                (buffer.nbytes,),
                as_dtype("u8"),
                (1,),
            )
            _make_temporary(buffer)
            first = next(at for at, step in enumerate(steps) if any(view.buffer is buffer for view in step._views()))
            steps[first:first] = tracer.steps_of(lambda: tracer.copy(start, start._replace(buffer=buffer)))  # noqa: B023
        elif buffer in computed:
            _make_temporary(buffer)
        else:
            buffer.kind = Kind.STATE
    tracer.steps = steps


class PackedWeights:
    """Those of one compiled function, shared by its plans for as long as their sources live."""

    def __init__(self) -> None:
        self._packed: dict[Any, tuple[Any, PackedWeight]] = {}

    def get(self, source: View, key: Any, weight: Callable[[], Any]) -> PackedWeight:
        self._packed = {known: entry for known, entry in self._packed.items() if entry[0]() is not None}
        key = (source.buffer.address + source.offset, key)
        if key not in self._packed:
            self._packed[key] = weakref.ref(source.buffer.owner), PackedWeight(weight())
        return self._packed[key][1]


def _pack_dense(step: Step, w: View, weights: PackedWeights, reorders: bool) -> tuple[Any, ...]:
    fields = step._call.fields
    n, b, item = fields["n"], fields["b"], ITEM_BYTES[fields["b_dtype"]]
    if fields.get("b_packed") or fields["dtype"] not in FLOATS or any(b.get("batch", ())) or 0 in w.shape:
        return ()
    # Packing keeps the bits of a product only if b is row-major and fills a vector.
    if step.op in ("matmul", "fused_linear") and (n < _WIDEST_VECTOR or not (reorders or b["column"] == 1)):
        return ()
    rows = w._replace(
        shape=(n, fields["k"]), strides=(b["column"] * item, b["row"] * item), dtype=as_dtype(fields["b_dtype"])
    )
    step._call = step._call.changed(b_packed=True)
    return (weights.get(w, rows[1:4], rows.array)._data,)


def _pack_coded(step: Step, w: View, weights: PackedWeights) -> tuple[Any, ...]:
    fields, scales = step._call.fields, step._operands[2] if step._call.routine == "nf4_matmul" else None
    if fields["packed"] or (scales and scales.buffer.kind is not Kind.CONSTANT):
        return ()
    coding = Coding("nf4" if scales else fields["format"], (fields["n"], fields["k"]), fields["block_size"])
    key = coding, scales and scales.buffer.address + scales.offset
    packed = weights.get(w, key, lambda: QuantizedWeight._of(coding, w.array(), scales and scales.array()))
    step._call = step._call.changed(packed=True)
    return (packed._data, packed._absmax) if scales else (packed._data,)


def _transform_filters(tracer: Tracer, step: Step, w: View, weights: PackedWeights) -> None:
    fields = step._call.fields
    plain = (
        step.op == "conv2d" and fields["w_order"] == (0, 1, 2, 3) and fields["stride"] == fields["dilation"] == (1, 1)
    )
    if plain and fields["winograd"] and w.shape[2:] == (3, 3) and not step._operands[3]:
        transformed = weights.get(w, w[1:4], w.array)._transformed
        step._operands[3] = None if transformed is None else tracer.view_of(transformed)


def pack_constants(tracer: Tracer, weights: PackedWeights, reorders: bool) -> None:
    """Unless it `reorders`, `matmul` keeps its order of summation."""
    for step in tracer.steps:
        routine = step._call.routine
        w = step._operands[1] if routine in ("matmul", "qmatmul", "nf4_matmul", "conv") else None
        if not w or w.buffer.kind is not Kind.CONSTANT:
            continue
        if routine == "conv":
            _transform_filters(tracer, step, w, weights)
            continue
        parts = _pack_dense(step, w, weights, reorders) if routine == "matmul" else _pack_coded(step, w, weights)
        step._operands[1 : 1 + len(parts)] = map(tracer.view_of, parts)
