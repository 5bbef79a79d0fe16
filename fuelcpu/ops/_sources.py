"""Other tools' quantised tensors, in our layouts. Each function gives a `Coding` and its parts, and loses nothing."""

import math
from typing import Any

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Shape
from fuelcpu._core.interop import as_array
from fuelcpu._core.weight_formats import Coding
from fuelcpu.ops._quantized import matrix_shape
from fuelcpu.ops._spec import Spec

Parts = tuple[Any, ...]

_WORDS, _SCALES = ("i32", "u32"), ("f32", "f64", "f16", "bf16", "f8e4m3")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def checked(name: str, given: Any, types: Any, shape: Shape | int | None = None) -> Array:
    """`shape` may be a rank."""
    x = as_array(name, np.asarray(given) if isinstance(given, float | int | list | np.generic) else given)
    spec = Spec(name, x.shape, x.dtype)
    spec.tag(types)
    if isinstance(shape, int):
        spec.expect_rank(shape)
    elif shape is not None:
        spec.expect_shape(shape)
    return x


def _sized(name: str, given: Any, types: Any, shape: Shape) -> Array:
    """For a tensor that may be stored flat."""
    if (x := checked(name, given, types)).size != math.prod(shape):
        raise FuelValueError(f"{name} has shape {x.shape}, expected {shape}")
    return x.reshape(shape)


def unpacked(words: Array, bits: int) -> Array:
    """The fields of the last axis as bytes, from the low end."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    fields = np.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
    return fields.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def _paired(codes: Array) -> Array:
    return np.asarray(codes[..., ::2] | codes[..., 1::2] << 4)


def _runs(groups: Array, count: int) -> tuple[Array | None, int, Array]:
    """An order that brings each group's columns together, a block size that then fits all, and each block's group."""
    if not 0 <= groups.min() <= groups.max() < count:
        raise FuelValueError(f"g_idx holds {groups.min()} to {groups.max()}, expected groups from 0 to {count - 1}")
    order = None if (groups[:-1] <= groups[1:]).all() else groups.argsort(kind="stable")
    groups = np.sort(groups)
    size = int(np.gcd.reduce(np.flatnonzero(np.diff(groups)) + 1)) or len(groups)
    return order, size, groups[::size]


def affine(rows: Array, bits: int, k: int, scales: Array, zeros: Any, groups: Any) -> Parts:
    """`rows` has each output's codes end to end. `groups` is their size, or each column's."""
    if k < 1:
        raise FuelValueError("the weight has no columns, expected at least one")
    groups = np.arange(k) // groups if isinstance(groups, int) else checked("g_idx", groups, ("i32", "i64"), (k,))
    order, size, chosen = _runs(groups, scales.shape[1])
    data = np.ascontiguousarray(rows).view(np.uint8)
    if order is not None or bits == 2:
        codes = unpacked(data, bits)[:, :k] if order is None else unpacked(data, bits).take(order, 1)
        data = codes if bits == 8 or k % 2 else _paired(codes)
    elif bits == 4 and k % 2:
        data = unpacked(data, bits)
    width = 8 if bits == 8 or k % 2 else 4
    extras = np.empty((len(scales), len(chosen), 2), np.float32)
    extras[..., 0], extras[..., 1] = scales[:, chosen], 1 << bits - 1 if zeros is None else zeros[:, chosen]
    listed = b"" if order is None else order.astype(np.int32).tobytes()
    return Coding(f"affine{width}", (len(scales), k), size, order=listed), data[:, : k * width // 8], extras


def _group_size(k: int, count: int) -> int:
    """Where the last group is short, sizes are powers of two."""
    size = k // count if count and k % count == 0 else 1 << ((k - 1) // max(count, 1)).bit_length()
    if not size or -(-k // size) != count:
        raise FuelValueError(f"scales has {count} groups, expected a number that divides {k} columns")
    return size


def gptq(qweight: Any, qzeros: Any, scales: Any, g_idx: Any, bits: Any, version: Any) -> Parts:
    bits, version = scalars.one_of("bits", bits, (2, 4, 8)), scalars.one_of("version", version, (1, 2))
    words, scales = checked("qweight", qweight, _WORDS, 2), checked("scales", scales, _SCALES, 2)
    (count, _), n, k, zeros = scales.shape, words.shape[1], len(words) * 32 // bits, None
    checked("scales", scales, _SCALES, (count, n))
    if qzeros is not None:
        fields = unpacked(checked("qzeros", qzeros, _WORDS, (count, -(-n * bits // 32))), bits)[:, :n]
        zeros = (fields + np.uint8(version == 1) & (1 << bits) - 1).T
    return affine(words.T, bits, k, scales.T, zeros, _group_size(k, count) if g_idx is None else g_idx)


def awq(qweight: Any, qzeros: Any, scales: Any) -> Parts:
    def columns(words: Array) -> Array:
        return unpacked(words, 4).reshape(len(words), words.shape[1], 8)[..., _AWQ_PLACES].reshape(len(words), n).T

    words, scales = checked("qweight", qweight, _WORDS, 2), checked("scales", scales, _SCALES, 2)
    k, n, count = len(words), 8 * words.shape[1], len(scales)
    checked("scales", scales, _SCALES, (count, n))
    if not count or k % count or k % 2:
        raise FuelValueError(f"scales has {count} groups, expected a number that divides an even k, which is {k}")
    zeros = None if qzeros is None else columns(checked("qzeros", qzeros, _WORDS, (count, n // 8)))
    return affine(_paired(columns(words)), 4, k, scales.T, zeros, k // count)


def matmul_nbits(b: Any, scales: Any, zero_points: Any, shape: Any, bits: Any, block_size: Any) -> Parts:
    n, k = scalars.sizes("shape", scalars.sequence("shape", shape, 2))
    bits, size = scalars.one_of("bits", bits, (2, 4, 8)), scalars.integer("block_size", block_size, 1)
    if size * bits % 8:
        raise FuelValueError(f"block_size is {size}, expected blocks of whole bytes")
    count, zeros = -(-k // size), None
    rows = _sized("b", b, ["u8"], (n, count * size * bits // 8))
    if zero_points is not None and (zeros := checked("zero_points", zero_points, ("u8", *_SCALES))).dtype == np.uint8:
        zeros = unpacked(_sized("zero_points", zeros, ["u8"], (n, -(-count * bits // 8))), bits)
    elif zeros is not None:
        zeros = _sized("zero_points", zeros, _SCALES, (n, count))
    return affine(rows, bits, k, _sized("scales", scales, _SCALES, (n, count)), zeros, size)


def fp8(weight: Any, scale: Any, block: Any) -> Parts:
    weight, scale = checked("weight", weight, ["f8e4m3"]), checked("scale", scale, ("u8", *_SCALES))
    *experts, n, k = shape = matrix_shape(weight.shape)
    scale = np.ldexp(1.0, scale.astype(np.int32) - 127) if scale.dtype == np.uint8 else scale
    if block is None:
        if scale.shape not in ((*experts, n), (*experts, n, 1)) and scale.size not in (1, math.prod(experts)):
            raise FuelValueError(
                f"scale has shape {scale.shape}, expected one value or one for each row, or else a block"
            )
        by_row = scale.reshape(-1, n if scale.size > math.prod(experts) else 1)
        scales, width = np.broadcast_to(by_row, (math.prod(experts), n)), k
    else:
        height, width = (scalars.integer("block", size, 1) for size in scalars.sequence("block", block, 2))
        checked("scale", scale, _SCALES, (*experts, -(-n // height), -(-k // width)))
        scales = scale.take(np.arange(n) // height, -2)
    return Coding("f8e4m3_blocks", shape, min(width, k)), weight.view(np.uint8), scales.astype(np.float32)


def mxfp4(blocks: Any, scales: Any) -> Parts:
    """GGML's blocks pair element e with e + 16, where these pair neighbours."""
    scales = checked("scales", scales, ["u8"])
    shape = matrix_shape((*scales.shape[:-1], 32 * math.prod(scales.shape[-1:])))
    pairs = checked("blocks", blocks, ["u8"], (*scales.shape, 16)).reshape(-1, 16)
    data = np.empty((len(pairs), 17), np.uint8)
    data[:, 0] = scales.ravel()
    for start in range(0, len(pairs), 1 << 14):
        codes = unpacked(pairs[start : start + (1 << 14)], 4)
        data[start : start + len(codes), 1:] = codes[:, :16] | codes[:, 16:] << 4
    return Coding("mxfp4", shape), data


def nvfp4(packed: Any, scales: Any, divisor: Any) -> Parts:
    """compressed-tensors' layout, whose further factor GGML's blocks have no room for."""
    n, half = (packed := checked("weight_packed", packed, ["u8"], 2)).shape
    scales = checked("weight_scale", scales, _SCALES, (n, -(-half // 8))).astype(np.float32)
    return Coding("e2m1", (n, 2 * half), 16), packed, scales / _sized("weight_global_scale", divisor, ["f32"], ())


def scaled_nvfp4(data: Array, shape: Shape, factors: Any) -> Parts:
    """GGML's blocks, times a factor for the tensor or for each expert."""
    blocks, factors = data.reshape(-1, 36), _sized("its scale", factors, ["f32"], (math.prod(shape[:-2]), 1))
    exponents, fractions = np.divmod(np.where(blocks[:, :4] == 127, 0, blocks[:, :4] & 127).astype(np.int8), 8)
    scales = np.ldexp((fractions + 8 * (exponents > 0)).astype(np.float32), np.maximum(exponents, 1) - 10)
    halves = blocks[:, 4:].reshape(-1, 8)
    codes = _paired(np.concatenate([halves & 15, halves >> 4], 1))
    return Coding("e2m1", shape, 16), codes, scales.reshape(len(factors), -1) * factors


def _host(name: str, x: Any) -> Array:
    return as_array(name, x.cpu() if hasattr(x, "cpu") else x)


def bitsandbytes(packed: Any, state: Any) -> Parts:
    format = scalars.one_of("quant_state.quant_type", getattr(state, "quant_type", None), ["nf4", "fp4"])
    if getattr(state, "packing_format_for_cpu", False):
        raise FuelValueError("bitsandbytes has repacked this weight for its own kernel, expected it as loaded")
    absmax = _host("absmax", state.absmax)
    if state.nested:
        table, scales = (_host("state2", tensor) for tensor in (state.state2.code, state.state2.absmax))
        absmax = table[absmax] * scales.repeat(state.state2.blocksize)[: absmax.size] + np.float32(float(state.offset))
    shape, codes = matrix_shape(state.shape), np.ascontiguousarray(_host("packed", packed)).view(np.uint8)
    # Its blocks run on across rows. Shorter ones that end with each row describe the same values.
    size = math.gcd(state.blocksize, shape[-1])
    absmax = absmax.astype(np.float32).repeat(state.blocksize // size)[: math.prod(shape) // size]
    return Coding(format, shape, size), codes << 4 | codes >> 4, absmax
