"""Reductions."""

from collections.abc import Sequence
from typing import Any

from fuelcpu import _scalars
from fuelcpu._errors import FuelValueError
from fuelcpu._geometry import Fields, around_axis, axes_mask, ranked, reduced_to
from fuelcpu._kernel_list.entry import Flag, Key, Operands, Size, Sizes, kernel, keys, per_element


def _shape_from_layout(key: Key, layouts: Sequence[Any]) -> Fields:
    return {"input_shape": layouts[0].shape}


def _list_arg_extreme(op: str, minimum: bool) -> None:
    @kernel(op, "arg_extreme", "input out", keys("T u32"), implied=_shape_from_layout, flops=per_element(1), max_ulp=0)
    def preset(call: Operands, input_shape: Sizes, dim: Size, *, propagate_nan: Flag = False) -> Fields:
        _scalars.integer("dim", dim, 0, len(input_shape) - 1)
        return {
            "dtype": call.dtypes[0],
            "minimum": minimum,
            "propagate_nan": propagate_nan,
            **around_axis(input_shape, dim),
        }


_list_arg_extreme("argmax_dim", minimum=False)
_list_arg_extreme("argmin_dim", minimum=True)


def _list_reduction(op: str) -> None:
    details = {"flops": per_element(1), "max_ulp": 0 if op in ("max", "min") else None}

    @kernel(f"{op}_reduce", "reduce", "input out", keys("T T"), implied=_shape_from_layout, **details)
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
        kernel(f"reduce_{op}_to", "reduce", "input out", keys("T T"), **details)(to_shape)
    if op == "max":
        kernel("reduce_max_to_backward", "max_backward", "x upstream out", keys("T T T"), flops=per_element(1))(
            to_shape
        )


for _op in ("sum", "mean", "max", "min"):
    _list_reduction(_op)


@kernel("cumsum", "cumsum", "input out", keys("T T"), flops=per_element(1))
def _cumsum(call: Operands, outer: Size, dim_size: Size, inner: Size) -> Fields:
    return {"dtype": call.dtype, "outer": outer, "length": dim_size, "inner": inner}
