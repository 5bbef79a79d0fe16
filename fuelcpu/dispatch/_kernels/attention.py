"""Attention."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import NARROW_FLOATS
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, Shape, broadcast_mask, broadcasts, score_fields
from fuelcpu.dispatch._kernels.entry import Flag, Key, Operands, Real, Size, Sizes, kernel, keys

Window = Annotated[int | None, scalars.optional(scalars.size), "int | None"]
Cap = Annotated[float | None, scalars.optional(scalars.real), "float | None"]
Which = Annotated[str, lambda name, value: scalars.one_of(name, value, ("q", "k", "v")), "str"]

_MIXED = keys("T T T") + keys("f32 T T", NARROW_FLOATS)


def _flops(shapes: Sequence[Shape], params: Mapping[str, Any], times: int = 1) -> int:
    length = params["sk"] if "sk" in params else params["max_blocks_per_seq"] * params["block_size"]
    return int(times * (4 * params["d"] + 5) * length * math.prod(params[name] for name in ("b", "hq", "sq")))


def _keys(*others: str, starts: Sequence[Key] = _MIXED) -> tuple[Key, ...]:
    """Builds dispatch keys both with and without ALiBi slopes. "T" among the `others` stands for q's dtype."""
    inputs = [(*start, *(start[0] if other == "T" else other for other in others)) for start in starts]
    return tuple((*key, *[key[0]] * count) for count in (2, 1) for key in inputs)


def _sizes(call: Operands, *sizes: int) -> Fields:
    named = zip(("batch", "heads", "kv_heads", "queries", "head_dim", "value_dim"), (*sizes, sizes[-1]), strict=True)
    return {"dtype": call.dtypes[0], "kv_dtype": call.dtypes[1], **dict(named)}


_attention = partial(kernel, flops=_flops)


@_attention("flash_attn", routines.ATTENTION, "q k v alibi_slopes? out", _keys())
@_attention("masked_attn", routines.ATTENTION, "q k v mask alibi_slopes? out", _keys("T") + _keys("u8"), name=None)
def _flash(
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
    window_left: Window = None,
    window_right: Window = None,
    softcap: Cap = None,
    *,
    mask_shape: Sizes = (),
) -> Fields:
    if not broadcasts(mask_shape, (b, hq, sq, sk)):
        raise FuelValueError(f"mask_shape is {mask_shape}, expected one that broadcasts to {(b, hq, sq, sk)}")
    return {
        **_sizes(call, b, hq, hkv, sq, d),
        **score_fields(softmax_scale, softcap, causal, window_left, window_right),
        **{"keys": sk, "live_keys": k_len, "alignment": "bottom_right_if_keys_suffice"},
        **{"mask_dtype": call.dtypes[3], "mask_broadcast": broadcast_mask(mask_shape, 4)},
    }


def _backward(
    call: Operands,
    which: Which,
    b: Size,
    hq: Size,
    hkv: Size,
    sq: Size,
    sk: Size,
    d: Size,
    softmax_scale: Real,
    causal: Flag,
    window_left: Window = None,
    window_right: Window = None,
    softcap: Cap = None,
) -> Fields:
    fields = _flash(call, b, hq, hkv, sq, sk, d, sk, softmax_scale, causal, window_left, window_right, softcap)
    return fields | {"gradients": 1 << "qkv".index(which)}


for _which in "qkv":
    _attention(
        f"flash_attn_backward_{_which}",
        routines.ATTENTION_BACKWARD,
        "q k v do_grad alibi_slopes? out",
        _keys("T", starts=keys("T T T")),
        name="flash_attn_backward_{0}" if _which == "q" else None,
        implied=lambda key, layouts, which=_which: {"which": which},
        flops=partial(_flops, times=2),
    )(_backward)


@_attention(
    "paged_attn",
    routines.PAGED_ATTENTION,
    "q k_cache v_cache block_table context_lens alibi_slopes? out",
    _keys("u32", "u32"),
)
def _paged(
    call: Operands,
    b: Size,
    hq: Size,
    hkv: Size,
    sq: Size,
    d: Size,
    block_size: Size,
    max_blocks_per_seq: Size,
    num_blocks: Size,
    softmax_scale: Real,
    softcap: Cap = None,
    *,
    window: Window = None,
) -> Fields:
    return {
        **_sizes(call, b, hq, hkv, sq, d),
        **score_fields(softmax_scale, softcap, True, window, None),
        **{"block_size": block_size, "table_width": max_blocks_per_seq, "blocks": num_blocks},
        **{"table_dtype": "u32", "lengths_dtype": "u32", "lengths_step": 1},
    }
