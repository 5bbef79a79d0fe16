"""Layers of compressed-tensors, which llm-compressor writes."""

import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._loading.layers import Joiners, Layer, Maker, maker
from fuelcpu._loading.settings import COMMON, Settings, check_choice, get, refuse_unknown, typed
from fuelcpu.ops import _sources

_FILE_SETTINGS = COMMON | {
    "config_groups", "format", "quantization_status", "sparsity_config", "ignore", "kv_cache_scheme", "version",
    "global_compression_ratio", "run_compressed", "use_optimized_inference",
}  # fmt: skip
_GROUP_SETTINGS = {"targets", "weights", "input_activations", "output_activations", "format"}
_WEIGHT_SETTINGS = {
    "num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "actorder", "dynamic", "scale_dtype",
    "zp_dtype", "observer", "observer_kwargs",
}  # fmt: skip
_UNCOMPRESSED_FORMATS = ("dense", "fakequant")
_FORMATS = (
    *_UNCOMPRESSED_FORMATS, "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip
_UNCOMPRESSED_STATUSES = ("initialized", "calibration", "frozen", "decompressed")
_FLOATS = ("f32", "f16", "bf16", "f64")

# A group may be just the name of a preset. These are the presets' settings for weights.
_PRESETS: dict[str, Settings | None] = {
    "UNQUANTIZED": None,
    "W8A8|INT8": {"strategy": "channel"},
    "W4A16_ASYM": {"num_bits": 4, "group_size": 128, "symmetric": False},
    r"W2A\d+": {"num_bits": 2, "group_size": 128},
    r"W4A\d+|W4AFP8": {"num_bits": 4, "group_size": 128},
    "FP8": {"type": "float"},
    "FP8_DYNAMIC": {"type": "float", "strategy": "channel"},
    "FP8_BLOCK": {"type": "float", "block_structure": [128, 128]},
    "MXFP8(A16)?": {"type": "float", "group_size": 32},
    "MXFP4(A16|XFP8)?": {"type": "float", "num_bits": 4, "group_size": 32},
    "NVFP4(A16)?": {"type": "float", "num_bits": 4, "group_size": 16},
    "W8A16": {"group_size": 128},
}
_WHOLE_AXIS = 1 << 62
"""The size of a block that spans its axis."""


class _Scheme(NamedTuple):
    is_float: bool
    bits: int
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    symmetric: bool
    needs_g_idx: bool


def _block(weights: Settings) -> tuple[int, int]:
    strategy = check_choice(weights, "strategy", ("tensor", "channel", "group", "tensor_group", "block"))
    if (sizes := weights.get("block_structure")) is not None or strategy == "block":
        if isinstance(sizes, str) and re.fullmatch("[0-9]{1,9}x[0-9]{1,9}", sizes):
            sizes = [*map(int, sizes.split("x"))]
        height, width = scalars.sequence("block_structure", sizes, 2)
        return scalars.integer("block_structure", height, 1), scalars.integer("block_structure", width, 1)
    size = get(weights, "group_size", int)
    if strategy == "tensor" or (strategy is None and size is None):
        return _WHOLE_AXIS, _WHOLE_AXIS
    return 1, _WHOLE_AXIS if strategy == "channel" or size == -1 else scalars.integer("group_size", size, 1)


def _weights_of(name: str, group: Any) -> Settings | None:
    if isinstance(group, list):
        for pattern, weights in _PRESETS.items():
            if re.fullmatch(pattern, name, re.IGNORECASE):
                return weights
        raise FuelValueError("it is a list of targets, and its name is not that of a supported preset")
    refuse_unknown(typed("it", group, dict), _GROUP_SETTINGS)
    check_choice(group, "format", _FORMATS)
    return get(group, "weights", dict)  # type: ignore[no-any-return]


def _scheme(weights: Settings) -> _Scheme:
    refuse_unknown(weights, _WEIGHT_SETTINGS)
    return _Scheme(
        check_choice(weights, "type", ("int", "float")) == "float",
        scalars.integer("num_bits", get(weights, "num_bits", int, 8), 1, 8),
        _block(weights),
        get(weights, "symmetric", bool, True),
        weights.get("actorder") in ("group", "dynamic", True),
    )


def _matching_scheme(layer: Layer, schemes: list[_Scheme], codes: Array, k: int, counts: tuple[int, ...]) -> _Scheme:
    """Picks the scheme from the config that matches this layer's tensors.

    Blocks at the edges may be partial, so the shapes cannot give the block size. They can only tell the config's groups
    apart.
    """
    n, kind = len(codes), short_name(codes.dtype)
    scalars.one_of(f"the type of {layer.prefix}'s codes", kind, ("i8", "i32", "u8", "f8e4m3"))

    def fits(scheme: _Scheme) -> bool:
        if scheme.is_float != (kind in ("u8", "f8e4m3")):
            return False
        bits = 8 if kind == "i8" else scheme.bits  # Unpacked codes take a byte, however few their bits.
        words = -(-k * bits // (8 * codes.itemsize))
        return words == codes.shape[1] and (-(-n // scheme.block[0]), -(-k // scheme.block[1])) == counts

    fitting = [*filter(fits, schemes)]
    choices = {(8 if kind == "i8" else x.bits, (min(x.block[0], n), min(x.block[1], k))) for x in fitting}
    bits, block = layer.only("choices of type, num_bits and block size", choices)
    symmetric, needs_g_idx = any(x.symmetric for x in fitting), all(x.needs_g_idx for x in fitting)
    return _Scheme(fitting[0].is_float, bits, block, symmetric, needs_g_idx)


def _integers(
    codes: Array, k: int, scales: Array, zeros: Array | None, groups: Array | None, scheme: _Scheme
) -> _sources.Parts:
    bits, (height, width) = scalars.one_of("num_bits", scheme.bits, (2, 4, 8)), scheme.block
    rows, points = np.arange(len(codes)) // height, None
    if zeros is not None and zeros.dtype == np.int32 and codes.dtype == np.int32:
        words = _sources.sized("weight_zero_point", zeros, ["i32"], (-(-len(scales) * bits // 32), scales.shape[1]))
        points = _sources.unpacked(words.T, bits).T[rows]
    elif zeros is not None:
        signed = _sources.sized("weight_zero_point", zeros, ("i8", "i32", "i64", *_FLOATS), scales.shape)
        points = signed.astype(np.float32)[rows] + (1 << bits - 1)
    unsigned = codes if codes.dtype == np.int32 else codes.view(np.uint8) ^ 128
    by_row = _sources.checked("weight_scale", scales, _FLOATS)[rows]
    return _sources.affine(unsigned, bits, k, by_row, points, width if groups is None else groups)


def _floats(layer: Layer, codes: Array, scales: Array, scheme: _Scheme) -> Maker:
    if codes.dtype != np.uint8:
        return maker(_sources.fp8, codes, scales, scheme.block)
    if scales.dtype == np.uint8 and codes.shape[1] % 16 == 0:
        return maker(_sources.mxfp4, codes.reshape(len(codes), -1, 16), scales)
    return maker(_sources.nvfp4, codes, scales, layer.take(".weight_global_scale"))


def _layer(layer: Layer, schemes: list[_Scheme], may_be_uncompressed: bool) -> Maker:
    scales, zeros = layer.take(".weight_scale"), layer.take_optional(".weight_zero_point")
    packed, shape = layer.take_optional(".weight_packed", 2), layer.take_optional(".weight_shape", 1)
    if (groups := layer.take_optional(".weight_g_idx", 1)) is not None and (groups == -1).all():
        groups = None
    codes = layer.take(".weight") if packed is None else packed
    if short_name(codes.dtype) in _FLOATS:
        if not may_be_uncompressed or packed is not None:
            raise FuelValueError(f"{layer.prefix} holds {short_name(codes.dtype)}, and the config says compressed")
        layer.take_optional(".weight_global_scale")
        return codes.view  # The scales were measured, and never applied.
    if codes.ndim != 2 or scales.ndim > 2:
        raise FuelValueError(f"{layer.prefix} has shape {codes.shape} and scales {scales.shape}, expected matrices")
    k = codes.shape[1] * (2 if codes.dtype == np.uint8 else 1)
    if shape is not None:
        n, k = _sources.checked(f"{layer.prefix}.weight_shape", shape, ("i32", "i64"), (2,)).tolist()
        if n != len(codes):
            raise FuelValueError(f"{layer.prefix}.weight_shape gives {n} rows, and its codes have {len(codes)}")
    elif codes.dtype == np.int32:
        raise FuelValueError(f"it lacks {layer.prefix}.weight_shape")
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    scheme = _matching_scheme(layer, schemes, codes, k, scales.shape)
    if zeros is None and not scheme.symmetric:
        raise FuelValueError(f"it lacks {layer.prefix}.weight_zero_point, and symmetric is false")
    if groups is None and scheme.needs_g_idx and scales.shape[1] > 1:
        raise FuelValueError(f"it lacks {layer.prefix}.weight_g_idx, which actorder calls for")
    if not scheme.is_float:
        return maker(_integers, codes, k, scales, zeros, groups, scheme)
    if groups is not None or (zeros is not None and (zeros != 0).any()):
        raise FuelValueError(f"{layer.prefix} has float codes with zero points or a g_idx, which is not supported")
    return _floats(layer, codes, scales, scheme)


def joiners(settings: Settings) -> Joiners:
    if settings.get("transform_config"):
        raise FuelValueError("transform_config holds transforms, which are not supported")
    refuse_unknown(settings, _FILE_SETTINGS)
    with error_prefix("sparsity_config"):
        check_choice(get(settings, "sparsity_config", dict, {}), "format", ["dense"])
    format = check_choice(settings, "format", _FORMATS)
    status = check_choice(settings, "quantization_status", (*_UNCOMPRESSED_STATUSES, "compressed"))
    schemes = []
    for name, group in get(settings, "config_groups", dict, {}).items():
        with error_prefix(f"config_groups[{name!r}]"):
            if (weights := _weights_of(name, group)) is not None:
                schemes.append(_scheme(weights))
    # Early releases also gave compressed files the status "frozen", so each layer's type decides.
    may_be_uncompressed = format in (None, *_UNCOMPRESSED_FORMATS) or status in _UNCOMPRESSED_STATUSES
    return {".weight_scale": partial(_layer, schemes=schemes, may_be_uncompressed=may_be_uncompressed)}
