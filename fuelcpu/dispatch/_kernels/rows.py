"""Softmax, norms, the loss and RoPE."""

from fuelcpu._core import routines
from fuelcpu._core.geometry import Fields, ranked
from fuelcpu.dispatch._kernels.entry import Flag, Operands, Real, Signed, Size, kernel, keys


def _register_softmax(op: str, log: bool) -> None:
    @kernel(f"{op}_last_dim_backward", routines.SOFTMAX_BACKWARD, "y g out", keys("T T T"))
    @kernel(f"{op}_last_dim", routines.SOFTMAX, "input out", keys("T T"))
    def preset(call: Operands, outer_count: Size, last_dim: Size) -> Fields:
        return {"dtype": call.dtype, "rows": outer_count, "width": last_dim, "log": log}


def _register_norm(op: str, centred: bool, weighted: dict[str, str]) -> None:
    """Registers a norm and its gradient. `weighted` maps the names of dispatch-only variants to their buffers."""

    @kernel(f"{op}_last_dim_backward", routines.NORM_BACKWARD, "x g out", keys("T T T"))
    @kernel(f"{op}_last_dim", routines.NORM, "input out", keys("T T"))
    def preset(call: Operands, outer_count: Size, last_dim: Size, eps: Real) -> Fields:
        dtypes = dict.fromkeys(["dtype", "weight_dtype", "bias_dtype"], call.dtype)
        return {**dtypes, "rows": outer_count, "width": last_dim, "eps": eps, "centred": centred}

    for name, buffers in weighted.items():
        kernel(name, routines.NORM, buffers, keys("T " * len(buffers.split())), name=None)(preset)


_register_softmax("softmax", log=False)
_register_softmax("log_softmax", log=True)
_register_norm("rms_norm", False, {"rms_norm": "input weight out"})
_register_norm(
    "layer_norm", True, {"layer_norm": "input weight bias out", "add_layer_norm": "input residual weight bias out"}
)


@kernel("fused_softmax_cross_entropy_backward", routines.CROSS_ENTROPY_BACKWARD, "logits targets out", keys("T i64 T"))
@kernel("fused_softmax_cross_entropy", routines.CROSS_ENTROPY, "logits targets out", keys("T i64 f32"))
def _cross_entropy(call: Operands, n_rows: Size, vocab: Size, reduction_tag: Size, ignore_index: Signed) -> Fields:
    sizes = {"rows": n_rows, "width": vocab, "reduction": reduction_tag, "ignore_index": ignore_index}
    return {"dtype": call.dtypes[0], "index_dtype": "i64", **sizes}


@kernel("rope", routines.ROPE, "x cos sin out", keys("T T T T"))
def _rope(call: Operands, outer_count: Size, seq: Size, head_dim: Size, *, interleaved: Flag = False) -> Fields:
    return {
        "dtype": call.dtype,
        "head_dim": head_dim,
        "table_rows": seq,
        "interleaved": interleaved,
        **ranked([outer_count, seq]),
    }
