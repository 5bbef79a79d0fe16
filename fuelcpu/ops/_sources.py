"""Converts other tools' quantised tensors to fuelcpu's layouts, without loss.

Each converter returns a `Coding` followed by its arrays, which are the arguments of `QuantizedWeight._of`.
"""

import math
from typing import Any

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Shape
from fuelcpu._core.interop import as_array
from fuelcpu._core.weight_formats import Coding
from fuelcpu.ops import dequantize
from fuelcpu.ops._quantized import QuantizedWeight, matrix_shape
from fuelcpu.ops._spec import Spec

Parts = tuple[Any, ...]

_WORDS, _SCALES = ("i32", "u32"), ("f32", "f64", "f16", "bf16", "f8e4m3")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def checked(name: str, given: Any, types: Any, shape: Shape | int | None = None) -> Array:
    """Converts a tensor to an array, and checks its dtype and its shape. An integer `shape` is a rank."""
    x = as_array(name, np.asarray(given) if isinstance(given, float | int | list | np.generic) else given)
    spec = Spec(name, x.shape, x.dtype)
    spec.tag(types)
    if isinstance(shape, int):
        spec.expect_rank(shape)
    elif shape is not None:
        spec.expect_shape(shape)
    return x


def sized(name: str, given: Any, types: Any, shape: Shape) -> Array:
    """Like `checked`, but reshapes any tensor of the right size, since some are stored flat."""
    if (x := checked(name, given, types)).size != math.prod(shape):
        raise FuelValueError(f"{name} has shape {x.shape}, expected {shape}")
    return x.reshape(shape)


def unpacked(words: Array, bits: int) -> Array:
    """Splits the words of the last axis into fields of `bits` bits, lowest first, and returns a byte for each."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    fields = np.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
    return fields.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def _packed_nibbles(codes: Array) -> Array:
    return np.asarray(codes[..., ::2] | codes[..., 1::2] << 4)


def _sort_groups(groups: Array, count: int) -> tuple[Array | None, int, Array]:
    """Returns a column order that makes each group contiguous, a block size that fits all, and each block's group."""
    if not 0 <= groups.min() <= groups.max() < count:
        raise FuelValueError(f"g_idx holds {groups.min()} to {groups.max()}, expected groups from 0 to {count - 1}")
    if (used := len(np.unique(groups))) != count:
        raise FuelValueError(f"g_idx uses {used} groups, and scales has {count}")
    order = None if (groups[:-1] <= groups[1:]).all() else groups.argsort(kind="stable")
    groups = np.sort(groups)
    size = int(np.gcd.reduce(np.flatnonzero(np.diff(groups)) + 1)) or len(groups)
    return order, size, groups[::size]


def affine(rows: Array, bits: int, k: int, scales: Array, zeros: Any, groups: Any) -> Parts:
    """Builds a weight of integer codes with scales and zero points.

    `rows` has the packed codes of each output. `groups` is the group size, or an array of each column's group.
    """
    if k < 1:
        raise FuelValueError("the weight has no columns, expected at least one")
    chosen: Array | slice
    if isinstance(groups, int):
        order, size, chosen = None, min(groups, k), slice(-(-k // groups))
    else:
        order, size, chosen = _sort_groups(checked("g_idx", groups, ("i32", "i64"), (k,)), scales.shape[1])
    data = np.ascontiguousarray(rows).view(np.uint8)
    if order is not None or bits == 2:
        codes = unpacked(data, bits)[:, :k] if order is None else unpacked(data, bits).take(order, 1)
        data = codes if bits == 8 or k % 2 else _packed_nibbles(codes)
    elif bits == 4 and k % 2:
        data = unpacked(data, bits)
    width = 8 if bits == 8 or k % 2 else 4
    extras = np.empty((len(scales), -(-k // size), 2), np.float32)
    extras[..., 0], extras[..., 1] = scales[:, chosen], 1 << bits - 1 if zeros is None else zeros[:, chosen]
    listed = b"" if order is None else order.astype(np.int32).tobytes()
    return Coding(f"affine{width}", (len(scales), k), size, order=listed), data[:, : k * width // 8], extras


def _group_size(k: int, count: int) -> int:
    """Infers the size of `count` groups over k columns. If the last is short, the size is taken as a power of two."""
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
    return affine(_packed_nibbles(columns(words)), 4, k, scales.T, zeros, k // count)


def matmul_nbits(b: Any, scales: Any, zero_points: Any, shape: Any, bits: Any, block_size: Any) -> Parts:
    n, k = scalars.sizes("shape", scalars.sequence("shape", shape, 2))
    bits, size = scalars.one_of("bits", bits, (2, 4, 8)), scalars.integer("block_size", block_size, 1)
    if size * bits % 8:
        raise FuelValueError(f"block_size is {size}, expected blocks of whole bytes")
    count, zeros = -(-k // size), None
    rows = sized("b", b, ["u8"], (n, count * size * bits // 8))
    if zero_points is not None and (zeros := checked("zero_points", zero_points, ("u8", *_SCALES))).dtype == np.uint8:
        zeros = unpacked(sized("zero_points", zeros, ["u8"], (n, -(-count * bits // 8))), bits)
    elif zeros is not None:
        zeros = sized("zero_points", zeros, _SCALES, (n, count))
    return affine(rows, bits, k, sized("scales", scales, _SCALES, (n, count)), zeros, size)


def fp8(weight: Any, scale: Any, block: Any) -> Parts:
    weight, scale = checked("weight", weight, ["f8e4m3"]), checked("scale", scale, ("u8", *_SCALES))
    *experts, n, k = shape = matrix_shape(weight.shape)
    if not weight.size:
        raise FuelValueError(f"weight has shape {shape}, expected at least one value")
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
    """Repacks MXFP4 into GGML's blocks, where a byte holds elements e and e + 16 instead of two neighbours."""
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
    """Converts compressed-tensors' NVFP4 to "e2m1", since GGML's NVFP4 blocks have no room for its global scale."""
    n, half = (packed := checked("weight_packed", packed, ["u8"], 2)).shape
    scales = checked("weight_scale", scales, _SCALES, (n, -(-half // 8))).astype(np.float32)
    return Coding("e2m1", (n, 2 * half), 16), packed, scales / sized("weight_global_scale", divisor, ["f32"], ())


def scaled_nvfp4(data: Array, shape: Shape, factors: Any) -> Parts:
    """Converts GGML's NVFP4 blocks to "e2m1", and multiplies in a factor for the tensor or for each expert."""
    blocks, factors = data.reshape(-1, 36), sized("its scale", factors, ["f32"], (math.prod(shape[:-2]), 1))
    exponents, fractions = np.divmod(np.where(blocks[:, :4] == 127, 0, blocks[:, :4] & 127).astype(np.int8), 8)
    scales = np.ldexp((fractions + 8 * (exponents > 0)).astype(np.float32), np.maximum(exponents, 1) - 10)
    halves = blocks[:, 4:].reshape(-1, 8)
    codes = _packed_nibbles(np.concatenate([halves & 15, halves >> 4], 1))
    return Coding("e2m1", shape, 16), codes, scales.reshape(len(factors), -1) * factors


def _sized_on_cpu(name: str, x: Any, types: Any, shape: Shape) -> Array:
    return sized(name, x.cpu() if hasattr(x, "cpu") else x, types, shape)


def _absmax(state: Any, blocks: int) -> Array:
    """Returns bitsandbytes' scale for each block. Nested scales are themselves quantised, in blocks of their own."""
    if not state.nested:
        return _sized_on_cpu("absmax", state.absmax, _SCALES, (blocks,))
    size = scalars.integer("nested_blocksize", state.state2.blocksize, 1)
    codes = _sized_on_cpu("absmax", state.absmax, ["u8"], (blocks,))
    table = _sized_on_cpu("nested_quant_map", state.state2.code, _SCALES, (256,))
    scales = _sized_on_cpu("nested_absmax", state.state2.absmax, _SCALES, (-(-blocks // size),))
    offset = np.float32(scalars.real("nested_offset", state.offset))
    return np.asarray(table[codes] * scales[np.arange(blocks) // size] + offset)


def _check_levels(format: str, stored: Any) -> None:
    """Checks a stored table against the 16 values built into the kernels. It may have been rounded to bf16."""
    every_code = QuantizedWeight._of(
        Coding(format, (1, 16), 16), _packed_nibbles(np.arange(16, dtype="u1")), np.ones(1, "f4")
    )
    if not np.allclose(
        _sized_on_cpu("quant_map", stored, _SCALES, (16,)).astype(np.float32), dequantize(every_code), 2**-7
    ):
        raise FuelValueError(f"quant_map holds other values than those of {format}")


def bitsandbytes(packed: Any, state: Any) -> Parts:
    format = scalars.one_of("quant_state.quant_type", getattr(state, "quant_type", None), ["nf4", "fp4"])
    if getattr(state, "packing_format_for_cpu", False):
        raise FuelValueError("bitsandbytes has repacked this weight for its own kernel, expected it as loaded")
    if getattr(state, "code", None) is not None:
        _check_levels(format, state.code)
    shape, block_size = matrix_shape(state.shape), scalars.integer("blocksize", state.blocksize, 1)
    stored = as_array("packed", packed.cpu() if hasattr(packed, "cpu") else packed)
    codes, count = np.ascontiguousarray(stored).view(np.uint8), math.prod(shape)
    if not count or codes.size != -(-count // 2):
        raise FuelValueError(f"packed holds {codes.size} bytes, which does not fit the shape {shape}")
    # bitsandbytes' blocks may span rows. Splitting them into shorter ones that do not keeps the same values.
    size = math.gcd(block_size, shape[-1])
    absmax = _absmax(state, -(-count // block_size)).astype(np.float32)[np.arange(0, count, size) // block_size]
    return Coding(format, shape, size), codes << 4 | codes >> 4, absmax
