"""All benchmark cases: one for each sample of each op, and those of the pbp kernels and the Pool engine."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from fuelcpu import ops, pbp, pool, reference
from fuelcpu._core.conv_geometry import PBP_DTYPES, PBP_LAYOUTS
from fuelcpu._core.dtypes import BATCH_NORM_INPUTS, FLOATS, QUANTIZED_INPUTS, Array
from fuelcpu.bench._case import Case
from fuelcpu.dispatch._kernels import KERNELS
from fuelcpu.ops._registry import OPS, OpDef
from fuelcpu.ops._samples import Sample

_IN_PLACE = {
    kernel.op.replace("_inplace", "").removeprefix("inplace_"): kernel.op
    for kernel in KERNELS
    if "inplace" in kernel.op
}
_QUANTIZING_ERRORS = {"q4_k": 0.1, "nf4": 0.2, "int8": 0.02, "int16": 1e-3}


def _cases_of(op: OpDef) -> Iterator[Case]:
    for sample in op.samples:
        integers, made = sample.arithmetic == "int8", _QUANTIZING_ERRORS.get(sample.options.get("format", ""), 0)
        lossy = made or ((0.02 if integers else 1e-6) if sample.weight else 0)
        dtypes = QUANTIZED_INPUTS if lossy else ["f32"] if integers else FLOATS
        yield (case := Case(op.name, op.family, sample, sample.variant, sample.keys, dtypes, lossy))
        if sample.keys in _IN_PLACE:
            yield case._replace(variant="in place", kernels=_IN_PLACE[sample.keys], in_place=True)


def _pbp(op: str, layout: str) -> Case:
    def function(img: Array, filter: Array, out: Array, padding: Any) -> Array:
        getattr(pbp, op)(img, filter, out, padding)
        return out

    def exactly(img: Array, filter: Array, out: Array, padding: Any) -> Any:
        return reference.conv2d(img, filter, padding=padding, layout=layout)

    image, taps, result = layout.split("_")
    axes = f"{image} {taps.replace('0', 'u').replace('1', 'v')} {result}".replace("0", "y").replace("1", "x")
    sample = Sample("b:batch=4 fio:channels=64 yx:side=28 uv=3", axes=axes, padding=((1, 1), (1, 1)))
    return Case("pbp", "convolution", sample, layout, op, PBP_DTYPES, function=function, reference=exactly)


def _exact_batch_norm(x: Array, gamma: Array, beta: Array) -> Any:
    x = reference.contiguize(x)
    x = x - x.mean((0, 2, 3), keepdims=True)
    return x * (gamma / np.sqrt((x * x).mean((0, 2, 3)) + 1e-5))[:, None, None] + beta[:, None, None]


def _exact_batch_norm_backward(*operands: Array) -> Any:
    x, dy, gamma, mean, variance = (reference.contiguize(x[:, None, None] if x.ndim == 1 else x) for x in operands)
    average, inverse = partial(np.mean, axis=(0, 2, 3), keepdims=True), (variance + 1e-5) ** -0.5
    normal = (x - mean) * inverse
    return gamma * inverse * (dy - average(dy) - normal * average(dy * normal))


def _pool(function: Any, batch: int, axes: str, kernels: str, exactly: Any) -> Case:
    def arrange(*arrays: Array) -> list[Array]:
        return [ops.cast(x, "f32") if x.ndim == 1 else x for x in arrays]

    sample = Sample(f"b:batch={batch} c:channels=128 s:side=56", axes=axes, arrange=arrange)
    return Case(function.__name__, "Pool", sample, "", kernels, BATCH_NORM_INPUTS, function=function, reference=exactly)


CASES = [
    *(case for op in OPS.values() for case in _cases_of(op)),
    *(_pbp(op, layout) for op, layout in PBP_LAYOUTS.items()),
    _pool(pool.batch_norm, 32, "bcss c c", "bn_stats bn_aggregate bundle_store", _exact_batch_norm),
    _pool(
        pool.batch_norm_backward,
        8,
        "bcss bcss c c c:+",
        "bn_gradient_sums bn_backprop bundle_load",
        _exact_batch_norm_backward,
    ),
]
