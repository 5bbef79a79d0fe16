"""Layers of bitsandbytes. Their tensors describe themselves, so they need no config."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np

from fuelcpu import QuantizedWeight
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._loading.layers import Joiners, Layer, Maker, maker
from fuelcpu._loading.settings import COMMON, Settings, check_choice, refuse_unknown, typed
from fuelcpu.ops import _sources

_SETTINGS = COMMON | {
    "load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_compute_dtype",
    "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage", "llm_int8_threshold", "llm_int8_skip_modules",
    "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight",
}  # fmt: skip
_QUANT_STATE_KEYS = {"quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset"}


def _four_bits(layer: Layer, kind: str) -> Maker:
    stored = layer.take(f".weight.quant_state.bitsandbytes__{kind}").tobytes()
    with error_prefix(f"the quant_state of {layer.prefix}"):
        try:
            notes = json.loads(stored)
        except (ValueError, RecursionError) as error:
            raise FuelValueError(f"it is damaged: {error}") from None
        refuse_unknown(typed("it", notes, dict), _QUANT_STATE_KEYS)
        check_choice(notes, "quant_type", [kind])
    state = SimpleNamespace(quant_type=kind, shape=notes.get("shape"), blocksize=notes.get("blocksize"))
    state.absmax, state.code = layer.take(".weight.absmax"), layer.take_optional(".weight.quant_map")
    state.nested = "nested_offset" in notes
    if state.nested:
        code, absmax = layer.take(".weight.nested_quant_map"), layer.take(".weight.nested_absmax")
        state.offset = notes["nested_offset"]
        state.state2 = SimpleNamespace(code=code, absmax=absmax, blocksize=notes.get("nested_blocksize"))
    return maker(_sources.bitsandbytes, layer.take(".weight"), state)


def _eight_bits(layer: Layer) -> Maker:
    if (order := layer.take_optional(".weight_format")) is not None and order.any():
        raise FuelValueError(f"{layer.prefix} is in one of bitsandbytes' tiled orders, expected rows")
    largest = _sources.checked(f"{layer.prefix}.SCB", layer.take(".SCB"), ("f32", "f16", "bf16", "f64"))
    return partial(QuantizedWeight.from_int8, layer.take(".weight"), largest.astype(np.float32) / 127)


def joiners(settings: Settings) -> Joiners:
    refuse_unknown(settings, _SETTINGS)
    four_bits = {f".weight.quant_state.bitsandbytes__{x}": partial(_four_bits, kind=x) for x in ("nf4", "fp4")}
    return {**four_bits, ".SCB": _eight_bits}
