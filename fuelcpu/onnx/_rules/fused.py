"""The fused ops that ONNX Runtime's optimiser writes into files. Rules split them up, for our own passes to fuse."""

from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import X, moved
from fuelcpu.onnx._rules.activations import hard_sigmoid, leaky_relu
from fuelcpu.onnx._rules.common import full, to
from fuelcpu.onnx._rules.convolution import AUTO_PADS, conv
from fuelcpu.onnx._rules.products import gemm, product, scaled
from fuelcpu.onnx._rules.quantised import dequantised
from fuelcpu.onnx._rules.table import Site, translates
from fuelcpu.onnx._types import dtype_of

_INT32 = 6
_PLAIN_ACTIVATIONS = {"Relu": ops.relu, "Sigmoid": ops.sigmoid, "Tanh": ops.tanh}


def _activated(site: Site, x: X, name: str, parameters: Any) -> X:
    if name == "LeakyRelu":
        return leaky_relu(site, x, alpha=parameters[0])
    if name in ("Clip", "HardSigmoid"):
        return (ops.clamp if name == "Clip" else hard_sigmoid)(x, *parameters)
    return _PLAIN_ACTIVATIONS[name](x) if name else x


@translates("ms:FusedConv", only=AUTO_PADS | {"activation": (*_PLAIN_ACTIVATIONS, "LeakyRelu", "Clip", "HardSigmoid")})
def _fused_conv(
    site: Site, x: X, weight: X, bias: X = None, residual: X = None, *, activation: str = "",
    activation_params: Any = (), auto_pad: str = "NOTSET", dilations: Any = None, group: int = 1,
    kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> X:  # fmt: skip
    made = conv(site, x, weight, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return _activated(site, ops.add(made, residual) if residual else made, activation, activation_params)


@translates("ms:FusedGemm", only={"activation": (*_PLAIN_ACTIVATIONS, "LeakyRelu", "HardSigmoid")})
def _fused_gemm(
    site: Site, a: X, b: X, c: X = None, *, activation: str = "", activation_alpha: float = 0,
    activation_beta: float = 0, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0,
) -> X:  # fmt: skip
    made = gemm(site, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(site, made, activation, (activation_alpha, activation_beta))


@translates("ms:FusedMatMul")
def _fused_matmul(
    site: Site, a: X, b: X, *, alpha: float = 1, transA: int = 0, transB: int = 0, transBatchA: int = 0,
    transBatchB: int = 0,
) -> X:  # fmt: skip
    a, b = moved(a, 0, -2) if transBatchA else a, moved(b, 0, -2) if transBatchB else b
    return scaled(product(a.mT if transA and a.ndim > 1 else a, b.mT if transB and b.ndim > 1 else b), alpha)


@translates("ms:BiasGelu")
def _bias_gelu(site: Site, x: X, bias: X) -> X:
    return ops.gelu_erf(ops.add(x, bias))


@translates("ms:FastGelu")
def _fast_gelu(site: Site, x: X, bias: X = None) -> X:
    return ops.gelu_tanh(ops.add(x, bias) if bias else x)


@translates("ms:SkipLayerNormalization")
def _skip_layer_norm(
    site: Site, x: X, skip: X, weight: X, shift: X = None, bias: X = None, *, epsilon: float = 1e-12
) -> tuple[X, ...]:
    total = ops.add(ops.add(x, bias) if bias else x, skip)
    return ops.layer_norm(total, weight, shift, epsilon), None, None, total


@translates("ms:SkipSimplifiedLayerNormalization")
def _skip_rms_norm(site: Site, x: X, skip: X, weight: X, bias: X = None, *, epsilon: float = 1e-12) -> tuple[X, ...]:
    total = ops.add(ops.add(x, bias) if bias else x, skip)
    return ops.rms_norm(total, weight, epsilon), None, None, total


def _lengths(ids: X, mask: X) -> X:
    return to(ops.sum(ops.eq(mask, 1), 1), dtype_of(_INT32)) if mask else full(ids.shape[:1], 0, dtype_of(_INT32))


@translates("ms:EmbedLayerNormalization")
def _embed_layer_norm(
    site: Site, ids: X, segments: X = None, words: X = None, places: X = None, kinds: X = None, weight: X = None,
    shift: X = None, mask: X = None, place_ids: X = None, *, epsilon: float = 1e-12, mask_index_type: int = 1,
) -> tuple[X, ...]:  # fmt: skip
    total = ops.add(ops.index_select(words, ids), ops.index_select(places, place_ids or ops.arange(ids.shape[1])))
    total = ops.add(total, ops.index_select(kinds, segments)) if segments else total
    return ops.layer_norm(total, weight, shift, epsilon), _lengths(ids, mask), total


@translates("ms:QEmbedLayerNormalization")
def _quantised_embed_layer_norm(
    site: Site, ids: X, segments: X = None, words: X = None, places: X = None, kinds: X = None, weight: X = None,
    shift: X = None, mask: X = None, *scales_and_zeros: X, epsilon: float = 1e-12,
) -> tuple[X, X]:  # fmt: skip
    of_words, of_places, of_kinds, of_weight, of_shift = zip(scales_and_zeros[:5], scales_and_zeros[5:], strict=True)
    total = ops.add(
        dequantised(ops.index_select(words, ids), *of_words),
        dequantised(ops.index_select(places, ops.arange(ids.shape[1])), *of_places),
    )
    total = ops.add(total, dequantised(ops.index_select(kinds, segments), *of_kinds)) if segments else total
    weight, shift = dequantised(weight, *of_weight), dequantised(shift, *of_shift)
    return ops.layer_norm(total, weight, shift, epsilon), _lengths(ids, mask)
