"""The cases that test_against_reference.py runs on every dtype, instruction set, length and thread count.

A kernel joins with one line: its op, and a function from seeded inputs and a length to its operands.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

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


def attention(heads, kv_heads, queries, keys, head_dim, cache=None):
    def operands(new, length):
        sq, sk, d = (length if size is None else size for size in (queries, keys, head_dim))
        return (new(2, heads, sq, d), new(2, kv_heads, sk, d, dtype=cache), new(2, kv_heads, sk, d, dtype=cache))

    return operands


CAUSAL = {"causal": True}

CASES = [
    Case("add", two, ulps=0.5),
    Case("add", lambda new, n: (new(5, n), new(n)), ulps=0.5),
    Case("add", lambda new, n: (new(n, 1), new(n, 3)), ulps=0.5),
    Case("add", lambda new, n: (new(2, 1, n), new(3, 1)), ulps=0.5),
    Case("mul", two, ulps=0.5),
    Case("mul", lambda new, n: (new(n), 0.1), ulps=0.5),
    Case("mul", lambda new, n: (new(3, 1, 2), new(3, n, 2)), ulps=0.5),
    Case("silu", one, ulps=3),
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
    Case("rope", lambda new, n: (new(2, 3, 2 * n), new(3, 2 * n), new(3, 2 * n)), slack=4, large=9001),
    Case(
        "rope",
        lambda new, n: (new(2, 3, 2 * n), new(9, 2 * n), new(9, 2 * n), True, new.indices(9, 2, 1)),
        slack=4,
        large=9001,
    ),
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
        for name in ("relu", "silu")
    ),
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
]
