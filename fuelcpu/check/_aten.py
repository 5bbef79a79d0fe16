"""PyTorch's ops as ours. Each takes its arguments under their names in PyTorch's schema, as host arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Call = tuple[str, tuple[Any, ...], dict[str, Any]] | None
"""None for a form that we do not cover."""


def _call(op: str, *args: Any, **keywords: Any) -> Call:
    return op, args, keywords


def _unary(op: str, self: Any, **rest: Any) -> Call:
    return None if rest.get("decimals") else _call(op, self)


def _binary(op: str, self: Any, other: Any = None, **rest: Any) -> Call:
    if rest.get("alpha", 1) != 1 or rest.get("rounding_mode"):
        return None
    pair = [
        x.item() if isinstance(x, np.ndarray) and not x.ndim and np.ndim(y) else x
        for x, y in ((self, other), (other, self))
    ]
    return _call(op, *pair, **({"nan": "propagate"} if op in ("maximum", "minimum") else {}))


def _reduce(op: str, self: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Call:
    return (
        None
        if dtype
        else _call(op, self, tuple(dim) if dim else None, keepdim, *["propagate"] * (op in ("max", "min")))
    )


def _rows(op: str, self: Any, dim: int, **_: Any) -> Call:
    return _call(op, self) if dim in (-1, self.ndim - 1) else None


def _addmm(self: Any, mat1: Any, mat2: Any, beta: Any, alpha: Any) -> Call:
    return _call("fused_linear", mat1, mat2, self) if (beta, alpha, self.shape) == (1, 1, mat2.shape[1:]) else None


def _convolution(input: Any, weight: Any, bias: Any, transposed: bool, output_padding: Any, **sliding: Any) -> Call:
    if transposed:
        return _call("conv_transpose2d", input, weight, bias, output_padding=output_padding, **sliding)
    return _call("conv2d", input, weight, bias, **sliding)


def _max_pool(self: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Call:
    plain = not ceil_mode and set(dilation) == {1} and not np.isnan(self).any()
    return _call("max_pool2d", self, kernel_size, stride or None, padding) if plain else None


def _attention(query: Any, key: Any, value: Any, is_causal: bool, scale: Any, dropout_p: float, **rest: Any) -> Call:
    mask = rest.get("attn_mask", rest.get("attn_bias"))
    return None if dropout_p else _call("attention", query, key, value, scale, is_causal, "top_left", mask=mask)


def _norm(op: str, input: Any, normalized_shape: Any, eps: Any, **parameters: Any) -> Call:
    return _call(op, input, eps=eps, **parameters) if len(normalized_shape) == 1 and eps is not None else None


_SAME = "neg abs sqrt rsqrt exp log log2 log10 sin cos tanh erf relu sigmoid silu floor ceil round"
_PAIRS = "add sub mul div maximum minimum eq ne lt le gt ge"
_ATTENTIONS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")

TRANSLATIONS: dict[str, Callable[..., Call]] = {
    **{name: partial(_unary, name) for name in _SAME.split()},
    **{name: partial(_binary, name) for name in _PAIRS.split()},
    **{name: partial(_reduce, name.removeprefix("a")) for name in ("sum", "mean", "amax", "amin")},
    **{f"_{name}": partial(_rows, name) for name in ("softmax", "log_softmax")},
    **{f"_scaled_dot_product_{name}": _attention for name in _ATTENTIONS},
    **dict.fromkeys(["mm", "bmm"], lambda self, mat2: _call("matmul", self, mat2)),
    "reciprocal": partial(_unary, "recip"),
    "pow": lambda self, exponent: _binary("pow", self, exponent),
    "gelu": lambda self, approximate: _call("gelu_tanh" if approximate == "tanh" else "gelu_erf", self),
    "addmm": _addmm,
    "convolution": _convolution,
    "max_pool2d_with_indices": _max_pool,
    "native_layer_norm": partial(_norm, "layer_norm"),
    "_fused_rms_norm": partial(_norm, "rms_norm"),
    "cumsum": lambda self, dim, dtype: None if dtype else _call("cumsum", self, dim),
    "argmax": lambda self, dim, keepdim: None if keepdim or dim is None else _call("argmax", self, dim, "propagate"),
    "embedding": lambda weight, indices, **_: _call("index_select", weight, indices),
    "index_select": lambda self, dim, index: _call("index_select", self, index, dim),
    "gather": lambda self, dim, index, **_: _call("gather", self, index, dim),
    "cat": lambda tensors, dim: _call("concat", [x for x in tensors if x.shape != (0,)], dim),
    "clone": lambda self, **_: _call("contiguize", self),
    "where": lambda condition, self, other: _call("where", condition, self, other),
    "masked_fill": lambda self, mask, value: _call("masked_fill", self, mask, value),
    "triu": lambda self, diagonal: _call("triu", self, diagonal),
    "tril": lambda self, diagonal: _call("tril", self, diagonal),
    "_to_copy": lambda self, dtype, **_: (
        _call("cast", self, str(dtype).removeprefix("torch.")) if dtype else _call("contiguize", self)
    ),
}
