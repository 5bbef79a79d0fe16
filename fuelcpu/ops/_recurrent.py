"""Recurrent layers over whole sequences."""

from __future__ import annotations

from typing import Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.geometry import Fields, Shape
from fuelcpu.ops._elementwise import cast, mul
from fuelcpu.ops._packed import PackedWeight, Weight
from fuelcpu.ops._products import linear
from fuelcpu.ops._quantized import QuantizedWeight
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, run_for_all
from fuelcpu.ops._samples import Sample
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Indices, Operand

_op = family("scans", axes="", costly=True, roundoffs=64)


def _gates(cell: str) -> int:
    return 4 if cell == "lstm" else 3


@Planner("x w_hh b_hh? h0? c0? lengths?")
def _recurrence(x: Spec, w: Spec, bias: Spec | None, h0: Spec | None, c0: Spec | None, *rest: Any) -> Call:
    lengths, cell, reverse, packed_shape = rest
    w = w._replace(shape=packed_shape or w.shape)
    x.expect_rank(3)
    w.expect_rank(3)
    (length, batch, _), (directions, _, hidden) = x.shape, w.shape
    scalars.integer("the number of directions", directions, 1, 1 if scalars.flag("reverse", reverse) else 2)
    columns, state = _gates(cell) * hidden, (directions, batch, hidden)
    w.expect_shape((directions, columns, hidden))
    x.expect_shape((length, batch, directions * columns))
    for operand, shape in [(bias, (directions, columns)), (h0, state), (c0, state)]:
        if operand:
            operand.expect_like(w._replace(shape=shape))
    fields: Fields = {"cell": cell, "dtype": w.tag(), "packed": bool(packed_shape), "reverse": reverse}
    fields |= {"input_dtype": x.tag(dict.fromkeys([w.tag(), "f64" if w.tag() == "f64" else "f32"]))}
    fields |= {"length": length, "batch": batch, "directions": directions, "hidden": hidden}
    if lengths:
        lengths.expect_shape((batch,))
        fields["index_dtype"] = lengths.index_tag()
    states = [(state, w.dtype)] * (2 if cell == "lstm" else 1)
    return Call(routines.RECURRENCE, fields, (length, batch, directions * hidden), w.dtype, extras=states)


def _projected(x: Any, w_ih: Any, b_ih: Any) -> Any:
    """Computes the input's term of every gate, x @ w_ih.T + b_ih, in the working type."""
    if w_ih is None:
        if b_ih is not None:
            raise FuelValueError("b_ih is given, expected None, since w_ih is")
        return x
    x, w_ih = as_operand("x", x), as_operand("w_ih", w_ih)
    data, weight = Spec("x", x.shape, x.dtype), Spec("w_ih", w_ih.shape, w_ih.dtype)
    data.expect_rank(3)
    weight.expect_rank(3)
    weight.expect_like(data._replace(shape=(*w_ih.shape[:2], x.shape[2])))
    columns = w_ih.shape[0] * w_ih.shape[1]
    if b_ih is not None:
        b_ih = as_operand("b_ih", b_ih)
        Spec("b_ih", b_ih.shape, b_ih.dtype).expect_like(data._replace(shape=w_ih.shape[:2]))
        b_ih = b_ih.reshape(columns)
    wide = x if x.dtype == data.working_dtype() else cast(x, "f32")
    return linear(wide, w_ih.reshape(columns, x.shape[2]), b_ih)


def _run_recurrence(cell: str, reverse: Any, inputs: Any, w_hh: Any, *operands: Any) -> tuple[Array, ...]:
    packed_shape: Shape = ()
    if isinstance(w_hh, PackedWeight | QuantizedWeight):
        if isinstance(w_hh, QuantizedWeight) or w_hh.format or len(w_hh.shape) != 3:
            raise FuelTypeError(f"w_hh is {w_hh!r}, expected one of 3 axes that is not quantised")
        w_hh, packed_shape = w_hh._parts[0], () if w_hh._is_filters else w_hh.shape
    return run_for_all(_recurrence, (cell, reverse, packed_shape), inputs, w_hh, *operands)


def _sample(cell: str) -> Sample:
    def scaled(x: Array, *weights: Array) -> list[Array]:
        return [x, *(mul(w, max(w.shape[-1], 1) ** -0.5) for w in weights)]

    sizes = f"t:tokens=128 b:batch=4 i:width=256 h:hidden=256 g={_gates(cell)}*h"
    return Sample(sizes, axes="tbi 2gi 2gh:@", packs=True, arrange=scaled)


@_op(_sample("lstm"))
def lstm(
    x: Operand,
    w_ih: Operand | None,
    w_hh: Weight,
    b_ih: Operand | None = None,
    b_hh: Operand | None = None,
    h0: Operand | None = None,
    c0: Operand | None = None,
    lengths: Indices | None = None,
    reverse: bool = False,
) -> tuple[Array, ...]:
    """Runs PyTorch's LSTM layer on x `[seq, batch, width]`. Returns `(y, h, c)`.

    Weights and biases are PyTorch's, stacked along a first axis of one or two directions. If `w_ih` is None, x must
    already hold the input's projection. y is `[seq, batch, directions * hidden]`, and the states are
    `[directions, batch, hidden]`. With `lengths`, each sequence's y is zero beyond its length.
    """
    return _run_recurrence("lstm", reverse, _projected(x, w_ih, b_ih), w_hh, b_hh, h0, c0, lengths)


@_op(_sample("gru"))
def gru(
    x: Operand,
    w_ih: Operand | None,
    w_hh: Weight,
    b_ih: Operand | None = None,
    b_hh: Operand | None = None,
    h0: Operand | None = None,
    lengths: Indices | None = None,
    reverse: bool = False,
    *,
    reset_first: bool = False,
) -> tuple[Array, ...]:
    """Runs PyTorch's GRU layer, with operands as in `lstm`. Returns `(y, h)`.

    With `reset_first`, the reset gate multiplies the state before its product with `w_hh`, as in the original paper,
    instead of after it.
    """
    cell = "gru_reset_first" if scalars.flag("reset_first", reset_first) else "gru"
    return _run_recurrence(cell, reverse, _projected(x, w_ih, b_ih), w_hh, b_hh, h0, None, lengths)
