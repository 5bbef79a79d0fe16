"""One valid call of each dispatch op, with its expected result. The tests of byte_kernels and dispatch share them."""

from typing import NamedTuple

import numpy as np

from fuelcpu import ops, reference
from fuelcpu._dtypes import as_dtype
from fuelcpu._kernel_list import FORMULAS
from tests.harness import DTYPES


class Sample(NamedTuple):
    inputs: list
    params: dict
    expected: np.ndarray
    target: np.ndarray | None = None  # what an output that is modified in place starts as
    implied: dict = {}  # noqa: RUF012  # the byte kernel's other parameters


ROWS = {"outer_count": 3, "last_dim": 10}
U32 = np.uint32


def data_dtype(key):
    """The first float of a key, or for a key of integers its output's type."""
    return next((tag for tag in key if tag in DTYPES), key[-1])


def result_like(sample, key):
    return np.empty(sample.expected.shape, as_dtype(key[-1]))


def plain(op, inputs, params=None, *arguments, **options):
    return Sample(inputs, params or {}, getattr(reference, op)(*inputs, *arguments, **options))


def formula(name, inputs):
    return lambda new, key: plain(name, [new.positive(3, 10) for _ in range(inputs)])


def contiguize(new, key):
    return plain("contiguize", [new(3, 10)])


def arg_extreme(op):
    return lambda new, key: plain(op, [new(3, 10, 2)], {"dim": 1}, 1)._replace(implied={"input_shape": (3, 10, 2)})


def write_slice(new, key):
    dest, source = new(4, 5), new(2, 3)
    params = {"dest_shape": (4, 5), "ranges": [(1, 3), (2, 5)]}
    return Sample([source], params, reference.write_slice(dest, source, (1, 2)), dest)


def linear(new, key):
    inputs = [new(3, 10), new(7, 10, dtype=key[1]), new(7)][: len(key) - 1]
    return plain("linear", inputs, {"m": 3, "n": 7, "k": 10, "activation": "relu"}, activation="relu")


def pack(new, key):
    w = new(7, 10)
    return Sample([w], {"n": 7, "k": 10}, reference.contiguize(ops.pack(w)._panels))


def packed_rows(new, key):
    w, rows = new(7, 10), U32([6, 0])
    return Sample([ops.pack(w)._panels, rows], {"n": 7, "k": 10, "n_indices": 2}, reference.index_select(w, rows))


def attention(new, key):
    sizes = {"b": 1, "hq": 4, "hkv": 2, "sq": 3, "sk": 9, "d": 8, "k_len": 7, "softmax_scale": 0.25, "causal": True}
    inputs = [new(1, 4, 3, 8), new(1, 2, 9, 8, dtype=key[1]), new(1, 2, 9, 8, dtype=key[1])]
    return plain("attention", inputs, sizes, 0.25, True, k_len=7)


SAMPLES = {
    **{f.name: formula(f.name, f.inputs) for f in FORMULAS},
    "cast": lambda new, key: plain("cast", [new(3, 10)], None, key[1]),
    "argmax_dim": arg_extreme("argmax"),
    "softmax_last_dim": lambda new, key: plain("softmax", [new(3, 10)], ROWS),
    "rms_norm_last_dim": lambda new, key: plain("rms_norm", [new(3, 10)], {**ROWS, "eps": 0.5}, eps=0.5),
    "rms_norm": lambda new, key: plain("rms_norm", [new(3, 10), new(10)], {**ROWS, "eps": 0.5}, eps=0.5),
    "rope": lambda new, key: plain(
        "rope", [new(2, 3, 4), new(3, 4), new(3, 4)], {"outer_count": 2, "seq": 3, "head_dim": 4}
    ),
    "contiguize": contiguize,
    "write_slice": write_slice,
    "index_select": lambda new, key: plain(
        "index_select",
        [new(2, 5, 3), U32([4, 0, 4, 1])],
        {"outer_count": 2, "source_dim_size": 5, "n_indices": 4, "inner_count": 3},
        1,
    ),
    "linear": linear,
    "pack": pack,
    "packed_rows": packed_rows,
    "attention": attention,
}
