"""Softmax, norms and RoPE."""

from fuelcpu._geometry import Fields, ranked
from fuelcpu._kernel_list.entry import Flag, Operands, Real, Size, kernel, keys, per_element


@kernel("softmax_last_dim", "softmax", "input out", keys("T T"), flops=per_element(5))
def _softmax(call: Operands, outer_count: Size, last_dim: Size) -> Fields:
    return {"dtype": call.dtype, "rows": outer_count, "width": last_dim}


@kernel(
    "rms_norm", "norm", "input weight out", keys("T T T"), name=None, slots="input - weight - out", flops=per_element(7)
)
@kernel("rms_norm_last_dim", "norm", "input out", keys("T T"), slots="input - - - out", flops=per_element(7))
def _rms_norm(call: Operands, outer_count: Size, last_dim: Size, eps: Real) -> Fields:
    dtypes = dict.fromkeys(["dtype", "weight_dtype", "bias_dtype"], call.dtype)
    return {**dtypes, "rows": outer_count, "width": last_dim, "eps": eps}


@kernel("rope", "rope", "x cos sin out", keys("T T T T"), slots="x cos sin - out", flops=per_element(4))
def _rope(call: Operands, outer_count: Size, seq: Size, head_dim: Size, *, interleaved: Flag = False) -> Fields:
    return {
        "dtype": call.dtype,
        "head_dim": head_dim,
        "table_rows": seq,
        "interleaved": interleaved,
        **ranked([outer_count, seq]),
    }
