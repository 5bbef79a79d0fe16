"""Reductions."""

from typing import Any

import numpy as np

from fuelcpu._dtypes import Array
from fuelcpu._geometry import around_axis
from fuelcpu.ops._runner import Call, Plan, run
from fuelcpu.ops._spec import Spec, propagates


@Plan("x")
def _arg_extreme(op: str, x: Spec, axis: Any, nan: Any) -> Call:
    axis = x.axis(axis)
    fields = {
        "dtype": x.tag(),
        "minimum": op == "argmin",
        "propagate_nan": propagates(nan),
        **around_axis(x.shape, axis),
    }
    return Call("arg_extreme", fields, x.shape[:axis] + x.shape[axis + 1 :], np.dtype(np.uint32))


def argmax(x: Any, axis: int = -1, nan: str = "skip", *, out: Any = None) -> Array:
    """The uint32 index of the first maximum. NaN is skipped, unless `nan="propagate"` lets the first one win."""
    return run(_arg_extreme, "argmax", (axis, nan), out, x)
