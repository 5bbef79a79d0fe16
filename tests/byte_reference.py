"""What each byte kernel should give for any parameters, in terms of `fuelcpu.reference`.

A function takes the parameters as `p`, and then the input buffers as flat arrays.
"""

from types import SimpleNamespace

import numpy as np

from fuelcpu import QuantizedWeight
from fuelcpu import reference as ref
from fuelcpu._core.weight_formats import GGML_FORMATS
from fuelcpu.ops._formulas import FORMULAS

PAD_MODES = ("constant", "reflect", "replicate")


def formula(name):
    op, options = getattr(ref, FORMULAS[name].op.name), FORMULAS[name].options
    return lambda p, *inputs: op(*inputs, *(x for key, x in vars(p).items() if key != "name"), **options)


def rows(op):
    def compute(p, *inputs):
        eps = {"eps": p.eps} if hasattr(p, "eps") else {}
        return op(*(x.reshape(p.outer_count, p.last_dim) for x in inputs), **eps)

    return compute


def reduction(op):
    return lambda p, x: op(x.reshape(p.input_shape), tuple(p.reduce_dims))


def loss(op):
    return lambda p, logits, targets: op(
        logits.reshape(p.n_rows, p.vocab), targets, ("mean", "sum", "none")[p.reduction_tag], p.ignore_index
    )


def product(p, lhs, rhs, *bias):
    operands = lhs.reshape(*p.lhs_batch_dims, p.m, p.k), rhs.reshape(*p.rhs_batch_dims, p.k, p.n)
    return ref.fused_linear(*operands, *bias) if bias else ref.matmul(*operands)


def qmatmul(p, x, blocks):
    (format,) = (x.name for x in GGML_FORMATS.values() if p.name == f"qmatmul_{x.spelling}_f32")
    return ref.qmatmul(x.reshape(p.batch_count * p.m, p.k), QuantizedWeight.from_ggml(blocks, format, (p.n, p.k)))


def attention_operands(p, q, k, v, *grad):
    queries, keys = (p.b, p.hq, p.sq, p.d), (p.b, p.hkv, p.sk, p.d)
    arrays = q.reshape(queries), k.reshape(keys), v.reshape(keys), *(x.reshape(queries) for x in grad)
    # With more queries than keys, the first query is at position 0.
    align = "bottom_right" if p.sq <= getattr(p, "k_len", p.sk) else "top_left"
    return *arrays, p.softmax_scale, p.causal, align, (p.window_left, p.window_right), p.softcap


def paged(p, q, k, v, table, lengths, slopes):
    cache = p.num_blocks, p.block_size, p.hkv, p.d
    operands = q.reshape(p.b, p.hq, p.sq, p.d), k.reshape(cache), v.reshape(cache)
    table = table.reshape(p.b, p.max_blocks_per_seq)
    return ref.paged_attention(*operands, table, lengths, p.softmax_scale, p.softcap, slopes)


def conv2d(p, x, w, bias):
    return ref.conv2d(x.reshape(p.x_shape), w.reshape(p.w_shape), bias, p.stride, p.padding, p.dilation, p.groups)


def conv_transpose2d(p, x, w, bias):
    axes = zip(p.out_shape[2:], p.x_shape[2:], p.w_shape[2:], p.stride, p.padding, p.dilation, strict=True)
    extra = [out - ((size - 1) * step - 2 * pad + gap * (taps - 1) + 1) for out, size, taps, step, pad, gap in axes]
    operands = x.reshape(p.x_shape), w.reshape(p.w_shape), bias
    return ref.conv_transpose2d(*operands, p.stride, p.padding, extra, p.dilation, p.groups)


def scan(op, inputs, shapes, *options):
    results = op(*(x.reshape(shape) for x, shape in zip(inputs, shapes, strict=True)), *options)
    return np.concatenate([x.ravel() for x in results])


def selective_scan(p, *inputs):
    steps, states = (p.batch, p.seqlen, p.dim), (p.batch, p.seqlen, p.dstate)
    return scan(ref.selective_scan, inputs, [steps, steps, (p.dim, p.dstate), states, states], p.delta_softplus)


def ssd_chunk_scan(p, *inputs):
    steps = p.batch, p.seqlen, p.heads
    return scan(ref.ssd_chunk_scan, inputs, [(*steps, p.head_dim), steps, p.heads, *[(*steps, p.state_dim)] * 2])


def causal_conv1d(p, x, w, bias):
    x, w = x.reshape(p.batch, p.channels, p.seq_in), w.reshape(p.channels, p.kernel)
    return ref.causal_conv1d(x, w, bias, "silu" if p.use_silu else None)[:, :, p.kernel - 1 :]


def index_add(p, base, indices, src):
    base = base.reshape(p.outer_count, p.base_dim_size, p.inner_count)
    return ref.index_add(base, indices, src.reshape(p.outer_count, p.n_indices, p.inner_count), 1)


ARITHMETIC = {
    **{name + suffix: formula(name) for name in FORMULAS for suffix in ("", "_inplace") if "bias" not in name},
    **{f"{op}_reduce": reduction(getattr(ref, op)) for op in ("sum", "mean", "max", "min")},
    **{
        f"{op}_last_dim{suffix}": rows(getattr(ref, op + suffix))
        for op in ("softmax", "log_softmax", "rms_norm", "layer_norm")
        for suffix in ("", "_backward")
    },
    "inplace_affine": formula("affine"),
    "cast": lambda p, x: ref.cast(x, p.name.partition("_to_")[2]),
    "where": lambda p, *inputs: ref.where(*inputs),
    "reduce_sum_to": lambda p, x: ref.sum_to(x.reshape(p.input_shape), p.output_shape),
    "reduce_max_to": lambda p, x: ref.max_to(x.reshape(p.input_shape), p.output_shape),
    "reduce_max_to_backward": lambda p, x, up: ref.max_to_backward(
        x.reshape(p.input_shape), up.reshape(p.output_shape)
    ),
    "argmax_dim": lambda p, x: ref.argmax(x.reshape(p.input_shape), p.dim),
    "argmin_dim": lambda p, x: ref.argmin(x.reshape(p.input_shape), p.dim),
    "cumsum": lambda p, x: ref.cumsum(x.reshape(p.outer, p.dim_size, p.inner), 1),
    "fused_softmax_cross_entropy": loss(ref.cross_entropy),
    "fused_softmax_cross_entropy_backward": loss(ref.cross_entropy_backward),
    "rope": lambda p, x, *tables: ref.rope(
        x.reshape(p.outer_count, p.seq, p.head_dim), *(table.reshape(p.seq, p.head_dim) for table in tables)
    ),
    "index_add": index_add,
    "scatter_add": lambda p, base, indices, src: ref.scatter_add(
        base.reshape(p.base_shape), indices.reshape(p.src_shape), src.reshape(p.src_shape), p.dim
    ),
    "pad_backward": lambda p, grad: ref.pad_backward(grad.reshape(p.out_shape), p.padding, PAD_MODES[p.mode_tag]),
    "matmul": product,
    "fused_linear": product,
    "qmatmul": qmatmul,
    "nf4_matmul": lambda p, x, codes, absmax: ref.nf4_matmul(
        x.reshape(p.batch * p.m, p.k), codes.reshape(p.n, p.k // 2), absmax.reshape(p.n, -1), p.block_size
    ),
    "flash_attn": lambda p, *x: ref.attention(*attention_operands(p, *x[:3]), x[3], k_len=p.k_len),
    "flash_attn_backward_q": lambda p, *x: ref.attention_backward(*attention_operands(p, *x[:4]), x[4])[
        "qkv".index(p.which)
    ],
    "paged_attn": paged,
    "conv2d": conv2d,
    "conv_transpose2d": conv_transpose2d,
    "selective_scan": selective_scan,
    "ssd_chunk_scan": ssd_chunk_scan,
    "causal_conv1d": causal_conv1d,
}


def pad(mode):
    return lambda p, x: ref.pad(x.reshape(p.in_shape), p.padding, mode, getattr(p, "fill_bytes", 0))


def widths(p):
    return [end - start for start, end in p.ranges]


def write_slice_rotating(p, source, position, dest):
    starts = [0 if axis == p.axis else start for axis, (start, _) in enumerate(p.ranges)]
    places = [np.arange(start, start + width) for start, width in zip(starts, widths(p), strict=True)]
    places[p.axis] = (places[p.axis] + int(position[0])) % p.modulus
    dest = dest.reshape(p.dest_shape).copy()
    dest[np.ix_(*places)] = source.reshape(widths(p))
    return dest


MOVES = {
    "index_select": lambda p, x, at: ref.index_select(
        x.reshape(p.outer_count, p.source_dim_size, p.inner_count), at, 1
    ),
    "gather": lambda p, x, at: ref.gather(x.reshape(p.source_shape), at.reshape(p.output_shape), p.dim),
    "concat": lambda p, *parts: ref.concat(
        [x.reshape(p.outer_count, size, p.inner_count) for x, size in zip(parts, p.input_dim_sizes, strict=True)], 1
    ),
    "flip": lambda p, x: ref.flip(x.reshape(p.outer, p.dim_size, p.inner), 1),
    "roll": lambda p, x: ref.roll(x.reshape(p.outer, p.dim_size, p.inner), p.shift % p.dim_size, 1),
    "triangular": lambda p, x: (ref.triu if p.keep_upper else ref.tril)(
        x.reshape(p.batch_count, p.rows, p.cols), p.diagonal
    ),
    "masked_fill": lambda p, x, mask: ref.masked_fill(x, mask, p.fill_bytes),
    "pad_const": pad("constant"),
    "pad_reflect": pad("reflect"),
    "pad_replicate": pad("replicate"),
    "write_slice": lambda p, source, dest: ref.write_slice(
        dest.reshape(p.dest_shape), source.reshape(widths(p)), [start for start, _ in p.ranges]
    ),
    "write_slice_rotating": write_slice_rotating,
}


def moved(op, params, inputs, are_elements):
    """Elements may have any size, so the reference moves their numbers. Number 0 is an element of zeros."""
    size = params.get("dtype_size", 4)
    elements = [np.zeros((1, size), np.uint8)]

    def numbered(data):
        first = sum(map(len, elements))
        elements.append(np.frombuffer(data, np.uint8).reshape(-1, size))
        return np.arange(first, first + len(elements[-1]), dtype=np.float64)

    fill = {"fill_bytes": numbered(params["fill_bytes"]).item()} if "fill_bytes" in params else {}
    inputs = [numbered(x) if element else x for x, element in zip(inputs, are_elements, strict=True)]
    numbers = MOVES[op](SimpleNamespace(**params | fill), *inputs)
    return np.concatenate(elements)[numbers.astype(np.int64)].ravel()
