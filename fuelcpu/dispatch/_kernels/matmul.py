"""Dense products, and the packed weights that they read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import FLOATS, NARROW_FLOATS, working_type
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, Shape, dense_strides, linear_fields, paired_batches
from fuelcpu.dispatch._kernels.entry import Activation, Flag, Operands, Size, Sizes, kernel, keys


def product_flops(shapes: Sequence[Shape], params: Mapping[str, Any]) -> int:
    batches = [*params.get("lhs_batch_dims", ()), params.get("batch_count", 1), params.get("batch", 1)]
    return 2 * math.prod([*batches, params["m"], params["n"], params["k"]])


@kernel("fused_linear", routines.MATMUL, "lhs rhs bias out", keys("T T T T"), flops=product_flops)
@kernel("matmul", routines.MATMUL, "lhs rhs out", keys("T T T", (*FLOATS, "i8", "u8")), flops=product_flops)
def _matmul(call: Operands, lhs_batch_dims: Sizes, rhs_batch_dims: Sizes, m: Size, n: Size, k: Size) -> Fields:
    scalars.sequence("rhs_batch_dims", rhs_batch_dims, len(lhs_batch_dims))
    if any(left < right for left, right in zip(lhs_batch_dims, rhs_batch_dims, strict=True)):
        raise FuelValueError(f"lhs_batch_dims is {lhs_batch_dims}, expected multiples of {rhs_batch_dims}")
    lhs, rhs = (*lhs_batch_dims, m, k), (*rhs_batch_dims, k, n)
    _, fields = paired_batches(*([*zip(shape[:-2], dense_strides(shape), strict=False)] for shape in (lhs, rhs)))
    fields["a"] |= {"row": k, "column": 1}
    fields["b"] |= {"row": n, "column": 1}
    return fields | dict.fromkeys(["dtype", "b_dtype", "bias_dtype"], call.dtype) | {"m": m, "n": n, "k": k}


_LINEAR_KEYS = keys("T T T") + keys("f32 T f32", NARROW_FLOATS)


@kernel(
    "linear",
    routines.MATMUL,
    "x w bias? out",
    _LINEAR_KEYS + tuple((*key, key[0]) for key in _LINEAR_KEYS),
    name=None,
    flops=product_flops,
)
def _linear(
    call: Operands, m: Size, n: Size, k: Size, *, activation: Activation = None, packed: Flag = False
) -> Fields:
    dtypes = {"dtype": call.dtype, "b_dtype": call.dtypes[1], "bias_dtype": call.dtype}
    return {**dtypes, "activation": activation or "identity", "b_packed": packed, **linear_fields(m, n, k)}


@kernel("pack", routines.PACK, "w out", keys("T T"), name=None, max_ulp=0)
def _pack(call: Operands, n: Size, k: Size) -> Fields:
    return {"dtype": call.dtype, "n": n, "k": k, "row": k, "column": 1}


@kernel(
    "packed_rows",
    routines.PACKED_ROWS,
    "packed indices out",
    tuple((t, "u32", working_type(t)) for t in FLOATS),
    name=None,
    max_ulp=0,
)
def _packed_rows(call: Operands, n: Size, k: Size, n_indices: Size) -> Fields:
    return {"dtype": call.dtypes[0], "index_dtype": "u32", "n": n, "k": k, "indices": n_indices}
