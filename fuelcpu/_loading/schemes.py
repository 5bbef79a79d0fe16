"""Joins the tensors that each quantising tool stores for a layer."""

import json
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from fuelcpu import QuantizedWeight
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelValueError
from fuelcpu._loading.files import Makers
from fuelcpu.ops import _sources

Settings = dict[str, Any]

_OF_ACTIVATIONS = (".input_scale", ".activation_scale", ".input_zero_point", ".input_global_scale", ".input_scale_ub")
_SCALES = ("f32", "f16", "bf16")


class _Layer:
    """The tensors whose names start alike. Those that are asked for leave the checkpoint."""

    def __init__(self, tensors: dict[str, Array], prefix: str) -> None:
        self.tensors, self.prefix = tensors, prefix

    def __getitem__(self, suffix: str) -> Array:
        if (tensor := self.get(suffix)) is None:
            raise FuelValueError(f"it lacks {self.prefix}{suffix}")
        return tensor

    def get(self, suffix: str) -> Array | None:
        return self.tensors.pop(self.prefix + suffix, None)


def _made(convert: Callable[..., Any], *given: Any) -> Callable[[], QuantizedWeight]:
    return lambda: QuantizedWeight._of(*convert(*given))


def _fp8(layer: _Layer, settings: Settings, weight: str, scale: str) -> Any:
    block = settings.get("weight_block_size")
    return _made(_sources.fp8, layer[weight], layer[scale], block)


def _gptq(layer: _Layer, settings: Settings) -> Any:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    version = 1 + (scalars.one_of("checkpoint_format", layout, ("gptq", "gptq_v2")) == "gptq_v2")
    words, zeros, scales, groups = layer[".qweight"], layer.get(".qzeros"), layer[".scales"], layer.get(".g_idx")
    bits = scalars.one_of("bits", settings.get("bits", 4), (2, 4, 8))
    if settings.get("dynamic") and groups is not None and groups.size:
        bits = 32 * len(words) // groups.size  # Layers may differ.
    elif groups is None and isinstance(size := settings.get("group_size"), int) and size > 0:
        groups = np.arange(len(words) * 32 // bits) // size
    return _made(_sources.gptq, words, zeros, scales, groups, bits, version)


def _awq(layer: _Layer, settings: Settings) -> Any:
    scalars.one_of("AWQ's version", str(settings.get("version") or settings.get("format") or "gemm").lower(), ["gemm"])
    scalars.one_of("AWQ's bits", settings.get("bits", settings.get("w_bit", 4)), [4])
    return _made(_sources.awq, layer[".qweight"], layer.get(".qzeros"), layer[".scales"])


def _four_bits(layer: _Layer, settings: Settings, kind: str) -> Any:
    try:
        notes = json.loads(layer[f".weight.quant_state.bitsandbytes__{kind}"].tobytes())
        state = SimpleNamespace(quant_type=kind, shape=notes["shape"], blocksize=notes["blocksize"])
        state.absmax, state.nested = layer[".weight.absmax"], "nested_offset" in notes
        if state.nested:
            inner = {"code": layer[".weight.nested_quant_map"], "absmax": layer[".weight.nested_absmax"]}
            state.offset, state.state2 = (
                notes["nested_offset"],
                SimpleNamespace(**inner, blocksize=notes["nested_blocksize"]),
            )
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise FuelValueError(f"the quant_state of {layer.prefix} is damaged: {error!r}") from None
    layer.get(".weight.quant_map")
    return _made(_sources.bitsandbytes, layer[".weight"], state)


def _eight_bits(layer: _Layer, settings: Settings) -> Any:
    if (order := layer.get(".weight_format")) is not None and order.any():
        raise FuelValueError(f"{layer.prefix} is in one of bitsandbytes' tiled orders, expected rows")
    return partial(QuantizedWeight.from_int8, layer[".weight"], layer[".SCB"].astype(np.float32) / 127)


def _only(what: str, layer: _Layer, choices: set[Any]) -> Any:
    if len(choices) != 1:
        raise FuelValueError(f"quantization_config gives {len(choices)} {what} that fit {layer.prefix}, expected one")
    return choices.pop()


def _block_of(layer: _Layer, schemes: list[Settings], shape: Any, counts: Any) -> tuple[int, int]:
    """A config may have several groups of layers. Edge blocks are partial, so the shapes can only tell them apart."""
    n, k = shape

    def block(scheme: Settings) -> tuple[int, ...]:
        sizes = scheme.get("block_structure") or (
            1 if scheme.get("strategy") != "tensor" else n,
            scheme.get("group_size") or -1,
        )
        return tuple(
            k if int(size) < 1 else int(size) for size in (sizes.split("x") if isinstance(sizes, str) else sizes)
        )

    blocks = {(min(height, n), min(width, k)) for height, width in map(block, schemes)}
    return _only("block sizes", layer, {x for x in blocks if (-(-n // x[0]), -(-k // x[1])) == counts})  # type: ignore[no-any-return]


def _compressed(layer: _Layer, settings: Settings) -> Any:
    schemes = [group["weights"] for group in settings.get("config_groups", {}).values() if group.get("weights")]
    scales, zeros, groups = layer[".weight_scale"], layer.get(".weight_zero_point"), layer.get(".weight_g_idx")
    packed, shape = layer.get(".weight_packed"), layer.get(".weight_shape")
    codes = layer[".weight"] if packed is None else packed
    if codes.ndim != 2 or scales.ndim > 2:
        raise FuelValueError(f"{layer.prefix} has a weight of shape {codes.shape}, expected a matrix")
    if (kind := short_name(codes.dtype)) == "u8":
        if (divisor := layer.get(".weight_global_scale")) is not None:
            return _made(_sources.nvfp4, codes, scales, divisor)
        return lambda: QuantizedWeight.from_mxfp4(codes.reshape(len(codes), -1, 16), scales)
    scales, (n, k) = (
        scales.reshape(-1, 1) if scales.ndim < 2 else scales,
        codes.shape if shape is None else shape.tolist(),
    )
    height, width = _block_of(layer, schemes, (n, k), scales.shape)
    if kind == "f8e4m3":
        return _made(_sources.fp8, codes, scales, (height, width))
    scalars.one_of(f"the type of {layer.prefix}'s codes", kind, ("i8", "i32"))
    fitting = {x["num_bits"] for x in schemes if -(-k * x["num_bits"] // 32) == codes.shape[1]}
    bits = 8 if kind == "i8" else scalars.one_of("num_bits", _only("numbers of bits", layer, fitting), (2, 4, 8))

    def integers() -> Any:
        rows, points = np.arange(n) // height, None
        if zeros is not None and zeros.dtype == np.int32:
            points = _sources.unpacked(zeros.T, bits).T[: len(scales)][rows]
        elif zeros is not None:
            points = zeros.reshape(scales.shape).astype(np.float32)[rows] + (1 << bits - 1)
        unsigned = codes if kind == "i32" else codes.view(np.uint8) ^ 128
        by_column = width if groups is None or (groups == -1).all() else groups
        return _sources.affine(
            unsigned, bits, k, _sources.checked("weight_scale", scales, _SCALES)[rows], points, by_column
        )

    return _made(integers)


_Joiners = dict[str, Callable[..., Any]]
_BITSANDBYTES: _Joiners = {
    **{f".weight.quant_state.bitsandbytes__{kind}": partial(_four_bits, kind=kind) for kind in ("nf4", "fp4")},
    ".SCB": _eight_bits,
}
_FP8: _Joiners = {
    ".weight_scale_inv": partial(_fp8, weight=".weight", scale=".weight_scale_inv"),
    ".weight_scale": partial(_fp8, weight=".weight", scale=".weight_scale"),
    "_scale_inv": partial(_fp8, weight="", scale="_scale_inv"),
}
# For each method, the ending of the name that marks a quantised layer, and what joins its tensors.
_METHODS: dict[str, _Joiners] = {
    "fp8": _FP8,
    "fbgemm_fp8": _FP8,
    "gptq": {".qweight": _gptq},
    "awq": {".qweight": _awq},
    "mxfp4": {"_blocks": lambda layer, _: _made(_sources.mxfp4, layer["_blocks"], layer["_scales"])},
    "bitsandbytes": _BITSANDBYTES,
    "compressed-tensors": {".weight_scale": _compressed},
}


def _method(settings: Any) -> str:
    if not isinstance(settings, dict):
        raise FuelValueError(f"quantization_config is {settings!r}, expected an object")
    early = not settings or settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = scalars.one_of("quant_method", settings.get("quant_method", "bitsandbytes" if early else None), _METHODS)
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise FuelValueError("quantization_config has transforms or a sparse layout, which are not supported")
    return str(method)


def joined(tensors: dict[str, Array], settings: Any) -> Makers:
    """With no settings, as for a lone file, only bitsandbytes' layers can be known. The rest stay as stored."""
    makers: Makers = {}
    for ending, join in _METHODS[_method(settings or {})].items():
        for layer in [_Layer(tensors, name.removesuffix(ending)) for name in tensors if name.endswith(ending)]:
            makers[f"{layer.prefix}.weight"] = join(layer, settings)
            for suffix in _OF_ACTIVATIONS:
                layer.get(suffix)
    for name, tensor in tensors.items():
        if settings is not None and name.endswith((".qweight", ".weight_packed", ".weight_scale", "_scale_inv")):
            raise FuelValueError(f"{name} belongs to a quantised layer, which no quantization_config describes")
        if settings and name.endswith(".weight") and tensor.ndim > 1 and tensor.itemsize == 1:
            raise FuelValueError(f"{name} is quantised, and its scales are missing")
        makers[name] = tensor.view
    return makers
