"""One valid call of each dispatch op, with its expected result. The tests of byte_kernels and dispatch share them."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fuelcpu import ops, reference
from fuelcpu._core.conv_geometry import PBP_LAYOUTS
from fuelcpu._core.dtypes import as_dtype
from fuelcpu._core.routines import ROUTINES, _as_c_value
from fuelcpu._core.weight_formats import GGML_FORMATS
from fuelcpu.ops._formulas import FORMULAS
from fuelcpu.ops._registry import OPS
from fuelcpu.ops._runner import calls_of
from fuelcpu.ops._samples import Draw
from tests.harness import DTYPES
from tests.weights import random_weight


class Sample(NamedTuple):
    inputs: list
    params: dict
    expected: np.ndarray
    target: np.ndarray | None = None  # what an output that is modified in place starts as
    implied: dict = {}  # noqa: RUF012  # the byte kernel's other parameters


ROWS = {"outer_count": 3, "last_dim": 10}
MATRIX, VECTOR = (3, 10), (10,)
SHAPES = {"input_shape": (3, 5, 2), "output_shape": (5, 1)}
AXIS = {"outer": 2, "dim_size": 5, "inner": 3}
PADDING = {"in_shape": (3, 4), "out_shape": (4, 9), "padding": [(1, 0), (2, 3)]}
U32 = np.uint32


def data_dtype(key):
    """The first float of a key, or else its first type."""
    return next((tag for tag in key if tag in DTYPES), key[0])


def result_like(sample, key):
    return np.empty(sample.expected.shape, bool if sample.expected.dtype == bool else as_dtype(key[-1]))


def plain(op, inputs, params=None, *arguments, **options):
    return Sample(inputs, params or {}, getattr(reference, op)(*inputs, *arguments, **options))


def formula(chosen, in_place=False):
    def make(new, key):
        options = {name: chosen.op.samples[0].options[name] for name in chosen.scalar_types}
        params = {"exp" if chosen.scalar_types[name] is int else name: value for name, value in options.items()}
        sample = plain(
            chosen.op.name, [new.positive(3, 10) for _ in range(chosen.inputs)], params, **options, **chosen.options
        )
        return sample._replace(inputs=[], target=sample.inputs[0]) if in_place else sample

    return make


def recorded(routine):
    """For a routine with the plain entry: the call of it that some op's sample makes."""

    def make(new, key):
        for op, sample in [(each, x) for each in OPS.values() for x in each.samples if routine.name in x.keys.split()]:
            operands, options = sample.arguments(Draw(key[0]), [7] * len(sample.sizes))
            ((call, arrays),) = calls_of(partial(getattr(ops, op.name), *operands, **options))
            params = {name: _as_c_value(x) for name, x in call.fields.items() if not name.endswith("dtype")}
            expected = getattr(reference, op.name)(*operands, **options)
            return Sample(
                [x for x in arrays if x is not None], params, expected[0] if type(expected) is tuple else expected
            )
        raise LookupError(f"no op has a sample that runs {routine.name}")

    return make


def wrapped(sample):
    """A kernel's sum of integers has their own type."""
    (x,) = sample.inputs
    return sample._replace(expected=sample.expected.astype(x.dtype)) if sample.expected.dtype.kind in "iu" else sample


def reduction(op):
    return lambda new, key: wrapped(plain(op, [new(3, 5, 2)], {"reduce_dims": [0, 2]}, (0, 2)))._replace(
        implied={"input_shape": (3, 5, 2)}
    )


def row_op(op, shapes, **eps):
    return lambda new, key: plain(op, [new(*shape) for shape in shapes], {**ROWS, **eps}, **eps)


def loss(op):
    params = {"n_rows": 3, "vocab": 10, "reduction_tag": 1, "ignore_index": 4}
    return lambda new, key: plain(op, [new(3, 10), np.int64([9, 4, 0])], params, "sum", 4)


def triangular(op):
    params = {"batch_count": 2, "rows": 3, "cols": 5, "diagonal": 1}
    return lambda new, key: plain(op, [new(2, 3, 5)], params, 1)._replace(implied={"keep_upper": op == "triu"})


def pad(mode, tag):
    def make(new, key):
        fill = new(1)
        sample = plain("pad", [new(3, 4)], {**PADDING, "mode_tag": tag}, PADDING["padding"], mode, fill.item())
        return sample._replace(params=sample.params | ({} if tag else {"fill_bytes": fill.tobytes()}))

    return make


def masked_fill(new, key):
    fill = new(1)
    return plain("masked_fill", [new(30), new.mask(30)], {"fill_bytes": fill.tobytes()}, fill.item())


def concat(new, key):
    inputs, params = [new(2, 3, 4), new(2, 1, 4)], {"outer_count": 2, "input_dim_sizes": [3, 1], "inner_count": 4}
    return Sample(inputs, params, reference.concat(inputs, 1))


def write_slice_rotating(new, key):
    dest, source = new(6, 3), new(3, 2)
    params = {"dest_shape": (6, 3), "axis": 0, "modulus": 5, "ranges": [(70, 73), (1, 3)]}
    expected = reference.contiguize(dest)
    expected[[3, 4, 0], 1:] = reference.contiguize(source)
    return Sample([source, U32([8])], params, expected, dest)


def write_rows(new, key):
    dest, inputs = new(5, 3), [new(3, 3), U32([4, 1, 4])]
    return Sample(inputs, {"dest_rows": 5, "n_indices": 3, "inner_count": 3}, reference.write_rows(dest, *inputs), dest)


def contiguize(new, key):
    return plain("contiguize", [new(3, 10)])


def arg_extreme(op):
    return lambda new, key: plain(op, [new(3, 10, 2)], {"dim": 1}, 1)._replace(implied={"input_shape": (3, 10, 2)})


def write_slice(new, key):
    dest, source = new(4, 5), new(2, 3)
    params = {"dest_shape": (4, 5), "ranges": [(1, 3), (2, 5)]}
    return Sample([source], params, reference.write_slice(dest, source, (1, 2)), dest)


def product(op):
    params = {"lhs_batch_dims": (4,), "rhs_batch_dims": (2,), "m": 3, "n": 7, "k": 5}
    return lambda new, key: plain(
        op, [new(4, 3, 5, scale=0.2), new(2, 5, 7, scale=0.2), new(7)][: len(key) - 1], params
    )


def linear(new, key):
    inputs = [new(3, 10), new(7, 10, dtype=key[1]), new(7)][: len(key) - 1]
    return plain("linear", inputs, {"m": 3, "n": 7, "k": 10, "activation": "relu"}, activation="relu")


def pack(new, key):
    w = new(7, 10)
    return Sample([w], {"n": 7, "k": 10}, reference.contiguize(ops.pack(w)._parts[0]))


def packed_rows(new, key):
    w, rows = new(7, 10), U32([6, 0])
    return Sample([ops.pack(w)._parts[0], rows], {"n": 7, "k": 10, "n_indices": 2}, reference.index_select(w, rows))


def qmatmul(format):
    def make(new, key):
        w, x = random_weight(format, 3, 256), new.integers(2, 256)
        x[:, ::32] = 127  # so that 8 bits hold the activations exactly
        params = {"batch_count": 2, "m": 1, "n": 3, "k": 256, "quant_type": format}
        return Sample(
            [x, w.data.reshape(-1).view(as_dtype(key[1] if len(key) > 1 else "u8"))], params, reference.qmatmul(x, w)
        )

    return make


def weight_conversion(op):
    def make(new, key):
        values, nf4 = new(3, 64, dtype=key[0] if op.endswith("_quantize") or op == "quantize" else "f32"), "nf4" in op
        w = ops.quantize(values, "nf4" if nf4 else "q5_1")
        params = {"n": 3, "k": 64} | ({"block_size": 64} if nf4 else {"quant_type": "Q5_1"})
        scales, panels = [w.absmax] * nf4, ops.pack(w)._parts[0]
        return {
            "quantize": Sample([values, *scales], params, w.data),
            "dequantize": Sample([w.data, *scales], params, reference.dequantize(w)),
            "pack_blocks": Sample([w.data], params, panels),
            "packed_block_rows": Sample([panels, U32([2, 0])], {**params, "n_indices": 2}, w.data[[2, 0]]),
        }[op.removeprefix("nf4_")]

    return make


def int16(op):
    def make(new, key):
        values, x = new(3, 7, dtype=key[0] if op == "quantize" else "f32"), new(2, 7)
        x[:] = np.eye(2, 7, 5)  # A lone value is coded exactly.
        w, sizes = ops.quantize(values, "int16"), {"n": 3, "k": 7}
        if op == "matmul":
            return Sample([x, w.data], {**sizes, "m": 2}, reference.linear(x, w))
        return Sample([values], sizes, w.data) if op == "quantize" else Sample([w.data], sizes, reference.dequantize(w))

    return make


def int8(op):
    def make(new, key):
        values, x = new(3, 6, dtype=key[0] if op == "quantize" else "f32"), new(2, 6)
        x[:] = [[127, -3, 0, 100, 99, 5], [1, 2, 3, 4, -127, -127]]
        w, sizes = ops.quantize(values, "int8"), {"n": 3, "k": 6}
        codes, panels = w.data.view(np.int8), ops.pack(w)._parts[0].view(np.int8)
        if op == "matmul":
            return Sample([x, codes, w.scales], {**sizes, "m": 2}, reference.linear(x, w))
        return {
            "quantize": Sample([values, w.scales], sizes, codes),
            "dequantize": Sample([codes, w.scales], sizes, reference.dequantize(w)),
            "pack": Sample([codes], sizes, panels),
            "rows": Sample([panels, U32([2, 0])], {**sizes, "n_indices": 2}, codes[[2, 0]]),
        }[op]

    return make


def nf4_matmul(new, key):
    w, params = random_weight("nf4", 3, 128), {"batch": 2, "m": 1, "n": 3, "k": 128, "block_size": 64}
    return plain("nf4_matmul", [new(2, 128), w.data, w.absmax], params)


SCORES = {"b": 1, "hq": 4, "hkv": 2, "sq": 3, "d": 8, "softmax_scale": 0.25, "softcap": 2.0}
WINDOWS = {**SCORES, "sk": 9, "causal": False, "window_left": 3, "window_right": 1}


def flash(masked):
    def make(new, key):
        qkv = [new(1, 4, 3, 8), new(1, 2, 9, 8, dtype=key[1]), new(1, 2, 9, 8, dtype=key[1])]
        masks = [new.mask(3, 9) if key[3] == "u8" else new(3, 9)] * masked
        slopes = [new(4)][: len(key) - 4 - masked]
        expected = reference.attention(
            *qkv, 0.25, False, "bottom_right", (3, 1), 2, *(slopes or [None]), *masks, k_len=7
        )
        return Sample(
            qkv + masks + slopes, {**WINDOWS, "k_len": 7} | ({"mask_shape": (3, 9)} if masked else {}), expected
        )

    return make


def flash_backward(which):
    def make(new, key):
        inputs = [new(1, 4, 3, 8), new(1, 2, 9, 8), new(1, 2, 9, 8), new(1, 4, 3, 8), new(4)][: len(key) - 1]
        gradients = reference.attention_backward(*inputs[:4], 0.25, False, "bottom_right", (3, 1), 2, *inputs[4:])
        return Sample(inputs, WINDOWS, gradients["qkv".index(which)], implied={"which": which})

    return make


def paged(new, key):
    caches = [new(5, 4, 2, 8, dtype=key[1]) for _ in "kv"]
    inputs = [new(1, 4, 3, 8), *caches, U32([[4, 1, 99]]), U32([7]), new(4)][: len(key) - 1]
    params = {**SCORES, "block_size": 4, "max_blocks_per_seq": 3, "num_blocks": 5}
    return Sample(inputs, params, reference.paged_attention(*inputs[:5], 0.25, 2, *inputs[5:]))


def bundled(op, inputs, params, *options):
    return Sample(inputs, params, np.concatenate([x.ravel() for x in getattr(reference, op)(*inputs, *options)]))


def selective_scan(new, key):
    inputs = [new(2, 3, 5), new(2, 3, 5), -new.positive(5, 4), new(2, 3, 4), new(2, 3, 4)]
    return bundled(
        "selective_scan", inputs, {"batch": 2, "seqlen": 3, "dim": 5, "dstate": 4, "delta_softplus": True}, True
    )


def ssd_chunk_scan(new, key):
    inputs = [new(1, 6, 2, 5), new.positive(1, 6, 2), -new.positive(2), new(1, 6, 2, 3), new(1, 6, 2, 3)]
    sizes = {"batch": 1, "seqlen": 6, "heads": 2, "head_dim": 5, "state_dim": 3, "chunk_size": 3}
    return bundled("ssd_chunk_scan", inputs, sizes)


def causal_conv1d(new, key):
    inputs = [new(2, 3, 22), new(3, 3), new(3)]
    params = {"batch": 2, "channels": 3, "seq_in": 22, "seq_out": 20, "kernel": 3, "use_silu": True}
    return Sample(inputs, params, reference.causal_conv1d(*inputs, "silu")[:, :, 2:])


SLIDING = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "groups": 2}


def convolution(op, w_shape):
    def make(new, key):
        inputs = [new(2, 4, 5, 7), new(*w_shape), new(6)][: len(key) - 1]
        expected = getattr(reference, op)(*inputs, **SLIDING)
        return Sample(
            inputs, {"x_shape": (2, 4, 5, 7), "w_shape": w_shape, "out_shape": expected.shape, **SLIDING}, expected
        )

    return make


def weight_gradient(new, key):
    shapes = {"x_shape": (2, 4, 5, 7), "w_shape": (6, 2, 3, 2), "out_shape": (2, 6, 3, 5)}
    return plain(
        "conv2d_backward_weight", [new(2, 4, 5, 7), new(2, 6, 3, 5)], shapes | SLIDING, (6, 2, 3, 2), **SLIDING
    )


def winograd_filters(new, key):
    w, points = new(2, 5, 3, 3), np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
    expected = np.einsum("ia,ocab,jb->ijoc", points, reference.contiguize(w), points)
    return Sample([w], {"out_channels": 2, "in_channels": 5}, expected)


def pbp(layout):
    return lambda new, key: plain(
        "conv2d", [new(3, 3, 3, 3), new(3, 3, 3, 3)], {"padding": (1, 2)}, padding=(1, 2), layout=layout
    )


def pooling(op, *shapes):
    return lambda new, key: plain(op, [new(*shape) for shape in shapes], {"x_shape": shapes[0], "kernel": 2}, 2)


def panel_rows(new, key):
    panels, params = new(2, 3, 4), {"n": 7, "k": 3, "width": 4, "n_indices": 2}
    return Sample([panels, U32([6, 1])], params, reference.contiguize(panels[[1, 0], :, [2, 1]]))


def bundle(op):
    """Three lanes of six elements. tests/pool has the arithmetic's own tests."""

    def make(new, key):
        x, given = np.abs(new(3, 6, dtype="f32")) + 1, new(3, 5, dtype="f32")
        walk = {"dtype": "f32", "partition_bytes": 24, "offset": 0, "steps": (1, 0, 0, 0), "nums": (6, 1, 1, 1)}
        memory, one, halves = x.view(np.uint8), {"lanes": 3, "x": walk}, [x[:, ::2], x[:, 1::2]]
        t, (n, mean, scale, a, b) = (x - given[:, :1]) * x * given[:, 1:2], given.T[..., None]
        merged = np.average(x[:, 1::3], 1, x[:, ::3], keepdims=True)
        variance = (x[:, 2::3] + x[:, ::3] * (x[:, 1::3] - merged) ** 2).sum(1) / x[:, ::3].sum(1)
        return {
            "bundle_load": Sample([memory], one, x),
            "bundle_store": Sample([x], one, memory),
            "bn_aggregate": Sample([memory], one, np.c_[merged, variance]),
            "bn_stats": Sample(
                [memory], {**one, "even_count": 3, "odd_count": 3},
                np.column_stack([part for h in halves for part in ([3] * 3, h.mean(1), 3 * h.var(1))]),
            ),
            "bn_gradient_sums": Sample(
                [memory, memory, given[:, :2].T.copy()], {**one, "dy": walk},
                np.stack([x, t * given[:, 1:2], t], 1).sum(2)
            ),
            "bn_backprop": Sample([memory, memory, given], {**one, "dy": walk}, (x * n - ((x - mean) * b + a)) * scale),
        }[op]  # fmt: skip

    return make


SAMPLES = {
    **{routine.name: recorded(routine) for routine in ROUTINES},
    **{name: formula(f) for name, f in FORMULAS.items()},
    "cast": lambda new, key: plain("cast", [new(3, 10, dtype=key[0])], None, key[1]),
    **{
        f"logical_{op}": lambda new, key, op=op: plain(
            f"logical_{op}", [new.mask(3, 10).view("u1") * np.uint8(3) for _ in key[1:]]
        )
        for op in ("and", "or", "xor", "not")
    },
    **{f"{op}_reduce": reduction(op) for op in ("any", "all")},
    "argmax_dim": arg_extreme("argmax"),
    "argmin_dim": arg_extreme("argmin"),
    **{f"{name}_inplace": formula(f, in_place=True) for name, f in FORMULAS.items()},
    "inplace_affine": formula(FORMULAS["affine"], in_place=True),
    "bias_gelu": row_op("bias_gelu", [MATRIX, VECTOR]),
    "arange": lambda new, key: plain("arange", [], {"start": -3, "step": 2}, 30, key[0], -3, 2),
    "where": lambda new, key: plain("where", [new.mask(30), new(30), new(30)]),
    **{f"{op}_reduce": reduction(op) for op in ("sum", "mean", "max", "min")},
    "reduce_sum_to": lambda new, key: plain("sum_to", [new(3, 5, 2)], SHAPES, (5, 1)),
    "reduce_max_to": lambda new, key: plain("max_to", [new(3, 5, 2)], SHAPES, (5, 1)),
    "reduce_max_to_backward": lambda new, key: plain("max_to_backward", [new(3, 5, 2), new(5, 1)], SHAPES),
    "cumsum": lambda new, key: wrapped(plain("cumsum", [new(2, 5, 3)], AXIS, 1)),
    **{f"{op}_last_dim": row_op(op, [MATRIX]) for op in ("softmax", "log_softmax")},
    **{f"{op}_last_dim_backward": row_op(f"{op}_backward", [MATRIX] * 2) for op in ("softmax", "log_softmax")},
    **{f"{op}_last_dim": row_op(op, [MATRIX], eps=0.5) for op in ("rms_norm", "layer_norm")},
    **{f"{op}_last_dim_backward": row_op(f"{op}_backward", [MATRIX] * 2, eps=0.5) for op in ("rms_norm", "layer_norm")},
    "rms_norm": row_op("rms_norm", [MATRIX, VECTOR], eps=0.5),
    "layer_norm": row_op("layer_norm", [MATRIX, VECTOR, VECTOR], eps=0.5),
    "add_layer_norm": row_op("add_layer_norm", [MATRIX, MATRIX, VECTOR, VECTOR], eps=0.5),
    "fused_softmax_cross_entropy": loss("cross_entropy"),
    "fused_softmax_cross_entropy_backward": loss("cross_entropy_backward"),
    "gather": lambda new, key: plain(
        "gather",
        [new(2, 5), U32([[4, 0, 4], [1, 2, 3]])],
        {"source_shape": (2, 5), "output_shape": (2, 3), "dim": 1},
        1,
    ),
    "index_add": lambda new, key: plain(
        "index_add",
        [new(2, 5, 3), U32([4, 4]), new(2, 2, 3)],
        {"outer_count": 2, "base_dim_size": 5, "n_indices": 2, "inner_count": 3},
        1,
    ),
    "scatter_add": lambda new, key: plain(
        "scatter_add",
        [new(2, 5), U32([[4, 4], [0, 1]]), new(2, 2)],
        {"base_shape": (2, 5), "src_shape": (2, 2), "dim": 1},
        1,
    ),
    "flip": lambda new, key: plain("flip", [new(2, 5, 3)], AXIS, 1),
    "roll": lambda new, key: plain("roll", [new(2, 5, 3)], {**AXIS, "shift": -(2**63)}, -(2**63) % 5, 1),
    "concat": concat,
    **{name: triangular(op) for name, op in [("triu", "triu"), ("tril", "tril"), ("triangular", "triu")]},
    "masked_fill": masked_fill,
    **dict.fromkeys(["pad", "pad_const"], pad("constant", 0)),
    "pad_reflect": pad("reflect", 1),
    "pad_replicate": pad("replicate", 2),
    "pad_backward": lambda new, key: plain(
        "pad_backward", [new(4, 9)], {**PADDING, "mode_tag": 1}, PADDING["padding"], "reflect"
    ),
    "write_slice_rotating": write_slice_rotating,
    "write_rows": write_rows,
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
    **{op: product(op) for op in ("matmul", "fused_linear")},
    "linear": linear,
    "pack": pack,
    "qmatmul": qmatmul("q4_k"),
    **{f"qmatmul_{format.spelling}_f32": qmatmul(name) for name, format in GGML_FORMATS.items()},
    "nf4_matmul": nf4_matmul,
    **{f"int16_{op}": int16(op) for op in ("matmul", "quantize", "dequantize")},
    **{f"int8_{op}": int8(op) for op in ("matmul", "quantize", "dequantize", "pack", "rows")},
    **{
        op: weight_conversion(op)
        for op in ("quantize", "dequantize", "pack_blocks", "packed_block_rows", "nf4_quantize", "nf4_dequantize")
    },
    "packed_rows": packed_rows,
    "flash_attn": flash(masked=False),
    "masked_attn": flash(masked=True),
    **{f"flash_attn_backward_{which}": flash_backward(which) for which in "qkv"},
    "paged_attn": paged,
    **{
        op: bundle(op)
        for op in ("bundle_load", "bundle_store", "bn_stats", "bn_aggregate", "bn_gradient_sums", "bn_backprop")
    },
    "panel_rows": panel_rows,
    "conv2d": convolution("conv2d", (6, 2, 3, 2)),
    "conv_transpose2d": convolution("conv_transpose2d", (4, 3, 3, 2)),
    "conv2d_backward_weight": weight_gradient,
    "winograd_filters": winograd_filters,
    **{op: pbp(layout) for op, layout in PBP_LAYOUTS.items()},
    "max_pool2d": pooling("max_pool2d", (1, 2, 4, 6)),
    "max_pool2d_backward": pooling("max_pool2d_backward", (1, 2, 4, 6), (1, 2, 2, 3)),
    "selective_scan": selective_scan,
    "ssd_chunk_scan": ssd_chunk_scan,
    "causal_conv1d": causal_conv1d,
}
