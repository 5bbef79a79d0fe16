"""Attention."""

from typing import Any

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtypes import Array
from fuelcpu.ops._runner import Call, Plan, run
from fuelcpu.ops._spec import Spec, rounded


@Plan("q k v")
def _attention(op: str, q: Spec, k: Spec, v: Spec, scale: Any, causal: Any, align: Any, k_len: Any) -> Call:
    q.expect_rank(4)
    k.expect_rank(4)
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    k.expect_shape((batch, kv_heads, keys, head_dim))
    v.expect_like(k)
    live_keys = keys if k_len is None else _scalars.integer("k_len", k_len, 0, keys)
    top_left = _scalars.one_of("align", align, ("bottom_right", "top_left")) == "top_left"
    scale = max(head_dim, 1) ** -0.5 if scale is None else _scalars.real("scale", scale)
    fields = {
        "dtype": q.tag(),
        "kv_dtype": k.companion_tag(q.tag()),
        "batch": batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "queries": queries,
        "keys": keys,
        "head_dim": head_dim,
        "live_keys": live_keys,
        "first_position": 0 if top_left else live_keys - queries,
        "window_left": -1,
        "window_right": 0 if _scalars.flag("causal", causal) else -1,
        "scale": float(rounded(scale, np.float32)),
    }
    return Call("attention", fields, q.shape, q.dtype)


def attention(
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    *,
    k_len: int | None = None,
    out: Any = None,
) -> Array:
    """softmax(scale * q @ k.T) @ v, for q `[b, hq, sq, d]` and k and v `[b, hkv, sk, d]`, where hkv divides hq.

    Only the first `k_len` keys exist, and the rest are never read. A causal mask lines the last query up with
    the last of them, or with `align="top_left"` the first with the first. A row that sees no key is zeros.
    `scale` defaults to 1/sqrt(d). With f32 q, the keys and values may be any one narrower float.
    """
    return run(_attention, "attention", (scale, causal, align, k_len), out, q, k, v)
