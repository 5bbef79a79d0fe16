"""Matrix products and attention."""

import math
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import BOOL, X, is_float, moved, sliced, with_axis, without_axes, writable_copy
from fuelcpu.ops._tracing import active_tracer
from fuelcpu.torch._aten.arrays import assign, to
from fuelcpu.torch._aten.indexing import group_of_each_row
from fuelcpu.torch._aten.pointwise import add, div, eq, lt, scaled, sub, where, wide
from fuelcpu.torch._aten.table import Site, expect, translates
from fuelcpu.torch._recurrent import run_layers


@translates("mm bmm mv dot vdot")
def _product(site: Site, a: X, b: X, bias: X = None) -> X:
    expect(is_float(site.dtype), "it is on integers")
    return ops.matmul(a, b, bias=bias)


@translates("addmm baddbmm addmv")
def _add_product(site: Site, x: X, a: X, b: X, beta: float = 1, alpha: float = 1) -> X:
    if beta == alpha == 1 and b.ndim > 1 and x.shape == b.shape[-1:]:
        return _product(site, a, b, x)
    expect(alpha != 0, "it does not read its factors")
    product = scaled(_product(site, wide(a), wide(b)), alpha)
    return to(add(product, scaled(wide(x), beta)) if beta else product, site.dtype)


@translates("transformers::grouped_mm_fallback _grouped_mm")
def _grouped_product(site: Site, x: X, weights: X, ends: X, bias: X = None, out_dtype: Any = None) -> X:
    expect(x.ndim == 2 and weights.ndim == 3 and bias is None and x.dtype == site.dtype, "it does not group rows")
    weights, is_frozen = moved(weights, 1, 2), active_tracer().graph.is_constant(weights)
    expect(weights.form.is_dense or is_frozen or weights.size <= 1 << 16, "its weights would have to be copied")
    groups, count = with_axis(group_of_each_row(x.shape[0], ends), 1), weights.shape[0]
    return where(
        lt(groups, count), without_axes(ops.grouped_linear(x, weights, ops.minimum(groups, count - 1)), [1]), 0
    )


@translates("linalg_solve_triangular")
def _solve(site: Site, a: X, b: X, upper: bool, left: bool = True, unitriangular: bool = False) -> X:
    """Solves by substitution, with one product for each row."""
    if not left:
        return _solve(site, a.swapaxes(-1, -2), b.swapaxes(-1, -2), not upper, True, unitriangular).swapaxes(-1, -2)
    size = a.shape[-1]
    expect(size <= 64 and a.shape[:-2] == b.shape[:-2] and a.itemsize >= 4, "it is large, or broadcasts")
    x = writable_copy(b)
    for at in reversed(range(size)) if upper else range(size):
        row, factors, known = sliced(x, -2, at, at + 1), sliced(a, -2, at, at + 1), (at + 1, size) if upper else (0, at)
        if known[0] < known[1]:
            assign(row, sub(row, ops.matmul(sliced(factors, -1, *known), sliced(x, -2, *known))))
        if not unitriangular:
            assign(row, div(row, sliced(factors, -1, at, at + 1)))
    return x


@translates("fuelcpu::recurrent")
def _recurrent(site: Site, cell: str, x: X, states: list[X], weights: list[X], *options: Any) -> list[X]:
    has_biases, _, bidirectional = options
    step, layers = 2 + 2 * has_biases, []
    for at in range(0, len(weights), step << bidirectional):
        layer = weights[at : at + (step << bidirectional)]
        w_ih, w_hh, *biases = (ops.concat([with_axis(w, 0) for w in layer[kind::step]]) for kind in range(step))
        b_ih, b_hh = (biases[0].reshape(-1), biases[1]) if has_biases else (None, None)
        layers.append([(w_ih.reshape(-1, w_ih.shape[2]), w_hh, b_ih, b_hh)])
    return run_layers(cell, x, states, layers)


def _attention_options(q: X, mask: X, causal: bool, scale: float | None) -> dict[str, Any]:
    if mask is not None and mask.dtype != BOOL:
        expect(mask.dtype == q.dtype, "its mask is of another type")
    return {"scale": scale, "causal": causal, "align": "top_left", "mask": mask}


@translates("_scaled_dot_product_flash_attention_for_cpu")
def _flash(site: Site, q: X, k: X, v: X, dropout: float, causal: bool, attn_mask: X = None, scale: Any = None) -> Any:
    expect(not dropout, "it has dropout")
    if 1 not in site.used:
        return ops.attention(q, k, v, **_attention_options(q, attn_mask, causal, scale)), None
    y, log_sums = ops.attention(q, k, v, **_attention_options(q, attn_mask, causal, scale), return_lse=True)
    return y, where(eq(log_sums, -math.inf), 0, log_sums)


@translates("_scaled_dot_product_flash_attention_for_cpu_backward")
def _flash_backward(
    site: Site, grad: X, q: X, k: X, v: X, y: X, log_sums: X, dropout: float, causal: bool, attn_mask: X = None,
    scale: Any = None,
) -> Any:  # fmt: skip
    expect(not dropout, "it has dropout")
    return ops.attention_backward(q, k, v, grad, **_attention_options(q, attn_mask, causal, scale))
