"""Attention."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fuelcpu._dtype_names import NARROW_FLOATS
from fuelcpu._geometry import Fields, Shape
from fuelcpu._kernel_list.entry import Flag, Operands, Real, Size, kernel, keys


def _attention_flops(shapes: Sequence[Shape], params: Mapping[str, Any]) -> int:
    return int(4 * params["d"] + 5) * math.prod(int(params[name]) for name in ("b", "hq", "sq", "sk"))


@kernel(
    "attention",
    "attention",
    "q k v out",
    keys("T T T T") + keys("f32 T T f32", NARROW_FLOATS),
    name=None,
    flops=_attention_flops,
    overhead_ns=200,
)
def _attention(
    call: Operands,
    b: Size,
    hq: Size,
    hkv: Size,
    sq: Size,
    sk: Size,
    d: Size,
    k_len: Size,
    softmax_scale: Real,
    causal: Flag,
) -> Fields:
    return {
        **{"dtype": call.dtype, "kv_dtype": call.dtypes[1], "scale": softmax_scale},
        **{"batch": b, "heads": hq, "kv_heads": hkv, "queries": sq, "keys": sk, "head_dim": d, "live_keys": k_len},
        **{"first_position": k_len - sq, "window_left": -1, "window_right": 0 if causal else -1},
    }
