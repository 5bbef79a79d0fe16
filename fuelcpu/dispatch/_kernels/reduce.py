"""Reductions."""

from collections.abc import Sequence
from typing import Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import INTEGERS
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, around_axis, axes_mask, ranked, reduced_to
from fuelcpu.dispatch._kernels.entry import Flag, Key, Operands, Size, Sizes, kernel, keys


def _shape_from_layout(key: Key, layouts: Sequence[Any]) -> Fields:
    return {"input_shape": layouts[0].shape}


def _register_arg_extreme(op: str, minimum: bool) -> None:
    @kernel(
        op,
        routines.ARG_EXTREME,
        "input out",
        keys("T u32"),
        keys("T u32", INTEGERS),
        implied=_shape_from_layout,
        max_ulp=0,
    )
    def preset(call: Operands, input_shape: Sizes, dim: Size, *, propagate_nan: Flag = False) -> Fields:
        scalars.integer("dim", dim, 0, len(input_shape) - 1)
        return {
            "dtype": call.dtypes[0],
            "minimum": minimum,
            "propagate_nan": propagate_nan,
            **around_axis(input_shape, dim),
        }


_register_arg_extreme("argmax_dim", minimum=False)
_register_arg_extreme("argmin_dim", minimum=True)


def _register_reduction(op: str) -> None:
    details: dict[str, Any] = {"max_ulp": None if op in ("sum", "mean") else 0}
    integers = {"mean": (), "any": ["u8"], "all": ["u8"]}.get(op, INTEGERS)
    floats: dict[str, Any] = {"keys": (), "name": None} if op in ("any", "all") else {"keys": keys("T T")}

    @kernel(
        f"{op}_reduce",
        routines.REDUCE,
        "input out",
        **floats,
        unnamed=keys("T T", integers),
        implied=_shape_from_layout,
        **details,
    )
    def along_axes(call: Operands, input_shape: Sizes, reduce_dims: Sizes, *, propagate_nan: Flag = False) -> Fields:
        if list(reduce_dims) != [axis for axis in range(len(input_shape)) if axis in reduce_dims]:
            raise FuelValueError(
                f"reduce_dims is {reduce_dims}, expected strictly ascending axes below {len(input_shape)}"
            )
        reduced = axes_mask(reduce_dims)
        return {
            "op": op,
            "dtype": call.dtype,
            "propagate_nan": propagate_nan,
            "reduced": reduced,
            **ranked(input_shape),
        }

    def to_shape(call: Operands, input_shape: Sizes, output_shape: Sizes) -> Fields:
        return {"op": op, "dtype": call.dtype, **reduced_to(input_shape, output_shape)}

    if op in ("sum", "max"):
        kernel(f"reduce_{op}_to", routines.REDUCE, "input out", keys("T T"), **details)(to_shape)
    if op == "max":
        kernel("reduce_max_to_backward", routines.MAX_BACKWARD, "x upstream out", keys("T T T"))(to_shape)


for _op in ("sum", "mean", "max", "min", "any", "all"):
    _register_reduction(_op)


@kernel("cumsum", routines.CUMSUM, "input out", keys("T T"), keys("T T", INTEGERS))
def _cumsum(call: Operands, outer: Size, dim_size: Size, inner: Size) -> Fields:
    return {"dtype": call.dtype, "outer": outer, "length": dim_size, "inner": inner}
