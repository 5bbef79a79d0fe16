"""Attention over dense and paged caches, and its gradients."""

from typing import Any, Literal, overload

from fuelcpu import _scalars
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelValueError
from fuelcpu._geometry import Fields, Shape, broadcasts, score_fields
from fuelcpu.ops._runner import Call, Plan, intake, run, run_for_all
from fuelcpu.ops._spec import Spec

_Window = tuple[int | None, int | None]


def _shared_fields(q: Spec, k: Spec, v: Spec, slopes: Spec | None, scale: Any, softcap: Any, *windows: Any) -> Fields:
    """The heads are q's axis 1 in every layout."""
    v.expect_like(k)
    if slopes:
        slopes.expect_dtype_of(q)
        slopes.expect_shape(q.shape[1:2])
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else _scalars.real("scale", scale)
    fields = {"dtype": q.tag(), "kv_dtype": k.companion_tag(q.tag()), "heads": q.shape[1], "head_dim": q.shape[-1]}
    return fields | score_fields(scale, _scalars.optional(_scalars.real)("softcap", softcap), *windows)


def _dense_fields(q: Spec, k: Spec, v: Spec, slopes: Spec | None, mask: Spec | None, *options: Any) -> Fields:
    scale, causal, align, window, softcap, mask_shape = options
    q.expect_rank(4)
    k.expect_rank(4)
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    k.expect_shape((batch, kv_heads, keys, head_dim))
    sides = _scalars.sequence("window", (None, None) if window is None else window, 2)
    limits = [_scalars.optional(_scalars.size)(f"window[{at}]", side) for at, side in enumerate(sides)]
    fields = _shared_fields(q, k, v, slopes, scale, softcap, _scalars.flag("causal", causal), *limits)
    fields |= {"batch": batch, "kv_heads": kv_heads, "queries": queries, "keys": keys, "live_keys": keys}
    fields["alignment"] = _scalars.one_of("align", align, ("bottom_right", "top_left"))
    if mask:
        scores = (batch, heads, queries, keys)
        if not broadcasts(mask_shape, scores):
            raise FuelValueError(f"mask has shape {mask_shape}, expected one that broadcasts to {scores}")
        fields["mask_dtype"] = mask.tag(("bool", q.tag())).replace("bool", "u8")
        fields["mask_broadcast"] = mask.broadcast_to(scores)
    return fields


def _compact(op: str, mask: Any) -> tuple[Any, Shape | None]:
    """The mask without the axes along which it repeats, which a dense copy would make quadratic, and its shape."""
    if mask is None:
        return None, None
    mask = intake(op, "mask", mask)
    return mask[(*(slice(None if stride else 1) for stride in mask.strides), ...)], mask.shape


@Plan("q k v alibi_slopes? mask?")
def _attention(op: str, q: Spec, *rest: Any) -> Call:
    *others, k_len, return_lse = rest
    fields = _dense_fields(q, *others)
    if k_len is not None:
        fields["live_keys"] = _scalars.position("k_len", k_len, fields["keys"])
    lse = [(q.shape[:3], q.working_dtype())] if _scalars.flag("return_lse", return_lse) else []
    return Call("attention", fields, q.shape, q.dtype, extras=lse)


@overload
def attention(
    q: Any, k: Any, v: Any, scale: float | None = ..., causal: bool = ..., align: str = ..., window: _Window = ...,
    softcap: float | None = ..., alibi_slopes: Any = ..., mask: Any = ..., k_len: Any = ...,
    return_lse: Literal[False] = ..., *, out: Any = ...,
) -> Array: ...  # fmt: skip
@overload
def attention(
    q: Any, k: Any, v: Any, scale: float | None = ..., causal: bool = ..., align: str = ..., window: _Window = ...,
    softcap: float | None = ..., alibi_slopes: Any = ..., mask: Any = ..., k_len: Any = ...,
    *, return_lse: Literal[True], out: Any = ...,
) -> tuple[Array, Array]: ...  # fmt: skip
def attention(
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: _Window = (None, None),
    softcap: float | None = None,
    alibi_slopes: Any = None,
    mask: Any = None,
    k_len: Any = None,
    return_lse: bool = False,
    *,
    out: Any = None,
) -> Any:
    """softmax(scale * q @ k.T) @ v, for q `[b, hq, sq, d]` and k and v `[b, hkv, sk, d]`, where hkv divides hq.

    Only the first `k_len` keys exist. Query i is at position p = i + k_len - sq, or p = i with `align="top_left"`.
    It sees key j if j <= p when `causal`, if p - window[0] <= j <= p + window[1], and if a bool `mask` is true.
    A score is limited to +-`softcap` by tanh, and then gains alibi_slopes[head] * (j - p) and a float `mask`.
    A row that sees no key is zeros. `scale` defaults to 1/sqrt(d). With f32 q, k and v may be any one narrower float.
    `return_lse` adds each row's log-sum-exp, in the working type.
    """
    mask, mask_shape = _compact("attention", mask)
    options = (scale, causal, align, window, softcap, mask_shape, k_len, return_lse)
    return run(_attention, "attention", options, out, q, k, v, alibi_slopes, mask)


@Plan("q k v alibi_slopes? mask? grad")
def _attention_backward(op: str, q: Spec, k: Spec, v: Spec, slopes: Any, mask: Any, grad: Spec, *options: Any) -> Call:
    fields = _dense_fields(q, k, v, slopes, mask, *options)
    grad.expect_like(q)
    return Call(op, fields | {"gradients": 0b111}, q.shape, q.dtype, extras=[(k.shape, k.dtype)] * 2)


def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    grad: Any,
    scale: float | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: _Window = (None, None),
    softcap: float | None = None,
    alibi_slopes: Any = None,
    mask: Any = None,
) -> tuple[Array, ...]:
    """The gradients `(dq, dk, dv)` of `attention`, from that of its result. It needs no saved statistics."""
    mask, mask_shape = _compact("attention_backward", mask)
    options = (scale, causal, align, window, softcap, mask_shape)
    return run_for_all(_attention_backward, "attention_backward", options, q, k, v, alibi_slopes, mask, grad)


@Plan("q k_cache v_cache alibi_slopes? block_table context_lens query_lens?")
def _paged_attention(
    op: str, q: Spec, k: Spec, v: Spec, slopes: Spec | None, table: Spec, lengths: Spec, ragged: Spec | None, *rest: Any
) -> Call:
    scale, softcap, window = rest
    q.expect_rank(3 if ragged else 4)
    k.expect_rank(4)
    k.expect_shape((*k.shape[:3], q.shape[-1]))
    table.expect_rank(2)
    batch = table.shape[0] if ragged else q.shape[0]
    table.expect_shape((batch, table.shape[1]))
    lengths.expect_shape((batch,))
    window = _scalars.optional(_scalars.size)("window", window)
    fields = _shared_fields(q, k, v, slopes, scale, softcap, True, window, None)
    fields |= dict(zip(("blocks", "block_size", "kv_heads"), k.shape, strict=False))
    fields |= {"batch": batch, "queries": q.shape[0 if ragged else 2], "table_width": table.shape[1]}
    fields |= {"table_dtype": table.index_tag(), "lengths_dtype": lengths.index_tag()}
    if ragged:
        ragged.expect_shape((batch,))
        fields |= {"ragged": True, "query_lengths_dtype": ragged.index_tag()}
    return Call(op, fields, q.shape, q.dtype)


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    context_lens: Any,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    window: int | None = None,
    query_lens: Any = None,
    *,
    out: Any = None,
) -> Array:
    """Causal attention of q `[b, hq, sq, d]` over caches `[blocks, block_size, hkv, d]`, which are read in place.

    Key j of sequence s is in block block_table[s, j // block_size]. `context_lens` counts the new tokens too, and
    `window` counts past keys. With `query_lens`, q is `[tokens, hq, d]`: the sequences' new tokens, end to end.
    """
    operands = (q, k_cache, v_cache, alibi_slopes, block_table, context_lens, query_lens)
    return run(_paged_attention, "paged_attention", (scale, softcap, window), out, *operands)
