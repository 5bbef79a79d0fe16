"""Layers of GPTQ and AWQ, as GPTQModel, AutoGPTQ, AutoAWQ, AutoRound and transformers write them."""

from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError
from fuelcpu._loading.layers import Joiners, Layer, Maker, maker
from fuelcpu._loading.settings import COMMON, Settings, check_choice, get, refuse_unknown, typed
from fuelcpu.ops import _sources

# These say how the codes were chosen, or which kernel should run them. None changes what a code means.
_IGNORED_SETTINGS = COMMON | {
    # AutoGPTQ and GPTQModel
    "damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "mse", "lm_head",
    "model_name_or_path", "model_file_base_name", "pack_impl", "parallel_packing", "device", "activation",
    # transformers and optimum
    "tokenizer", "dataset", "batch_size", "pad_token_id", "model_seqlen", "max_input_length", "cache_block_outputs",
    "block_name_to_quantize", "module_name_preceding_first_block", "modules_in_block_to_quantize", "use_cuda_fp16",
    "use_exllama", "disable_exllama", "exllama_config", "do_fuse", "fuse_max_seq_len", "modules_to_fuse",
    # AutoRound
    "autoround_version", "provider", "iters", "nsamples", "seqlen", "lr", "minmax_lr", "amp", "train_bs", "scale_dtype",
    "gradient_accumulate_steps", "low_gpu_mem_usage", "enable_minmax_tuning", "enable_quanted_input", "act_sym",
    "enable_norm_bias_tuning", "to_quant_block_names", "quant_block_list", "act_bits", "act_data_type", "act_dynamic",
    "act_group_size",
}  # fmt: skip
_LAYER_SETTINGS = {"bits", "w_bit", "wbits", "group_size", "q_group_size", "sym", "zero_point", "desc_act"}
_LAYOUT_NAMES = ("checkpoint_format", "format", "version")
_FILE_SETTINGS = {*_LAYOUT_NAMES, "method", "meta", "dynamic", "pack_dtype", "backend", "data_type"}


class _ZeroPointCoding(Enum):
    """How GPTQ's `qzeros` holds the zero points."""

    AS_THEY_ARE = auto()
    EACH_LESS_ONE = auto()
    WORD_LESS_ONES = auto()
    """GPTQModel subtracts from a whole word at once, so a zero point of 0 borrows from the next one."""


class _Scheme(NamedTuple):
    bits: int
    group_size: int | None
    """-1 for a whole row, and None if the config does not say."""
    symmetric: bool
    needs_g_idx: bool

    def fits_groups(self, k: int, count: int) -> bool:
        return self.group_size is None or count == (1 if self.group_size == -1 else -(-k // self.group_size))


def _scheme(settings: Settings, widths: tuple[int, ...], symmetric: bool) -> _Scheme:
    bits = get(settings, "bits", int, get(settings, "w_bit", int, get(settings, "wbits", int, 4)))
    size = get(settings, "group_size", int, get(settings, "q_group_size", int))
    return _Scheme(
        scalars.one_of("bits", bits, widths),
        size if size in (None, -1) else scalars.integer("group_size", size, 1),
        get(settings, "sym", bool, not get(settings, "zero_point", bool, not symmetric)),
        get(settings, "desc_act", bool, False) and not get(settings, "static_groups", bool),
    )


def _schemes(settings: Settings, widths: tuple[int, ...], symmetric: bool) -> list[_Scheme]:
    """The file's own scheme, and those that GPTQModel's `dynamic` gives to some layers."""
    refuse_unknown(settings, _IGNORED_SETTINGS | _LAYER_SETTINGS | _FILE_SETTINGS)
    check_choice(settings, "method", [settings["quant_method"]])
    check_choice(settings, "pack_dtype", ["int32"])
    check_choice(settings, "data_type", ["int"])
    overrides = [typed(f"dynamic[{name!r}]", x or {}, dict) for name, x in get(settings, "dynamic", dict, {}).items()]
    for override in overrides:
        refuse_unknown(override, _IGNORED_SETTINGS | _LAYER_SETTINGS)
    return [_scheme(x, widths, symmetric) for x in (settings, *(settings | override for override in overrides))]


def _layout(settings: Settings, choices: tuple[str, ...]) -> str:
    """Returns the checkpoint's layout, which any of three settings may give. The default is the first choice."""
    named = {layout for name in _LAYOUT_NAMES if (layout := check_choice(settings, name, choices))}
    if len(named) > 1:
        raise FuelValueError(f"the config names both {' and '.join(choices)} as its checkpoint_format")
    return named.pop() if named else choices[0]


def _is_by_gptqmodel(settings: Settings) -> bool:
    writers = get(settings, "meta", dict, {}).get("quantizer") or []
    names = writers if isinstance(writers, list) else [writers]
    return any(typed("meta.quantizer", name, str).lower().startswith("gptqmodel") for name in names)


def _zero_points(layer: Layer, schemes: list[_Scheme]) -> Array | None:
    if (zeros := layer.take_optional(".qzeros", 2)) is None and not any(x.symmetric for x in schemes):
        raise FuelValueError(f"it lacks {layer.prefix}.qzeros, and the config says that there are zero points")
    return zeros


def _gptq_parts(
    words: Array, zeros: Array | None, scales: Array, groups: Array | None, scheme: _Scheme, stored: _ZeroPointCoding
) -> _sources.Parts:
    bits, version = scheme.bits, 1 if stored is _ZeroPointCoding.EACH_LESS_ONE else 2
    if zeros is not None:
        zeros = _sources.checked("qzeros", zeros, ("i32", "u32")).view(np.uint32)
        fields, middle = _sources.unpacked(zeros, bits)[:, : words.shape[1]], 1 << bits - 1
        if scheme.symmetric and (fields == fields[0, 0]).all():
            # A symmetric zero point is the middle code. Published files store it in either version, under either label.
            scalars.one_of("sym is true, and every stored zero point", int(fields[0, 0]), (middle - 1, middle))
            zeros = None
        elif stored is _ZeroPointCoding.WORD_LESS_ONES:
            zeros = zeros + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    if groups is None and scheme.group_size not in (None, -1):
        groups = np.arange(len(words) * 32 // bits) // scheme.group_size
    return _sources.gptq(words, zeros, scales, groups, bits, version)


def _gptq_layer(layer: Layer, schemes: list[_Scheme], stored: _ZeroPointCoding) -> Maker:
    words, scales, zeros = layer.take(".qweight", 2), layer.take(".scales", 2), _zero_points(layer, schemes)
    groups = layer.take_optional(".g_idx", 1)

    def fits(scheme: _Scheme) -> bool:
        k = len(words) * 32 // scheme.bits
        if zeros is not None and zeros.shape != (len(scales), -(-words.shape[1] * scheme.bits // 32)):
            return False
        return scheme.fits_groups(k, len(scales)) if groups is None else len(groups) == k

    fitting = [*filter(fits, schemes)]
    sizes = {(x.bits, x.group_size if groups is None and len(scales) > 1 else None) for x in fitting}
    bits, group_size = layer.only("choices of bits and group_size", sizes)
    if groups is None and len(scales) > 1 and all(x.needs_g_idx for x in fitting):
        raise FuelValueError(f"it lacks {layer.prefix}.g_idx, and desc_act is true")
    scheme = _Scheme(bits, group_size, any(x.symmetric for x in fitting), needs_g_idx=False)
    return maker(_gptq_parts, words, zeros, scales, groups, scheme, stored)


def gptq(settings: Settings) -> Joiners:
    schemes, is_by_gptqmodel = _schemes(settings, (2, 4, 8), symmetric=True), _is_by_gptqmodel(settings)
    if _layout(settings, ("gptq", "gptq_v2")) == "gptq_v2":
        stored = _ZeroPointCoding.AS_THEY_ARE
    else:
        stored = _ZeroPointCoding.WORD_LESS_ONES if is_by_gptqmodel else _ZeroPointCoding.EACH_LESS_ONE
    return {".qweight": partial(_gptq_layer, schemes=schemes, stored=stored)}


def _awq_layer(layer: Layer, schemes: list[_Scheme]) -> Maker:
    words, scales = layer.take(".qweight", 2), layer.take(".scales", 2)
    k, count = len(words), len(scales)
    if not any(x.group_size in (None, k // count) or (count == 1 and x.fits_groups(k, 1)) for x in schemes):
        raise FuelValueError(f"group_size does not fit {layer.prefix}, which has {k} columns in {count} groups")
    return maker(_sources.awq, words, _zero_points(layer, schemes), scales)


def awq(settings: Settings) -> Joiners:
    _layout(settings, ("gemm",))
    if get(settings, "backend", str, "").lower() == "llm-awq":
        raise FuelValueError("backend is 'llm-awq', whose layout is not supported")
    return {".qweight": partial(_awq_layer, schemes=_schemes(settings, (4,), symmetric=False))}
