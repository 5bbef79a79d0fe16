"""Joins the tensors that each quantising tool stores for a layer, and refuses codes that nothing describes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._loading import bitsandbytes, compressed_tensors, gptq_awq
from fuelcpu._loading.files import Makers
from fuelcpu._loading.layers import Joiners, Layer, Maker, maker
from fuelcpu._loading.settings import COMMON, Settings, check_choice, refuse_unknown, typed
from fuelcpu.ops import _sources

_ACTIVATION_SUFFIXES = (
    ".input_scale",
    ".activation_scale",
    ".input_zero_point",
    ".input_global_scale",
    ".input_scale_ub",
)
# What a layer may hold that does not change its weight: its bias, and scales of its results, as for a KV cache.
_NON_WEIGHT_TENSORS = (
    "bias",
    "output_scale",
    "output_zero_point",
    "output_global_scale",
    "k_scale",
    "v_scale",
    "q_scale",
)
_QUANTISED_LAYER_SUFFIXES = (".qweight", ".qzeros", ".weight_packed", ".weight_scale", "_scale_inv", ".weight.absmax")
_FP8_SETTINGS = COMMON | {
    "weight_block_size", "fmt", "scale_fmt", "expert_dtype", "activation_scheme", "activation_scale_ub",
    "kv_cache_scheme", "weight_per_tensor", "act_per_tensor",
}  # fmt: skip


def _fp8(settings: Settings) -> Joiners:
    def join(layer: Layer, weight: str, scale: str) -> Maker:
        return maker(_sources.fp8, layer.take(weight), layer.take(scale), settings.get("weight_block_size"))

    refuse_unknown(settings, _FP8_SETTINGS)
    check_choice(settings, "fmt", ["e4m3"])
    check_choice(settings, "scale_fmt", ("float", "ue8m0"))
    check_choice(settings, "expert_dtype", ["fp8"])
    weights = {".weight_scale_inv": ".weight", ".weight_scale": ".weight", "_scale_inv": ""}
    return {scale: partial(join, weight=weight, scale=scale) for scale, weight in weights.items()}


def _mxfp4(settings: Settings) -> Joiners:
    refuse_unknown(settings, COMMON)
    return {"_blocks": lambda layer: maker(_sources.mxfp4, layer.take("_blocks"), layer.take("_scales"))}


_METHODS: dict[str, Callable[[Settings], Joiners]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "gptq": gptq_awq.gptq,
    "awq": gptq_awq.awq,
    "mxfp4": _mxfp4,
    "bitsandbytes": bitsandbytes.joiners,
    "compressed-tensors": compressed_tensors.joiners,
}


def _joiners(settings: Any) -> Joiners:
    with error_prefix("quantization_config"):
        typed("it", settings, dict)
        # Before there were other methods, transformers did not name bitsandbytes.
        unnamed = not settings or settings.get("load_in_4bit") or settings.get("load_in_8bit")
        method = settings.get("quant_method", "bitsandbytes" if unnamed else None)
        return _METHODS[scalars.one_of("quant_method", method, _METHODS)](settings)


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _refuse_strays(names: Iterable[str], layers: set[str]) -> None:
    """Raises if a joined layer has an unknown tensor left, since that may be a further scale or a rotation."""
    for name in names:
        for layer in layers.intersection(_parents(name)):
            if name.removeprefix(f"{layer}.") not in _NON_WEIGHT_TENSORS:
                raise FuelValueError(f"{name} is part of a quantised layer, and its method has no such tensor")


def _refuse_codes(tensors: dict[str, Array], has_settings: bool) -> None:
    """Raises if a tensor that was not joined looks like quantised codes, which a user would mistake for values."""
    parts = [name.rpartition(".") for name in tensors]
    scaled = {layer for layer, _, last in parts if layer and "scale" in last and last not in _NON_WEIGHT_TENSORS}
    for (name, x), (layer, _, last) in zip(tensors.items(), parts, strict=True):
        is_integer, is_fp8 = x.dtype.kind in "iu" and x.itemsize <= 4, short_name(x.dtype).startswith("f8")
        if name.endswith(_QUANTISED_LAYER_SUFFIXES) or (name.endswith("_blocks") and x.dtype == np.uint8):
            raise FuelValueError(f"{name} belongs to a quantised layer, which no quantization_config describes")
        if (is_integer or is_fp8) and x.ndim in (2, 3) and layer in scaled:
            raise FuelValueError(f"{name} holds codes with scales, which no quantization_config describes")
        if last == "weight" and x.ndim > 1 and (is_integer or (is_fp8 and has_settings)):
            raise FuelValueError(f"{name} is quantised, and its scales are missing")


def joined(tensors: dict[str, Array], settings: Any) -> Makers:
    """Returns a function that makes each entry of the checkpoint, with each quantised layer joined into one.

    `settings` is None for a single file. Only bitsandbytes' layers can then be recognised, and the rest stay as stored.
    """
    makers: Makers = {}
    for ending, join in _joiners({} if settings is None else settings).items():
        for layer in [Layer(tensors, name.removesuffix(ending)) for name in tensors if name.endswith(ending)]:
            makers[f"{layer.prefix}.weight"] = join(layer)
            for suffix in _ACTIVATION_SUFFIXES:
                layer.take_optional(suffix)
    _refuse_strays(tensors, {name.removesuffix(".weight") for name in makers})
    if settings is not None:
        _refuse_codes(tensors, bool(settings))
    return makers | {name: tensor.view for name, tensor in tensors.items()}
