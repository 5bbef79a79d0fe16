"""Attention."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from fuelcpu import _scalars
from fuelcpu._dtype_names import NARROW_FLOATS
from fuelcpu._errors import FuelValueError
from fuelcpu._geometry import Fields, Shape, broadcast_mask, broadcasts, score_fields
from fuelcpu._kernel_list.entry import Flag, Key, Operands, Real, Size, Sizes, kernel, keys

Window = Annotated[int | None, _scalars.optional(_scalars.size), "int | None"]
Cap = Annotated[float | None, _scalars.optional(_scalars.real), "float | None"]
Which = Annotated[str, lambda name, value: _scalars.one_of(name, value, ("q", "k", "v")), "str"]

_MIXED = keys("T T T") + keys("f32 T T", NARROW_FLOATS)


def _flops(shapes: Sequence[Shape], params: Mapping[str, Any], times: int = 1) -> int:
    length = params["sk"] if "sk" in params else params["max_blocks_per_seq"] * params["block_size"]
    return int(times * (4 * params["d"] + 5) * length * math.prod(params[name] for name in ("b", "hq", "sq")))


def _keys(*others: str, starts: Sequence[Key] = _MIXED) -> tuple[Key, ...]:
    """With and without slopes. "T" among the other inputs is q's dtype."""
    inputs = [(*start, *(start[0] if other == "T" else other for other in others)) for start in starts]
    return tuple((*key, *[key[0]] * count) for count in (2, 1) for key in inputs)


def _sizes(call: Operands, *sizes: int) -> Fields:
    named = zip(("batch", "heads", "kv_heads", "queries", "head_dim"), sizes, strict=True)
    return {"dtype": call.dtypes[0], "kv_dtype": call.dtypes[1], **dict(named)}


_attention = partial(kernel, flops=_flops, overhead_ns=200)


@_attention("flash_attn", "attention", "q k v alibi_slopes? out", _keys(), slots="q k v alibi_slopes - out")
@_attention(
    "masked_attn",
    "attention",
    "q k v mask alibi_slopes? out",
    _keys("T") + _keys("u8"),
    slots="q k v alibi_slopes mask out",
    name=None,
)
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
        "attention_backward",
        "q k v do_grad alibi_slopes? out",
        _keys("T", starts=keys("T T T")),
        name="flash_attn_backward_{0}" if _which == "q" else None,
        slots="q k v alibi_slopes - do_grad out",
        implied=lambda key, layouts, which=_which: {"which": which},
        flops=partial(_flops, times=2),
    )(_backward)


@_attention(
    "paged_attn",
    "paged_attention",
    "q k_cache v_cache block_table context_lens alibi_slopes? out",
    _keys("u32", "u32"),
    slots="q k_cache v_cache alibi_slopes block_table context_lens - out",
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
        **{"table_dtype": "u32", "lengths_dtype": "u32"},
    }
