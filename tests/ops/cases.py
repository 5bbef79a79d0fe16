"""The cases that test_against_reference.py runs on every dtype, instruction set, length and thread count.

An op with no line here runs on its own samples. A line adds edges: a function from seeded inputs and a length to the
operands.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fuelcpu.ops._formulas import FORMULAS
from fuelcpu.ops._registry import OPS
from fuelcpu.ops._samples import Draw
from tests.harness import DTYPES, FLOATS, NARROW


@dataclass
class Case:
    op: str
    operands: Callable
    ulps: float = 0
    slack: float = 0
    options: Callable | dict = field(default_factory=dict)
    dtypes: tuple = FLOATS
    large: int = 40_001  # a length that is split among threads
    packed: int | None = None  # the operand to pack
    shortest: int = 0
    result: int | None = None  # the one to look at, of several


def one(new, n):
    return (new(n, scale=3),)


def two(new, n):
    return new.special(n), new.special(n)


def linear(m, k, n, weight=None):
    """Each size is a number, or None to follow the length."""

    def operands(new, length):
        rows, depth, columns = (length if size is None else size for size in (m, k, n))
        return (
            new(rows, depth),
            new(columns, depth, dtype=weight, scale=max(depth, 1) ** -0.5),
            new(columns, dtype=weight),
        )

    return operands


def matmul(a_shape, b_shape, transposed=""):
    def operands(new, length):
        sizes = [[length if size is None else size for size in shape] for shape in (a_shape, b_shape)]
        scale = 0.1 if new.dtype in ("i8", "u8") else max(sizes[0][-1], 1) ** -0.25
        pair = [new(*shape, scale=scale) for shape in sizes]
        if new.dtype == "u8":
            pair = [x % np.uint8(2) for x in pair]
        return tuple(x.mT.copy().mT if name in transposed else x for name, x in zip("ab", pair, strict=True))

    return operands


def attention(heads, kv_heads, queries, keys, head_dim, cache=None, value_dim=0):
    def operands(new, length):
        sq, sk, d, dv = (length if size is None else size for size in (queries, keys, head_dim, value_dim))
        dv = d if value_dim == 0 else dv
        return (new(2, heads, sq, d), new(2, kv_heads, sk, d, dtype=cache), new(2, kv_heads, sk, dv, dtype=cache))

    return operands


def with_grad(operands):
    return lambda new, n: (*(given := operands(new, n)), new(*given[0].shape))


def paged(queries, block_size, head_dim, value_dim=None):
    """Three sequences, the longest of which follows the length."""

    def operands(new, n):
        width, d = n // block_size + 1, head_dim or n
        q, caches = new(3, 4, queries, d), (new(9, block_size, 2, d), new(9, block_size, 2, value_dim or d))
        return q, *caches, new.indices(9, 3, width, dtype=np.int32), np.uint32([n, 0, n // 3])

    return operands


def scan(length, heads, state_dim, head_dim=0):
    """With a `head_dim`, for the SSD scan, on one group."""

    def operands(new, n):
        t, h, s, d = (n if size is None else size for size in (length, heads, state_dim, head_dim))
        inner, groups = ((), ()) if head_dim == 0 else ((d,), (1,))
        rates = -new.positive(h, s) if head_dim == 0 else -new.positive(h)
        steps = new(2, t, h) if head_dim == 0 else np.abs(new(2, t, h, scale=0.2))
        b, c = new(2, 2, t, *groups, s, scale=0.5)
        return new(2, t, h, *inner), steps, rates, b, c, None if groups else True, new(2, h, *inner, s)

    return operands


def delta(length, key_dim, value_dim):
    def operands(new, n):
        t, dk, dv = (n if size is None else size for size in (length, key_dim, value_dim))
        gates = -np.abs(new(2, t, 4, scale=0.2)), np.abs(new(2, t, 4, scale=0.3))
        state = new(2, 4, dk, dv, dtype="f64" if new.dtype == "f64" else "f32")
        return new(2, t, 2, dk), new(2, t, 2, dk), new(2, t, 4, dv), *gates, None, True, state

    return operands


def experts(tokens, k, n):
    def operands(new, length):
        rows, depth, columns = (length if size is None else size for size in (tokens, k, n))
        w = new(5, columns, depth, scale=max(depth, 1) ** -0.5)
        return new(rows, depth), w, new.indices(5, rows, 3), new(5, columns)

    return operands


def channels(shape, *kinds):
    """x, and then its gradient or a vector of each kind."""

    def operands(new, n):
        (x,) = shaped(*shape)(new, n)
        return x, *(new(*x.shape) if kind == "grad" else getattr(new, kind)(x.shape[1]) for kind in kinds)

    return operands


def images(*shapes):
    return lambda new, n: tuple(new(*(n if size is None else size for size in shape), scale=0.5) for shape in shapes)


def special(new, n):
    return (new.special(n),)


def rows(count):
    return lambda new, n: tuple(new(3, n) for _ in range(count))


def shaped(*shape, values="__call__"):
    """One operand, where None stands for the length."""
    return lambda new, n: (getattr(new, values)(*(n if size is None else size for size in shape)),)


def with_ties(shape, kept):
    def operands(new, n):
        x = shaped(*shape, values="special")(new, n)[0]
        x[x.astype(float) == np.inf] = 1
        return np.minimum(x, x.dtype.type(1)), new(*(n if size is None else size for size in kept))

    return operands


def logits(new, n):
    targets = new.indices(n, 2, 3)
    targets[1, 1] = -100
    return new(2, 3, n, scale=2), targets


def summed_rows(new, n):
    """Small integers, whose sums are exact in any order."""
    return new.integers(9, n), new.indices(9, 20), new.integers(20, n), 0


# Runs that are short and long, rows that are narrow and wide, and mixtures.
REDUCTIONS = [
    ((None,), None, 300_001),
    ((11, None), 1, 30_001),
    ((None, 3), 1, 30_001),
    ((None, 3), 0, 100_001),
    ((70, None), 0, 4001),
    ((3, None), 0, 30_001),
    ((5, 3, None), (0, 2), 60_001),
    ((None, 4, 3), (0, -1), 30_001),
    ((3, 2, 5, None), (0, 2), 10_001),
]

PADS = [
    ((None,), [(2, 1)], 40_001),
    ((4, None), [(3, 1), (2, 2)], 9001),
    ((3, None, 3), [(0, 0), (1, 2), (0, 0)], 9001),
    ((3, 2, None), [(2, 2), (0, 0), (0, 0)], 9001),
]

CAUSAL = {"causal": True}
SINKS = {"sinks": np.float32([0.5, -np.inf, 30, -2])}
BUT_F64 = tuple(dtype for dtype in FLOATS if dtype != "f64")
RESIZING = ("nearest", "bilinear", "bicubic")

CASES = [
    *(Case(op, two, ulps=0.5) for op in ("sub", "div", "rem", "relu_backward")),
    *(Case(op, two, options={"nan": nan}) for op in ("maximum", "minimum") for nan in ("skip", "propagate")),
    *(Case(op, two) for op in ("eq", "ne", "lt", "le", "gt", "ge")),
    Case("lt", lambda new, n: (0.1, new(n))),
    Case("pow", two, ulps=4),
    Case("pow", lambda new, n: (new.positive(n), new(n)), ulps=4),
    Case("pow", lambda new, n: (new(n), 3), ulps=4),
    *(Case(op, special) for op in ("neg", "abs", "relu", "step", "sign", "floor", "ceil", "round")),
    *(Case(op, special, ulps=0.5) for op in ("sqr", "sqrt", "recip")),
    *(Case(op, special, ulps=3) for op in ("rsqrt", "exp", "log", "sin", "cos", "tanh", "erf", "sigmoid", "softplus")),
    *(Case(op, special, ulps=3) for op in ("log2", "log10", "atan", "exp2", "hardsigmoid", "hardswish")),
    Case("expm1", special, ulps=4),
    Case("atan2", two, ulps=3),
    *(Case(op, special, slack=4) for op in ("gelu_tanh", "gelu_erf")),
    *(
        Case("bias_gelu", lambda new, n: (new(3, n), new(n)), slack=6, options={"approximate": form})
        for form in ("tanh", "none")
    ),
    Case("affine", lambda new, n: (new.special(n), 0.1, -3), slack=2),
    Case("clamp", lambda new, n: (new.special(n), -0.3, np.inf)),
    *(Case("powi", special, ulps=5, options={"n": power}) for power in (0, 5, -3)),
    *(Case("powi_backward", two, ulps=5, options={"n": power}) for power in (0, 4, -1)),
    Case("where", lambda new, n: (new.indices(3, n, dtype=np.uint8) * np.uint8(64), *two(new, n))),
    Case("where", lambda new, n: (new.mask(n, 1), new(3), -2)),
    Case("masked_fill", lambda new, n: (new(3, n), new.mask(n), -np.inf)),
    *(
        Case(
            op, shaped(*shape, values="positive"), slack=16, options={"axis": axis}, large=large, shortest=op == "mean"
        )
        for op in ("sum", "mean")
        for shape, axis, large in REDUCTIONS
    ),
    *(
        Case(op, shaped(*shape, values=values), options={"axis": axis, "nan": nan, "keepdims": True}, large=large)
        for op, values, nan in [("max", "sparse_nan", "skip"), ("min", "sparse_nan", "propagate")]
        for shape, axis, large in REDUCTIONS
    ),
    *(
        Case(op, shaped(*shape), slack=16, options={"axis": axis}, large=large, shortest=1)
        for op in ("var", "std")
        for shape, axis, large in REDUCTIONS
    ),
    Case("min", special),
    Case("sum_to", lambda new, n: (new(2, 3, n), (3, 1)), slack=32),
    Case("max_to", lambda new, n: (new.special(2, 3, n), (1, n))),
    Case("max_to_backward", with_ties((3, None), (3, 1)), ulps=0.5, large=300_001),
    Case("max_to_backward", with_ties((None, 11), (11,)), ulps=0.5),
    Case("max_to_backward", with_ties((2, 3, 4, None), (3, 1, None)), ulps=0.5, large=3001),
    Case("cumsum", shaped(None), slack=32, large=200_001),
    Case("cumsum", shaped(3, None, values="special"), slack=32),
    *(Case("cumsum", shaped(*shape), slack=32, options={"axis": 1}) for shape in [(2, 3, None), (2, None, 3)]),
    Case("argmin", shaped(3, None, values="special"), shortest=1),
    Case("argmin", shaped(None, 3, values="sparse_nan"), options={"axis": 0}, shortest=1, large=100_001),
    Case("log_softmax", rows(1), slack=8),
    Case("log_softmax", shaped(None, 3, values="special"), slack=8, large=3001),
    Case("softmax_backward", rows(2), slack=32),
    *(Case(op, rows(2), slack=32, options={"eps": 0.1}) for op in ("rms_norm_backward", "layer_norm_backward")),
    Case("layer_norm", rows(1), slack=16),
    Case("add_layer_norm", lambda new, n: (new(n, 21), new(n, 21), new(21), new(21)), slack=16, large=3001),
    *(
        Case(op, lambda new, n: (new(n, 19), new(n, 19)), slack=32, large=3001)
        for op in ("softmax_backward", "layer_norm_backward")
    ),
    Case("max_to_backward", with_ties((None, 5), (None, 1)), ulps=0.5, large=3001),
    Case("scatter_add", lambda new, n: (new.integers(n, 9), new.indices(9, n, 4), new.integers(n, 4), 1), large=3001),
    Case("layer_norm", lambda new, n: (new(n), new(n), new(n)), slack=16, large=70_001),
    Case(
        "layer_norm", lambda new, n: (new(3, n), new(n, dtype="bf16"), new(n, dtype="f16")), slack=16, dtypes=("f32",)
    ),
    Case("add_layer_norm", lambda new, n: (new(3, n), new(3, n), None, new(n), 0.1), slack=16),
    *(Case("cross_entropy", logits, slack=8, options={"reduction": how}) for how in ("mean", "sum", "none")),
    Case(
        "cross_entropy", lambda new, n: (new(n, 5), new.indices(5, n, dtype=np.uint8), "mean", 2), slack=8, large=3001
    ),
    *(Case("cross_entropy_backward", logits, slack=8, options={"reduction": how}) for how in ("mean", "none")),
    Case("gather", lambda new, n: (new(3, 9), new.indices(9, 3, n), 1)),
    Case("gather", lambda new, n: (new(2, 5, n), new.indices(5, 2, 3, n, dtype=np.int16), 1)),
    Case("index_add", summed_rows),
    Case("index_add", lambda new, n: (new.integers(2, 7), new.indices(7, n, dtype=np.uint32), new.integers(2, n), 1)),
    Case("scatter_add", lambda new, n: (new.integers(4, n), new.indices(4, 6, n), new.integers(6, n), 0)),
    Case("scatter_add", lambda new, n: (new.integers(3, 50), new.indices(50, 3, n), new.integers(3, n), -1)),
    *(Case("flip", shaped(2, 3, None), options={"axis": axis}) for axis in (1, 2)),
    *(Case("roll", shaped(2, 3, None), options={"shift": -7, "axis": axis}) for axis in (1, 2)),
    Case("concat", lambda new, n: ([new(2, n, 3), new(2, 0, 3), new(2, 1, 3)], 1)),
    Case("concat", lambda new, n: ([new(n, 2)] * 20, -1), large=3001),
    *(Case(op, shaped(2, 5, None), options={"diagonal": at}) for op in ("triu", "tril") for at in (-2, 3)),
    Case("pad", shaped(2, None), options={"padding": [(1, 0), (40, 3)], "value": 1.5}),
    *(
        Case(
            op,
            shaped(*shape, values="integers" if extra else "special"),
            options={"padding": padding, "mode": mode},
            shortest=7,
            large=large,
        )
        for mode in ("constant", "reflect", "replicate")
        for op, extra in [("pad", 0), ("pad_backward", 1)]
        for inner, padding, large in PADS
        for shape in [[size and size + extra * sum(pair) for size, pair in zip(inner, padding, strict=True)]]
    ),
    Case("write_slice_rotating", lambda new, n: (new(2, 7, n), new(2, 4, n), 13, 1, 5)),
    Case("write_rows", lambda new, n: (new(40, n), new(50, n), new.indices(40, 50)), large=3001),
    Case("add", two, ulps=0.5),
    Case("add", lambda new, n: (new(5, n), new(n)), ulps=0.5),
    Case("add", lambda new, n: (new(n, 1), new(n, 3)), ulps=0.5),
    Case("add", lambda new, n: (new(2, 1, n), new(3, 1)), ulps=0.5),
    Case("mul", two, ulps=0.5),
    Case("mul", lambda new, n: (new(n), 0.1), ulps=0.5),
    Case("mul", lambda new, n: (new(3, 1, 2), new(3, n, 2)), ulps=0.5),
    Case("silu", one, ulps=3),
    Case("silu", special, ulps=3),
    Case("silu_mul", two, ulps=4),
    *(
        Case("cast", lambda new, n: (new.special(n),), ulps=0.5, options={"dtype": to}, dtypes=tuple(DTYPES))
        for to in DTYPES
    ),
    Case("argmax", lambda new, n: (new.special(3, n),), shortest=1, large=300_001),
    Case("argmax", lambda new, n: (new(3, n),), shortest=1, large=300_001),
    Case("argmax", lambda new, n: (new.special(2, 5, n),), options={"axis": 1}),
    Case(
        "argmax",
        lambda new, n: (new.special(n, 3),),
        options={"axis": 0, "nan": "propagate"},
        shortest=1,
        large=100_001,
    ),
    Case("argmax", lambda new, n: (new.special(3, n),), options={"nan": "propagate"}, shortest=1),
    Case("softmax", lambda new, n: (new(3, n, scale=2),), ulps=24, large=70_001),
    Case("softmax", lambda new, n: (new.special(n, 3),), ulps=24, large=3001),
    Case("rms_norm", lambda new, n: (new(3, n),), ulps=8),
    Case("rms_norm", lambda new, n: (new(3, n), new(n)), ulps=8),
    *(Case("rms_norm", lambda new, n, w=w: (new(3, n), new(n, dtype=w)), ulps=8, dtypes=("f32",)) for w in NARROW),
    *(Case("hadamard", lambda new, n, s=s: (new(3, n % 40 * s), new(n % 40 * s), s), slack=16) for s in (32, 64, 128)),
    Case("hadamard", lambda new, n: (new(n, 64),), slack=16),
    Case("rope", lambda new, n: (new(2, 3, 2 * n), new(3, 2 * n), new(3, 2 * n)), slack=4, large=9001),
    Case(
        "rope",
        lambda new, n: (new(2, 3, 2 * n), new(9, 2 * n), new(9, 2 * n), True, new.indices(9, 2, 1)),
        slack=4,
        large=9001,
    ),
    Case("contiguize", lambda new, n: (new(n, 4096)[:, :70].T,), large=301),
    Case("contiguize", lambda new, n: (new(37, n).T,), large=3001),
    Case("contiguize", lambda new, n: (new(n, 70).T,), large=3001),
    Case("contiguize", lambda new, n: (new(2, 5, 3, n).transpose(0, 2, 1, 3),), large=3001),
    Case("contiguize", lambda new, n: (new(3, n)[::-1, ::-1],)),
    Case("contiguize", lambda new, n: (new(3, 2 * n)[:, ::2],)),
    Case("contiguize", lambda new, n: (np.broadcast_to(new(3, 1), (2, 3, n)),)),
    Case("index_select", lambda new, n: (new(7, n), new.indices(7, 2, 5))),
    Case("index_select", lambda new, n: (new(3, 50), new.indices(50, n, dtype=np.uint32), 1)),
    Case("index_select", lambda new, n: (new(70, n), new.indices(70, 9, dtype=np.int8)), packed=0, large=3001),
    Case("write_slice", lambda new, n: (new(4, 5, n + 3), new(2, 3, n), (1, 2, 2))),
    *(
        Case("linear", linear(*sizes), slack=32, packed=packed, large=1201)
        for packed in (None, 1)
        for sizes in [(1, 70, None), (1, None, 150), (7, None, 21), (30, 9, None), (None, 19, 67), (31, None, 19)]
    ),
    *(
        Case("linear", linear(None, 300, 70, weight), slack=32, packed=packed, dtypes=("f32",), large=801)
        for packed in (None, 1)
        for weight in NARROW
    ),
    *(
        Case("linear", linear(3, 40, None), slack=32, options={"activation": name}, large=3001)
        for name in ("relu", "silu", "gelu_tanh", "gelu_erf")
    ),
    *(
        Case("matmul", matmul(*shapes), slack=64, dtypes=(*FLOATS, "i8", "u8"), large=large)
        for *shapes, large in [
            ((1, 56), (56, None), 9001),
            ((16, 70), (70, None), 2001),
            ((31, 40), (40, None), 1201),
            ((None, 40), (40, 70), 1701),
            ((3, None), (None, 270), 1101),
            ((26, None), (None, 17), 40_001),
            ((27, None), (None, 3), 40_001),
            ((None, 150), (150,), 2001),
            ((None,), (None,), 100_001),
            ((2, 6, 3, None), (3, None, 5), 1001),
            ((None, 1, 4, 5), (2, 5, 6), 1001),
        ]
    ),
    Case("fused_linear", lambda new, n: (new(4, 9, 20), new(2, 20, n), new(n)), slack=32, large=3001),
    Case("attention", attention(4, 2, 1, None, 24), slack=32, options=CAUSAL, large=2001),
    Case("attention", attention(2, 1, 3, None, 8), slack=32, options=CAUSAL, large=2001),
    Case("attention", attention(3, 1, None, None, 8), slack=32, options=CAUSAL, large=301),
    Case("attention", attention(1, 1, None, 20, 8), slack=32, options={**CAUSAL, "align": "top_left"}, large=301),
    Case(
        "attention",
        attention(2, 2, 21, None, 5),
        slack=32,
        options=lambda n: {"k_len": n // 2, "scale": 0.3},
        large=601,
    ),
    *(Case("attention", attention(2, 1, sq, 21, None), slack=32, options=CAUSAL, large=301) for sq in (1, 11)),
    *(
        Case("attention", attention(4, 1, None, 100, 16, cache), slack=32, options=CAUSAL, dtypes=("f32",), large=101)
        for cache in NARROW
    ),
    Case("attention", attention(2, 1, 19, None, 8), slack=32, options={"return_lse": True}, large=4001, result=1),
    *(
        Case("attention_backward", with_grad(attention(*sizes)), slack=64, options=CAUSAL, large=large, result=result)
        for result, *sizes, large in [
            (0, 2, 1, 5, None, 8, 2501),
            (1, 2, 2, None, 30, 5, 401),
            (2, 2, 1, 9, 11, None, 201),
        ]
    ),
    *(
        Case(op, scan(*sizes), slack=16, large=large, result=result)
        for op, *sizes, large, results in [
            ("selective_scan", None, 19, 3, 601, [0]),
            ("selective_scan", 3, None, 5, 2001, [0, 1]),
            ("selective_scan", 2, 5, None, 2001, [1]),
            ("ssd_chunk_scan", None, 2, 9, 7, 601, [0, 1]),
            ("ssd_chunk_scan", 19, 1, None, 6, 601, [0]),
            ("ssd_chunk_scan", 19, 1, 5, None, 601, [0, 1]),
        ]
        for result in results
    ),
    Case("causal_conv1d", lambda new, n: (new(2, 3, n), new(3, 4), new(3), "silu", new(2, 3, 3)), slack=8, large=9001),
    Case("causal_conv1d", lambda new, n: (new(2, n, 2), new(n, 3), None, None, new(2, n, 2)), slack=8, large=3001),
    Case("causal_conv1d", lambda new, n: (new(1, 2, 20), new(2, n + 1)), slack=16, large=1501),
    *(
        Case(op, images(*shapes), slack=32, options=options, large=large, shortest=1, packed=packed)
        for op, *shapes, options, large, packed in [
            ("conv2d", (2, 3, 4, None), (7, 3, 3, 2), (7,), {"padding": 1, "activation": "relu"}, 1501, None),
            ("conv2d", (1, 2, None, 19), (5, 2, 3, 3), {"stride": 2, "padding": (2, 1)}, 601, 1),
            ("conv2d", (2, 3, 2, 3), (None, 3, 1, 1), {}, 3001, None),
            ("conv2d", (1, 4, 5, None), (4, 1, 3, 3), {"groups": 4, "padding": 1}, 3001, None),
            ("conv2d", (1, 17, 4, None), (16, 17, 3, 3), (16,), {"padding": 1}, 401, 1),
            ("conv2d", (2, 3, None, 5), (2, 3, 5, 6), {"padding": 1, "layout": "b01f_01io_b01f"}, 1001, None),
            ("conv_transpose2d", (2, 3, 2, None), (3, 4, 3, 4), (4,), {"stride": 2, "padding": 1}, 1001, None),
        ]
    ),
    Case(
        "conv2d_backward_input",
        lambda new, n: (new(2, 3, 2, n + 1), new(3, 2, 2, 2), (2, 2, 3, n + 2)),
        slack=16,
        large=3001,
    ),
    Case(
        "conv2d_backward_weight",
        lambda new, n: (new(3, 2, 3, n + 1), new(3, 5, 3, n + 2), (5, 2, 3, 2), 1, 1),
        slack=64,
        large=2001,
    ),
    Case("max_pool2d", lambda new, n: (new.special(2, 2, 5, n + 1), 3, 2, 1), large=9001),
    Case("max_pool2d_backward", lambda new, n: (new.special(2, 2, 4, 2 * n + 3), new(2, 2, 2, n + 1), 2), large=3001),
    Case("max_pool2d", lambda new, n: (new.special(2, 2, 5, n + 1), (5, n + 1)), large=9001),
    Case("max_pool2d", lambda new, n: (new.special(2, 2, 5, n + 9), (3, 11), (2, 3), (1, 2)), large=9001),
    Case(
        "max_pool2d_backward",
        lambda new, n: (new.special(2, 2, 4, 3 * n + 6), new.integers(2, 2, 2, n + 2), (3, 5), (2, 3), (1, 1)),
        large=3001,
    ),
    Case("paged_attention", paged(1, 16, 8), slack=32, large=3001),
    Case("paged_attention", paged(7, 3, 8), slack=32, options={"window": 50}, large=1001),
    Case("paged_attention", paged(2, 9, None), slack=32, large=101),
    Case("paged_attention", paged(2, 16, 8, 20), slack=32, options=SINKS, large=3001, dtypes=BUT_F64),
    *(
        Case(
            "attention",
            attention(4, 2, *sizes, value_dim=width),
            slack=32,
            options=SINKS | more,
            large=large,
            dtypes=BUT_F64,
            result=result,
        )
        for *sizes, width, more, large, result in [
            (1, None, 24, 7, CAUSAL, 2001, None),
            (3, 21, None, 33, CAUSAL, 301, None),
            (37, 50, 12, None, CAUSAL, 301, None),
            (None, 20, 40, 8, {**CAUSAL, "return_lse": True}, 301, 1),
        ]
    ),
    *(
        Case(
            "attention",
            attention(2, 1, sq, None, 8),
            slack=32,
            options=lambda n: {"k_len": np.int32([n // 3, n]), **CAUSAL},
            large=2001,
        )
        for sq in (1, 21)
    ),
    *(
        Case(
            "top_k",
            shaped(*shape, values=values),
            options=lambda n, k=k, nan=nan: {"k": min(k, n), "nan": nan},
            large=large,
            result=result,
        )
        for result in (0, 1)
        for shape, values, k, nan, large in [
            ((3, None), "special", 5, "skip", 100_001),
            ((3, None), "sparse_nan", 70, "propagate", 100_001),
            ((2, None), "integers", 10**9, "skip", 30_001),
        ]
    ),
    *(
        Case(
            "sample",
            lambda new, n: (new(5, n, scale=3), np.linspace(0, 0.99, 5)),
            options=options,
            shortest=1,
            large=3001,
        )
        for options in [{}, {"temperature": 0}, {"top_k": 7, "temperature": 0.7}, {"top_p": 0.8}, {"min_p": 0.1}]
    ),
    *(
        Case("route", operands, slack=8, options=options, large=3001, result=result)
        for result in (0, 1)
        for operands, options in [
            (lambda new, n: (new(n, 11), 3), {}),
            (lambda new, n: (new(3, n + 2), 2), {"normalise": False}),
            (lambda new, n: (new(n, 24), 4, "sigmoid", new(24, scale=0.1), 4, 2), {"scale": 2.5}),
        ]
    ),
    *(
        Case(op, images(shape), slack=64 if op == "resize" else 16, options=options, shortest=1, large=3001)
        for op, shape, options in [
            ("avg_pool2d", (2, 3, 5, None), {"kernel": 3, "stride": 2, "padding": 1}),
            ("avg_pool2d", (1, 3, None, 9), {"kernel": (2, 3), "padding": 1, "count_include_pad": False}),
            ("adaptive_avg_pool2d", (2, None, 7, 7), {"size": 1}),
            ("adaptive_avg_pool2d", (2, 2, 7, None), {"size": (3, 10)}),
            *(("resize", (1, 3, 6, None), {"size": (9, 37), "mode": mode}) for mode in RESIZING),
            *(
                (
                    "resize",
                    (1, 2, 9, 11),
                    lambda n, mode=mode: {"size": (4, n), "mode": mode, "align_corners": mode != "nearest"},
                )
                for mode in RESIZING
            ),
        ]
    ),
    Case(
        "avg_pool2d_backward",
        lambda new, n: (new(2, 3, 3, n + 1), (2, 3, 5, 2 * n + 1), 3, 2, 1, False),
        slack=16,
        large=3001,
    ),
    Case("adaptive_avg_pool2d_backward", lambda new, n: (new(2, 3, 3, 5), (2, 3, 7, n + 1)), slack=16, large=3001),
    Case(
        "conv1d",
        images((2, 4, None), (6, 2, 3), (6,)),
        slack=32,
        options={"padding": (2, 1), "groups": 2},
        shortest=1,
        large=3001,
    ),
    Case(
        "conv1d",
        images((1, 9, None), (20, 9, 3)),
        slack=32,
        options={"padding": 1, "stride": 2},
        shortest=1,
        large=3001,
        packed=1,
    ),
    *(
        Case(op, channels(shape, *kinds), slack=32, large=large, result=result, shortest=1)
        for shape, large in [((3, 5, None), 30_001), ((9, None), 9001), ((None, 19, 2), 3001)]
        for op, kinds, results in [
            ("batch_norm", ("__call__", "positive", "__call__", "__call__"), [None]),
            ("batch_norm_training", ("__call__", "__call__"), [0, 1, 2]),
            ("batch_norm_backward", ("grad", "__call__", "positive", "__call__"), [0, 1, 2]),
        ]
        for result in results
    ),
    Case("group_norm", lambda new, n: (new(2, 6, n), 2, new(6), new(6)), slack=32, large=30_001),
    Case("group_norm", lambda new, n: (new(2, 3 * n + 9), 3), slack=32, large=30_001),
    *(
        Case(op, images(shape, shape), slack=32, large=9001, result=result)
        for shape in [(5, None), (None, 19)]
        for op, result in [("rms_norm_backward_weight", None), *(("layer_norm_backward_weights", at) for at in (0, 1))]
    ),
    *(
        Case(
            op,
            lambda new, n, make=make, op=op: (
                *[new.integers(4, n)] * (op != "embedding_bag"),
                new.integers(7, n),
                *make(new),
            ),
            ulps=1,
            large=9001,
        )
        for op in ("embedding_bag", "embedding_bag_backward")
        for make in [
            lambda new: (new.indices(7, 4, 4), None, "mean"),
            lambda new: (new.indices(7, 9), np.array([0, 2, 2, 7], np.int32), "max", None, False, 3),
            lambda new: (new.indices(7, 9), np.array([0, 0, 3, 4, 8]), "sum", new.integers(9), True, -1),
        ]
    ),
    Case("embedding_bag", lambda new, n: (new(50, 19), new.indices(50, n, 5)), slack=8, large=9001),
    *(
        Case(
            "scatter_reduce",
            lambda new, n, own=own: (
                new.integers(2, 5, n),
                new.indices(5, *((2, 6, n) if own else [6])),
                new.integers(2, 6, n),
                1,
            ),
            ulps=1,
            options={"reduce": way, "include_self": keeps},
            large=9001,
        )
        for own in (False, True)
        for way, keeps in [("max", False), ("amin", True), ("mean", True), ("mean", False)]
    ),
    Case(
        "scatter_reduce",
        lambda new, n: (new.special(n), new.indices(n, 2 * n), new.special(2 * n), 0, "max"),
        shortest=1,
    ),
    Case(
        "conv3d",
        lambda new, n: (new(2, 4, 5, 4, n + 3), new(6, 2, 2, 3, 3, scale=0.2), new(6), (2, 1, 1), 1, (2, 1, 1), 2),
        slack=32,
        large=601,
    ),
    Case("max_pool3d", lambda new, n: (new(2, 2, 5, 4, n + 2), (3, 2, 3), (2, 1, 2), 1), large=3001),
    Case("avg_pool3d", lambda new, n: (new(2, 2, 5, 4, n + 2), 3, 2, 1, False), slack=16, large=3001),
    *(
        Case(op, lambda new, n, shape=shape: (new(*(size or n for size in shape), scale=3), 1), slack=16, large=9001)
        for op in ("softmax", "log_softmax")
        for shape in [(2, 3, None), (1, None, 11)]
    ),
    Case("embedding_backward", lambda new, n: (new.integers(2, 9, n), new.indices(5, 2, 9), 7, 3), large=9001),
    *(
        Case("gated_delta_rule", delta(*sizes), slack=64, large=large, result=result)
        for result in (0, 1)
        for *sizes, large in [(None, 9, 20, 601), (5, None, 7, 601), (5, 6, None, 601)]
    ),
    *(
        Case("grouped_linear", experts(*sizes), slack=32, packed=packed, large=1201)
        for packed in (None, 1)
        for sizes in [(1, 70, None), (None, 19, 40), (9, None, 21)]
    ),
]


def sampled(op):
    """A case for each named size of each sample, in which that size follows the length."""
    ulps = next((formula.max_ulp for formula in FORMULAS.values() if formula.op is op), None)
    for sample in op.samples:
        for followed in sample.sizes:

            def arguments(dtype, n, sample=sample, followed=followed):
                return sample.arguments(Draw(dtype, n), [n if name == followed else 3 for name in sample.sizes])

            yield Case(
                op.name,
                lambda new, n, arguments=arguments: tuple(arguments(new.dtype, n)[0]),
                ulps=ulps or 0,
                slack=0 if op.exact or ulps else 4 * op.roundoffs,
                options=lambda n, arguments=arguments: arguments("f32", n)[1],
            )


ON_WEIGHTS = {"pack", "quantize", "dequantize", "qmatmul", "nf4_matmul"}  # in test_products and test_quantized
ON_WEIGHTS |= {"lstm", "gru"}  # in test_recurrent
CASES += [case for name in sorted(OPS.keys() - ON_WEIGHTS - {x.op for x in CASES}) for case in sampled(OPS[name])]
