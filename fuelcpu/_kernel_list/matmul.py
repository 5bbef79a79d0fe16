"""Dense products, and the packed weights that they read."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from fuelcpu import _scalars
from fuelcpu._dtype_names import FLOATS, NARROW_FLOATS, working_type
from fuelcpu._geometry import Fields, Shape, linear_fields
from fuelcpu._kernel_list.entry import Flag, Operands, Size, kernel, keys

ACTIVATIONS = (None, "relu", "silu", "gelu_tanh", "gelu_erf")

Activation = Annotated[str | None, lambda name, value: _scalars.one_of(name, value, ACTIVATIONS), "str | None"]


def _product_flops(shapes: Sequence[Shape], params: Mapping[str, Any]) -> int:
    return 2 * math.prod([*params.get("lhs_batch_dims", ()), params["m"], params["n"], params["k"]])


_LINEAR_KEYS = keys("T T T") + keys("f32 T f32", NARROW_FLOATS)


@kernel(
    "linear",
    "matmul",
    "x w bias? out",
    _LINEAR_KEYS + tuple((*key, key[0]) for key in _LINEAR_KEYS),
    name=None,
    flops=_product_flops,
    overhead_ns=100,
)
def _linear(
    call: Operands, m: Size, n: Size, k: Size, *, activation: Activation = None, packed: Flag = False
) -> Fields:
    dtypes = {"dtype": call.dtype, "b_dtype": call.dtypes[1], "bias_dtype": call.dtype}
    return {**dtypes, "activation": activation or "identity", "b_packed": packed, **linear_fields(m, n, k)}


@kernel("pack", "pack", "w out", keys("T T"), name=None, max_ulp=0)
def _pack(call: Operands, n: Size, k: Size) -> Fields:
    return {"dtype": call.dtype, "n": n, "k": k}


@kernel(
    "packed_rows",
    "packed_rows",
    "packed indices out",
    tuple((t, "u32", working_type(t)) for t in FLOATS),
    name=None,
    max_ulp=0,
)
def _packed_rows(call: Operands, n: Size, k: Size, n_indices: Size) -> Fields:
    return {"dtype": call.dtypes[0], "index_dtype": "u32", "n": n, "k": k, "indices": n_indices}
