"""Reductions."""

from collections.abc import Sequence
from typing import Any

from fuelcpu import _scalars
from fuelcpu._geometry import Fields, around_axis
from fuelcpu._kernel_list.entry import Key, Operands, Size, Sizes, kernel, keys, per_element


def _shape_from_layout(key: Key, layouts: Sequence[Any]) -> Fields:
    return {"input_shape": layouts[0].shape}


def _list_arg_extreme(op: str, minimum: bool) -> None:
    @kernel(op, "arg_extreme", "input out", keys("T u32"), implied=_shape_from_layout, flops=per_element(1), max_ulp=0)
    def preset(call: Operands, input_shape: Sizes, dim: Size) -> Fields:
        _scalars.integer("dim", dim, 0, len(input_shape) - 1)
        return {"dtype": call.dtypes[0], "minimum": minimum, **around_axis(input_shape, dim)}


_list_arg_extreme("argmax_dim", minimum=False)
