"""Attention and rotary embeddings, both ONNX's and ONNX Runtime's."""

import math
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import BOOL, I64, X, expanded
from fuelcpu.onnx._errors import Unsupported
from fuelcpu.onnx._rules.common import expect, full, positions, to
from fuelcpu.onnx._rules.indexing import write_to_cache
from fuelcpu.onnx._rules.quantised import matmul_to_float
from fuelcpu.onnx._rules.table import Number, Site, translates


def _split_heads(x: X, heads: int) -> X:
    """Views x as `[batch, heads, tokens, width]`, unless it has four axes already."""
    return x if x.ndim == 4 else x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).swapaxes(1, 2)


def _merge_heads(x: X) -> X:
    batch, heads, tokens, width = x.shape
    return x.swapaxes(1, 2).reshape((batch, tokens, heads * width))


def _with_past(past: X, new: X) -> X:
    return new if past is None or not past.size else ops.concat([past, new], 2)


@translates("Attention", may_decline=True)
def _attention(
    site: Site, q: X, k: X, v: X, mask: X = None, past_k: X = None, past_v: X = None, lengths: X = None, *,
    is_causal: int = 0, kv_num_heads: int = 0, q_num_heads: int = 0, qk_matmul_output_mode: int = 0,
    scale: float | None = None, softcap: float = 0, softmax_precision: int = 0, left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:  # fmt: skip
    if site.wants(3) or (mask and mask.dtype not in (BOOL, q.dtype)) or v.dtype != q.dtype:
        return NotImplemented
    is_flat, window = q.ndim == 3, tuple(None if side < 0 else side for side in (left_window_size, right_window_size))
    q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    if past_k and (is_causal or window != (None, None)) and k.shape[2] != q.shape[2]:
        return NotImplemented
    k, v = _with_past(past_k, k), _with_past(past_v, v)
    if mask and mask.shape[-1] != k.shape[2]:
        margins = [*[(0, 0)] * (mask.ndim - 1), (0, k.shape[2] - mask.shape[-1])]
        mask = ops.pad(mask, margins, value=0 if mask.dtype == BOOL else -math.inf)
    align = "bottom_right" if past_k or lengths else "top_left"
    made = ops.attention(q, k, v, scale, bool(is_causal), align, window, softcap or None, None, mask, lengths)  # type: ignore[arg-type]
    return _merge_heads(made) if is_flat else made, k, v


def _rotated(x: X, cos: X, sin: X, places: X, interleaved: int) -> X:
    """Applies a rotary embedding to x, which is `[batch, heads, tokens, width]`.

    The tables are half as wide as the part that is rotated, and `places` has the positions as `[batch, tokens]`.
    """
    width = 2 * cos.shape[-1]

    def doubled(table: X) -> X:
        pairs = expanded(table[..., None], (*table.shape, 2))
        return (pairs if interleaved else pairs.mT).reshape((table.shape[0], width))

    cos, sin = (ops.index_select(table, places.reshape((places.size,))) for table in (cos, sin))
    places = ops.arange(places.size).reshape(places.shape)
    made = ops.rope(x[..., :width], doubled(cos), doubled(sin), bool(interleaved), places[:, None])
    return made if width == x.shape[-1] else ops.concat([made, x[..., width:]], -1)


@translates("RotaryEmbedding")
def _rotary(
    site: Site, x: X, cos: X, sin: X, places: X = None, *, interleaved: int = 0, num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> X:  # fmt: skip
    heads = _split_heads(x, num_heads)
    cos, sin = (table[..., : (rotary_embedding_dim or heads.shape[-1]) // 2] for table in (cos, sin))
    if places is None:
        places = ops.arange(math.prod(cos.shape[:2])).reshape(cos.shape[:2])
        cos, sin = (table.reshape((places.size, table.shape[2])) for table in (cos, sin))
    made = _rotated(heads, cos, sin, places, interleaved)
    return _merge_heads(made) if x.ndim == 3 else made


@translates("ms:RotaryEmbedding", only={"is_packed_batching": (0,), "scale": (1,)})
def _microsoft_rotary(
    site: Site, x: X, places: X, cos: X, sin: X, *, interleaved: int = 0, is_packed_batching: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0, scale: float = 1,
) -> X:  # fmt: skip
    heads = _split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if places.ndim < 2:
        places = ops.add(ops.arange(heads.shape[2])[None], to(places, I64))
    made = _rotated(heads, cos, sin, places, interleaved)
    return _merge_heads(made) if x.ndim == 3 else made


def _scores_bias(padding: X, bias: X, k: X, hidden: float) -> X:
    """Combines a padding mask and a bias into one additive mask, in which a masked key scores `hidden`.

    `padding` has each example's length, or a flag for each key, or a flag for each query and key.
    """
    if padding is None:
        return bias
    if padding.ndim == 1:
        if padding.shape[0] != k.shape[0]:
            raise Unsupported("fuelcpu lacks masks that have each sequence's start")
        padding = ops.lt(ops.arange(k.shape[2]), to(padding, I64)[:, None])
    seen = to(padding[:, None, None] if padding.ndim == 2 else padding[:, None], BOOL)
    mask = ops.where(seen, to(0, k.dtype), to(hidden, k.dtype))
    return mask if bias is None else ops.add(mask, bias)


@translates("ms:MultiHeadAttention")
def _multi_head_attention(
    site: Site, q: X, k: X, v: X, bias: X = None, padding: X = None, scores_bias: X = None, past_k: X = None,
    past_v: X = None, *, num_heads: int, mask_filter_value: float = -10000, scale: float = 0, unidirectional: int = 0,
) -> tuple[X, ...]:  # fmt: skip
    if bias:
        width = q.shape[2]
        parts = bias[:width], bias[width : 2 * width], bias[2 * width :]
        q, k, v = (ops.add(x, part) if x.ndim == 3 else x for x, part in zip((q, k, v), parts, strict=True))
    q, k, v = (
        _split_heads(q, num_heads),
        _with_past(past_k, _split_heads(k, num_heads)),
        _with_past(past_v, _split_heads(v, num_heads)),
    )
    if unidirectional and q.shape[2] + (past_k.shape[2] if past_k else 0) != k.shape[2] and q.shape[2] > 1:
        raise Unsupported("a unidirectional mask is not defined unless each query has a new key")
    mask = _scores_bias(padding, scores_bias, k, mask_filter_value)
    return _merge_heads(ops.attention(q, k, v, scale or None, bool(unidirectional), mask=mask)), k, v


def _attention_of_packed(
    site: Site, both: X, width: int, padding: X, scores_bias: X, past: X, **options: Any
) -> tuple[X, X]:
    made, k, v = _multi_head_attention(
        site, both[..., :width], both[..., width : 2 * width], both[..., 2 * width :], None, padding, scores_bias,
        past and past[0], past and past[1], **options,
    )  # fmt: skip
    return made, ops.concat([k[None], v[None]]) if site.wants(1) else None


@translates("ms:Attention", only={"do_rotary": (0,), "past_present_share_buffer": (0,)})
def _packed_attention(
    site: Site, x: X, weights: X, bias: X = None, padding: X = None, past: X = None, scores_bias: X = None, *,
    num_heads: int, do_rotary: int = 0, mask_filter_value: float = -10000, past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Any = None, scale: float = 0, unidirectional: int = 0,
) -> tuple[X, X]:  # fmt: skip
    both, width = ops.matmul(x, weights, bias=bias), qkv_hidden_sizes[0] if qkv_hidden_sizes else weights.shape[1] // 3
    return _attention_of_packed(
        site, both, width, padding, scores_bias, past, num_heads=num_heads, mask_filter_value=mask_filter_value,
        scale=scale, unidirectional=unidirectional,
    )  # fmt: skip


@translates("ms:QAttention", only={"do_rotary": (0,), "past_present_share_buffer": (0,)})
def _quantised_attention(
    site: Site, x: X, weights: X, bias: X, x_scale: X, w_scale: X, padding: X = None, x_zero: X = None,
    w_zero: X = None, past: X = None, *, num_heads: int, do_rotary: int = 0, mask_filter_value: float = -10000,
    past_present_share_buffer: int = 0, scale: float = 0, unidirectional: int = 0,
) -> tuple[X, X]:  # fmt: skip
    both = matmul_to_float(site, x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return _attention_of_packed(
        site, both, weights.shape[1] // 3, padding, None, past, num_heads=num_heads,
        mask_filter_value=mask_filter_value, scale=scale, unidirectional=unidirectional,
    )  # fmt: skip


@translates("ms:GroupQueryAttention", only={"smooth_softmax": (0, -1), "qk_output": (0,)})
def _group_query_attention(
    site: Site, q: X, k: X = None, v: X = None, past_k: X = None, past_v: X = None, lasts: X = None,
    total: Number = None, cos: X = None, sin: X = None, places: X = None, scores_bias: X = None, sinks: X = None, *,
    kv_num_heads: int, num_heads: int, do_rotary: int = 0, local_window_size: int = -1, qk_output: int = 0,
    rotary_interleaved: int = 0, scale: float = 0, smooth_softmax: int = 0, softcap: float = 0,
) -> tuple[X, ...]:  # fmt: skip
    """`lasts` has the index of each example's last key. A first prompt is padded on the right."""
    if k is None or not k.size:
        heads = _split_heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = heads[:, :num_heads], heads[:, num_heads:-kv_num_heads], heads[:, -kv_num_heads:]
    q, k, v = _split_heads(q, num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    lengths, tokens = ops.add(to(lasts, I64).reshape((-1,)), 1), q.shape[2]
    expect(tokens <= total, "there are more new tokens than tokens in all")
    is_prompt = tokens == total
    starts = full(lengths.shape, 0, I64) if is_prompt else ops.sub(lengths, tokens)
    if do_rotary:
        places = places or ops.add(starts[:, None], positions(tokens, 1, 2))
        q, k = (_rotated(x, cos, sin, places, rotary_interleaved) for x in (q, k))

    def present(past: X, new: X) -> X:
        if past is None or not past.size:
            return new
        room = ops.pad(past, [(0, 0), (0, 0), (0, max(total - past.shape[2], 0)), (0, 0)])
        return write_to_cache(room, new, starts, 2)

    k, v = present(past_k, k), present(past_v, v)
    window, align = (
        (local_window_size - 1 if local_window_size > 0 else None, None),
        ("bottom_right", "top_left")[is_prompt],
    )
    made = ops.attention(
        q, k[:, :, :total], v[:, :, :total], scale or None, True, align, window, softcap or None, None,
        scores_bias and scores_bias[..., :total], lengths, sinks=sinks,
    )  # fmt: skip
    return _merge_heads(made), k, v
