"""Attention over dense and paged caches, and its gradients."""

from __future__ import annotations

from typing import Any, Literal, overload

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, Shape, broadcasts, score_fields
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, run, run_for_all
from fuelcpu.ops._samples import Sample
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Indices, Lengths, Mask, Operand, Out, is_several

_op = family("attention", costly=True)

_Window = tuple[int | None, int | None]


def _shared_fields(q: Spec, k: Spec, v: Spec, slopes: Spec | None, scale: Any, softcap: Any, *windows: Any) -> Fields:
    """Checks and builds the parameters that dense and paged attention share. Axis 1 of q is always the heads."""
    v.expect_like(k._replace(shape=k.shape[:3] + (v.shape[3:4] or k.shape[3:])))
    if slopes:
        slopes.expect_dtype_of(q)
        slopes.expect_shape(q.shape[1:2])
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scalars.real("scale", scale)
    fields = {"dtype": q.tag(), "kv_dtype": k.companion_tag(q.tag()), "heads": q.shape[1], "head_dim": q.shape[-1]}
    fields["value_dim"] = v.shape[3]
    causal, left, right = windows
    cap = scalars.optional(scalars.real)("softcap", softcap)
    return fields | score_fields(scale, cap, causal, left, right, wide=q.tag() == "f64")


def _dense_fields(q: Spec, k: Spec, v: Spec, slopes: Spec | None, mask: Spec | None, *options: Any) -> Fields:
    scale, causal, align, window, softcap, mask_shape = options
    q.expect_rank(4)
    k.expect_rank(4)
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    k.expect_shape((batch, kv_heads, keys, head_dim))
    sides = scalars.sequence("window", (None, None) if window is None else window, 2)
    limits = [scalars.optional(scalars.size)(f"window[{at}]", side) for at, side in enumerate(sides)]
    fields = _shared_fields(q, k, v, slopes, scale, softcap, scalars.flag("causal", causal), *limits)
    fields |= {"batch": batch, "kv_heads": kv_heads, "queries": queries, "keys": keys, "live_keys": keys}
    fields["alignment"] = scalars.one_of("align", align, ("bottom_right", "top_left"))
    if mask:
        scores = (batch, heads, queries, keys)
        if not broadcasts(mask_shape, scores):
            raise FuelValueError(f"mask has shape {mask_shape}, expected one that broadcasts to {scores}")
        fields["mask_dtype"] = mask.tag(("bool", q.tag())).replace("bool", "u8")
        fields["mask_broadcast"] = mask.broadcast_to(scores)
    return fields


def _sink_fields(q: Spec, sinks: Spec | None) -> Fields:
    if not sinks:
        return {}
    sinks.expect_shape(q.shape[1:2])
    return {"sinks_dtype": sinks.companion_tag("f64" if q.tag() == "f64" else "f32")}


def _compact(mask: Any) -> tuple[Any, Shape | None]:
    """Shrinks a mask's broadcast axes to size 1, so that no copy expands them. Also returns the original shape."""
    if mask is None:
        return None, None
    mask = as_operand("mask", mask)
    return mask[(*(slice(None if stride else 1) for stride in mask.strides), ...)], mask.shape


@Planner("q k v alibi_slopes? mask? sinks? k_len?")
def _attention(q: Spec, k: Spec, v: Spec, slopes: Any, mask: Any, sinks: Any, lengths: Spec | None, *rest: Any) -> Call:
    *options, k_len, return_lse, precision = rest
    fields = _dense_fields(q, k, v, slopes, mask, *options) | _sink_fields(q, sinks)
    if precision is not None:
        fields["rounding"] = "to_" + scalars.one_of("precision", precision, ("bf16", "int16"))
    if lengths:
        lengths.expect_shape((1,) if lengths.shape == (1,) else q.shape[:1])
        fields |= {"lengths_dtype": lengths.index_tag(), "lengths_step": lengths.shape != (1,)}
    if k_len is not None:
        fields["live_keys"] = scalars.position("k_len", k_len, fields["keys"])
    lse = [(q.shape[:3], q.working_dtype())] if scalars.flag("return_lse", return_lse) else []
    return Call(routines.ATTENTION, fields, q.shape[:3] + v.shape[3:], q.dtype, extras=lse)


def _sample(variant: str, queries: int, keys: int, /, **options: Any) -> Sample:
    return Sample(f"b=1 h:heads=16 g:kv_heads=4 q:queries={queries} s:keys={keys} d:head_dim=64", variant, **options)


@overload
def attention(
    q: Operand, k: Operand, v: Operand, scale: float | None = ..., causal: bool = ..., align: str = ...,
    window: _Window = ..., softcap: float | None = ..., alibi_slopes: Operand | None = ..., mask: Mask | None = ...,
    k_len: Lengths | None = ..., return_lse: Literal[False] = ..., *, sinks: Operand | None = ...,
    precision: str | None = ..., out: Out = ...,
) -> Array: ...  # fmt: skip
@overload
def attention(
    q: Operand, k: Operand, v: Operand, scale: float | None = ..., causal: bool = ..., align: str = ...,
    window: _Window = ..., softcap: float | None = ..., alibi_slopes: Operand | None = ..., mask: Mask | None = ...,
    k_len: Lengths | None = ..., *, return_lse: Literal[True], sinks: Operand | None = ...,
    precision: str | None = ..., out: Out = ...,
) -> tuple[Array, Array]: ...  # fmt: skip
@_op(
    _sample("prompt", 512, 512, causal=True),
    _sample("decode", 1, 4096, causal=True),
    _sample(
        "masked", 256, 512, keys="masked_attn", mask=lambda new, n: new.operand((n.q, n.s), "?") | (np.arange(n.s) == 0)
    ),
    axes="bhqd bgsd bgsd",
    key="flash_attn",
    refuses="iu",
)
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    scale: float | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: _Window = (None, None),
    softcap: float | None = None,
    alibi_slopes: Operand | None = None,
    mask: Mask | None = None,
    k_len: Lengths | None = None,
    return_lse: bool = False,
    *,
    sinks: Operand | None = None,
    precision: str | None = None,
    out: Out = None,
) -> Any:
    """Scaled dot-product attention: softmax(scale * q @ k.T) @ v.

    q is `[b, hq, sq, d]`, k is `[b, hkv, sk, d]` and v is `[b, hkv, sk, dv]`, where hkv divides hq. `scale` defaults to
    1/sqrt(d). If q is f32, k and v may share a narrower float type.

    Only the first `k_len` keys are used. `k_len` is one number, or one for each example of a padded batch. Query i is
    at position p = i + k_len - sq, or at p = i with `align="top_left"`. It sees key j only if all of these hold: j <= p
    if `causal`, p - window[0] <= j <= p + window[1], and a bool `mask` is true. A query that sees no key gives zeros.

    Each score is limited to +-`softcap` by tanh. Then alibi_slopes[head] * (j - p) and a float `mask` are added to it.
    `sinks` gives each head one more score, which takes part in the softmax but has no value vector.

    With `return_lse`, returns `(result, lse)`, where lse is each row's log-sum-exp, including the sink, in the working
    type. `precision`, "bf16" or "int16", rounds the inputs of both matrix products to that type where that is faster.
    """
    mask, mask_shape = _compact(mask)
    one, several = (None, k_len) if k_len is not None and is_several(k_len) else (k_len, None)
    options = (scale, causal, align, window, softcap, mask_shape, one, return_lse, precision)
    return run(_attention, options, out, q, k, v, alibi_slopes, mask, sinks, several)


@Planner("q k v alibi_slopes? mask? grad")
def _attention_backward(q: Spec, k: Spec, v: Spec, slopes: Any, mask: Any, grad: Spec, *options: Any) -> Call:
    fields = _dense_fields(q, k, v, slopes, mask, *options)
    v.expect_like(k)
    grad.expect_like(q)
    return Call(
        routines.ATTENTION_BACKWARD, fields | {"gradients": 0b111}, q.shape, q.dtype, extras=[(k.shape, k.dtype)] * 2
    )


@_op(
    Sample(
        "b=1 hg:heads=8 qs:tokens=512 d:head_dim=64",
        keys=" ".join(f"flash_attn_backward_{x}" for x in "qkv"),
        causal=True,
    ),
    axes="bhqd bgsd bgsd bhqd",
)
def attention_backward(
    q: Operand,
    k: Operand,
    v: Operand,
    grad: Operand,
    scale: float | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: _Window = (None, None),
    softcap: float | None = None,
    alibi_slopes: Operand | None = None,
    mask: Mask | None = None,
) -> tuple[Array, ...]:
    """Returns `(dq, dk, dv)`, given `grad`, the gradient of `attention`'s result. No saved statistics are needed."""
    mask, mask_shape = _compact(mask)
    options = (scale, causal, align, window, softcap, mask_shape)
    return run_for_all(_attention_backward, options, q, k, v, alibi_slopes, mask, grad)


@Planner("q k_cache v_cache alibi_slopes? block_table sinks? context_lens query_lens?")
def _paged_attention(
    q: Spec, k: Spec, v: Spec, slopes: Spec | None, table: Spec, sinks: Any, lengths: Spec, *rest: Any
) -> Call:
    ragged, scale, softcap, window = rest
    q.expect_rank(3 if ragged else 4)
    k.expect_rank(4)
    k.expect_shape((*k.shape[:3], q.shape[-1]))
    table.expect_rank(2)
    batch = table.shape[0] if ragged else q.shape[0]
    table.expect_shape((batch, table.shape[1]))
    lengths.expect_shape((batch,))
    window = scalars.optional(scalars.size)("window", window)
    fields = _shared_fields(q, k, v, slopes, scale, softcap, True, window, None)
    fields |= dict(zip(("blocks", "block_size", "kv_heads"), k.shape, strict=False))
    fields |= {"batch": batch, "queries": q.shape[0 if ragged else 2], "table_width": table.shape[1]}
    fields |= {"table_dtype": table.index_tag(), "lengths_dtype": lengths.index_tag(), "lengths_step": 1}
    if ragged:
        ragged.expect_shape((batch,))
        fields |= {"ragged": True, "query_lengths_dtype": ragged.index_tag()}
    return Call(routines.PAGED_ATTENTION, fields | _sink_fields(q, sinks), q.shape[:-1] + v.shape[3:], q.dtype)


@_op(
    Sample(
        "b:batch=8 h:heads=16 g:kv_heads=4 s:keys=1024 d:head_dim=64 v=16 w=-(-s//v) k=b*w",
        axes="bh1d kvgd kvgd bw:!k b:=s",
    ),
    axes="",
    key="paged_attn",
)
def paged_attention(
    q: Operand,
    k_cache: Operand,
    v_cache: Operand,
    block_table: Indices,
    context_lens: Indices,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Operand | None = None,
    window: int | None = None,
    query_lens: Indices | None = None,
    *,
    sinks: Operand | None = None,
    out: Out = None,
) -> Array:
    """Causal attention over a paged KV cache, which is read in place.

    q is `[b, hq, sq, d]`, and the caches are `[blocks, block_size, hkv, d]`. Key j of sequence s is in block
    block_table[s, j // block_size]. `context_lens` is each sequence's length, including its new tokens, and `window` is
    how many past keys a query sees.

    With `query_lens`, q is `[tokens, hq, d]`: the new tokens of all the sequences, concatenated.
    """
    operands = (q, k_cache, v_cache, alibi_slopes, block_table, sinks, context_lens, query_lens)
    return run(_paged_attention, (scale, softcap, window), out, *operands)
