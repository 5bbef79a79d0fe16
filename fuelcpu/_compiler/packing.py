"""Chooses the format of a frozen weight, and packs the weight in that format.

`formats_for` lists the candidates from a layer's shape and its place in the model, so it must run before layers are
merged. `packed` then takes the first candidate that suits the weight's values.
"""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import numpy as np

from fuelcpu import PackedWeight, QuantizedWeight, ops
from fuelcpu._core.dtypes import Array, as_dtype
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Shape
from fuelcpu._core.native import lib
from fuelcpu._core.runtime import int16_pays, rounding_pays
from fuelcpu._core.weight_formats import FORMATS, GGML_FORMATS, Coding
from fuelcpu.ops._packed import pack_for_rotation, pack_for_rounding, pack_int16_filters

Use = Literal["layer", "experts", "pointwise", "filters", "recurrent", "table"]
"""How a model uses a weight.

- "layer": a linear layer, `[n, k]`.
- "experts": a stack of layers, `[experts, n, k]`.
- "pointwise": a 1x1 convolution that runs as a linear layer.
- "filters": any other convolution.
- "recurrent": the weight of a recurrent state, whose errors would build up.
- "table": rows that are only looked up.
"""

StoredWeight = PackedWeight | QuantizedWeight | Array
"""Any form in which a weight is kept. A table is not packed, so that its rows stay in order."""

_BY_WIDTH = ("q2_k", "q3_k", "q4_k", "q4_0", "q4_1", "q5_k", "q5_0", "q5_1", "q6_k", "q8_0")
_WIDER = {
    "nf4": "q4_0",
    "mxfp4": "q4_0",
    "iq4_nl": "q4_0",
    "iq4_xs": "q4_0",
    "int8": "q8_0",
    "f8e4m3": "q8_0",
    "q8_1": "q8_0",
}
_LEAST_INPUTS = 16
_LEAST_TABLE_ELEMENTS = 1 << 22
_NF4_BLOCK = 64
_PIECE_ELEMENTS = 1 << 17  # A piece and its copies stay in the L2 cache.
_MOST_ERROR_GROWTH = 1.25


def formats_for(
    precision: str | None,
    use: Use,
    shape: Shape,
    *,
    decides_choice: bool = False,
    is_outer: bool = False,
    is_looked_up: bool = False,
) -> tuple[str, ...]:
    """The formats that a weight may take, narrowest first. An empty tuple means that its values must stay exact.

    `decides_choice` is for a layer whose result is ranked, as a router's is. `is_outer` is for the first or last layer
    of a deep model. `is_looked_up` is for a table of embeddings, or a layer that is tied to one.
    """
    if precision is None or use == "recurrent":
        return ()
    if is_looked_up and precision not in ("bf16", "int16"):  # Nothing averages out the errors of one row.
        precision = "q8_0" if _WIDER.get(precision, precision) == "q8_0" else "q6_k"
    if use == "table":
        is_coded = precision in _BY_WIDTH and math.prod(shape) >= _LEAST_TABLE_ELEMENTS
        return _BY_WIDTH[_BY_WIDTH.index(precision) :] if is_coded else ()
    if precision == "int16" and not int16_pays():
        return ()
    # int16 is the more exact of the two, and the faster unless the CPU has a bf16 dot.
    sixteen_bits = "int16" if precision == "int16" or (int16_pays() and not rounding_pays()) else "bf16"
    if use == "filters":
        return (sixteen_bits,)
    n, k = shape[-2:]
    if k < _LEAST_INPUTS:  # So few inputs are raw coordinates or positions, and the weight is too small to matter.
        return ()
    if precision in ("bf16", "int16") or decides_choice:
        return (sixteen_bits,)
    blocks = () if use == "pointwise" else _BY_WIDTH[_BY_WIDTH.index(_WIDER.get(precision, precision)) :]
    if precision != "int8":
        return (*dict.fromkeys([precision, *blocks]), sixteen_bits) if blocks else (sixteen_bits,)
    # Without a rotation, int8's one scale for a whole row of real activations is too coarse. A small layer would not
    # repay rotating its input.
    if use == "experts" or k % 64 or min(n, k) < 128:
        return (*blocks, sixteen_bits)
    return (sixteen_bits,) if is_outer else ("int8", *blocks, sixteen_bits)


def packed(weight: Array, use: Use, formats: Sequence[str]) -> PackedWeight:
    """Packs the weight in the first of the formats that can hold its values, or exactly if none can."""
    for format in formats if weight.dtype != np.float64 else ():
        if format == "bf16":
            return _in_bf16(weight, use)
        with suppress(FuelValueError):  # The weight is not finite, or is beyond the format's range.
            if format == "int16":
                return _in_int16(weight, use)
            if format == "int8":
                return _rotated(weight)
            if _suits_blocks(weight, format):
                return ops.pack(ops.quantize(weight, format, _NF4_BLOCK))
    return ops.pack(_narrowest_exact(weight) if use in ("layer", "experts") else weight)


def as_table(weight: Array, formats: Sequence[str]) -> QuantizedWeight | Array:
    """Quantises a lookup table in the first of the formats that can hold its values, or copies it if none can."""
    for format in formats if weight.dtype != np.float64 else ():
        with suppress(FuelValueError):
            if _suits_blocks(weight, format):
                return ops.quantize(weight, format)
    return weight.copy()


def is_rotated(coding: Coding) -> bool:
    """Whether the weight was given a Hadamard rotation before it was quantised to int8."""
    return coding.format == "int8" and bool(coding.block_size)


def values_of(weight: StoredWeight, dtype: Any) -> Array:
    """Decodes a weight into a new array, undoing any packing, quantisation and rotation."""
    if isinstance(weight, np.ndarray):
        return weight.copy()
    values: Array = ops.dequantize(weight) if weight.format else weight.unpack()  # type: ignore[union-attr]
    if is_rotated(weight._coding):
        values = ops.mul(ops.hadamard(values, None, weight._coding.block_size), weight._parts[-1])
    return values if values.dtype == as_dtype(dtype) else ops.cast(values, dtype)


def stored(weight: StoredWeight) -> tuple[Any, ...]:
    """A picklable state from which `restored` rebuilds the same weight, on any CPU.

    A `PackedWeight`'s own pickle is not enough, since that holds only the values.
    """
    if not isinstance(weight, PackedWeight):
        return weight, "table", None
    if not is_rotated(weight._coding):
        return weight, weight._coding.rounding, None
    return weight.unpack(), "rotated", (weight._parts[-1], weight._coding.block_size)


def restored(weight: Any, kind: str, rotation: Any) -> StoredWeight:
    if kind == "rotated":
        return pack_for_rotation(weight, *rotation)
    pack = {"to_bf16": pack_for_rounding, "to_int16": pack_int16_filters}.get(kind)
    return pack(weight.unpack()) if pack else weight


def _pieces(shape: Shape) -> Iterator[tuple[Any, ...]]:
    """Indices that cut a weight into groups of consecutive rows, each small enough for the L2 cache."""
    rows = max(_PIECE_ELEMENTS // shape[-1], 1)
    for expert in np.ndindex(shape[:-2]):
        for start in range(0, shape[-2], rows):
            yield *expert, slice(start, start + rows)


def _narrowest_exact(weight: Array) -> Array:
    """Casts an f32 weight to bf16 or f16 if that loses nothing, as when the weight came from a 16-bit checkpoint.

    Products with the narrower weight give the same bits.
    """
    if weight.dtype != np.float32:
        return weight
    first_row: tuple[Any, ...] = (*[0] * (weight.ndim - 2), slice(1))
    bits = weight.view(np.uint32)
    for name, spare_bits in {"bf16": 0xFFFF, "f16": 0x1FFF}.items():
        # Most weights fail this test, which spares the slow import of bf16's dtype.
        if not any(np.bitwise_or.reduce(some, None) & spare_bits for some in (bits[first_row], bits)):
            if name == "bf16":
                return ops.cast(weight, name)
            narrow = np.empty(weight.shape, as_dtype(name))
            if all(
                _has_same_values(weight[at], ops.cast(weight[at], name, out=narrow[at])) for at in _pieces(weight.shape)
            ):
                return narrow
    return weight


def _has_same_values(wide: Array, narrow: Array) -> bool:
    return np.array_equal(wide.view(np.uint32), ops.cast(narrow, "f32").view(np.uint32))


def _block_size(format: str, k: int) -> int:
    """How many values of a row share a scale. fp8 has one scale for all, so each row is judged as a whole."""
    if format in GGML_FORMATS:
        return int(lib.fc_block_size(getattr(lib, f"FC_{format.upper()}")))
    return _NF4_BLOCK if FORMATS[format].has_block_size else k


def _block_magnitudes(rows: Array, size: int) -> Array:
    return ops.cast(ops.max(ops.abs(rows).reshape(-1, size), 1), "f32")


@cache
def _least_magnitude(format: str) -> float:
    """How small a block may be, beside a row of magnitude 1, before its scale underflows and its error grows.

    It is measured, since it depends on how the format codes its scales and on how the quantiser rounds them.
    """
    generator, size = np.random.default_rng(0), _block_size(format, 256)
    blocks = generator.standard_normal((17 * 256 // size, size), np.float32)
    # Magnitudes are spread from 1 to 2, since a power of two would give a scale that needs no rounding.
    factors = (1 + generator.random(len(blocks), np.float32)) / _block_magnitudes(blocks, size)
    sample = (blocks * factors[:, None]).reshape(-1, 256)

    def error_at(magnitude: float) -> float:
        weight = ops.quantize(np.concatenate([sample[:1], sample[1:] * magnitude]), format, _NF4_BLOCK)
        return math.sqrt(np.square(ops.dequantize(weight)[1:] / magnitude - sample[1:]).sum())

    least, most_error = 1.0, error_at(1.0) * _MOST_ERROR_GROWTH
    with suppress(FuelValueError):
        while least > 2.0**-100 and error_at(least / 2) <= most_error:
            least /= 2
    return least


def _suits_blocks(weight: Array, format: str) -> bool:
    """Whether the weight's rows are whole blocks, and no nonzero block is too small for the format's scales."""
    size = _block_size(format, weight.shape[-1])
    if weight.shape[-1] % size:
        return False
    smallest, largest = math.inf, 0.0
    for at in _pieces(weight.shape):
        magnitudes = _block_magnitudes(weight[at], size)
        smallest = min(smallest, float(magnitudes.min(where=magnitudes > 0, initial=math.inf)))
        largest = max(largest, float(magnitudes.max()))
    has_one_scale = not FORMATS[format].encode
    return smallest >= _least_magnitude(format) * (largest if has_one_scale else 1)


def _balance(weight: Array) -> Array:
    """A factor for each input channel. Before both are rotated, x is multiplied by it and the weight divided by it.

    A channel with huge activations tends to have small weights, so the norms of the columns stand in for calibration
    data. Each row counts equally in those norms. Random signs keep the rotation from turning a constant row into one
    outlier.
    """
    k = weight.shape[1]
    sums = np.zeros(k, np.float32)
    with np.errstate(all="ignore"):
        for at in _pieces(weight.shape):
            squares = ops.mul(weight[at], weight[at])
            sums += ops.matmul(1 / np.maximum(ops.sum(squares, 1), 1e-24), squares)
        norms = np.sqrt(sums)
        ratios = np.nan_to_num(norms / np.sort(norms)[(k - 1) // 2], nan=1).clip(1 / 64, 64)
    signs = np.array(random.Random(0).choices([-1, 1], k=k), np.float32)
    return ratios ** (2 / 3) * signs  # type: ignore[no-any-return]


def _rotated(weight: Array) -> PackedWeight:
    """Packs the weight as int8, after balancing its channels and applying a Hadamard rotation."""
    weight = weight if weight.dtype == np.float32 else ops.cast(weight, "f32")
    balance, size = _balance(weight), 64 if weight.shape[1] % 128 else 128
    return pack_for_rotation(ops.quantize(ops.hadamard(weight, 1 / balance, size), "int8"), balance, size)


def _in_int16(weight: Array, use: Use) -> PackedWeight:
    if use != "filters":
        return ops.pack(ops.quantize(weight, "int16"))
    return pack_int16_filters(weight) if weight.dtype == np.float32 else ops.pack(weight)


def _in_bf16(weight: Array, use: Use) -> PackedWeight:
    """Packs the weight for bf16. A convolution reuses its weights, so it gains only if bf16 arithmetic is faster."""
    if weight.dtype != np.float32 or (use in ("filters", "pointwise") and not rounding_pays()):
        return ops.pack(weight)
    return pack_for_rounding(weight if use == "filters" else ops.cast(weight, "bf16"))
