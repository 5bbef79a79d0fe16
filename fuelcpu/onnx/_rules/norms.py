"""Layer, RMS, batch, instance, group and Lp normalisation."""

import math
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import F32, X, expanded
from fuelcpu._core.geometry import broadcasts
from fuelcpu.onnx._rules.common import axis_of, to, widened
from fuelcpu.onnx._rules.table import Site, translates


def normalised(kernel: Any, x: X, axis: int, epsilon: float, *vectors: X) -> X:
    """Normalises x over the axes from `axis` on. `vectors` has a weight, and may have a bias."""
    tail, given = x.shape[(axis := axis_of(axis, x.ndim)) :], [v for v in vectors if v is not None]
    rows = x.reshape((*x.shape[:axis], math.prod(tail)))
    if all(v.ndim <= len(tail) and broadcasts(v.shape, tail) and v.dtype == x.dtype for v in given):
        return kernel(rows, *(expanded(v, tail).reshape(rows.shape[-1:]) for v in given), eps=epsilon).reshape(x.shape)
    made = ops.mul(to(kernel(rows, eps=epsilon), given[0].dtype).reshape(x.shape), given[0])
    return ops.add(made, given[1]) if given[1:] else made


def _statistics(x: X, axis: int, epsilon: float) -> tuple[X, X]:
    axes, wide = (*range(axis_of(axis, x.ndim), x.ndim),), to(x, F32)
    return ops.mean(wide, axes, True), ops.rsqrt(ops.add(ops.var(wide, axes, True), epsilon))


@translates("LayerNormalization", only={"stash_type": (1,)})
def _layer_norm(
    site: Site, x: X, scale: X, bias: X = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    made = normalised(ops.layer_norm, x, axis, epsilon, scale, bias)
    return (made, *_statistics(x, axis, epsilon)) if site.wants(1) or site.wants(2) else made


@translates("RMSNormalization SimplifiedLayerNormalization")
def _rms_norm(site: Site, x: X, scale: X, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> X:
    return normalised(ops.rms_norm, x, axis, epsilon, scale)


@translates("BatchNormalization", only={"training_mode": (0,), "spatial": (1,)})
def _batch_norm(
    site: Site, x: X, scale: X, bias: X, mean: X, variance: X, *, epsilon: float = 1e-5, momentum: float = 0.9,
    training_mode: int = 0, spatial: int = 1,
) -> X:  # fmt: skip
    vectors, images = [mean, variance, scale, bias], x if x.ndim > 1 else x[:, None]
    if any(vector.dtype != x.dtype for vector in vectors):
        images = widened(images)
        vectors = [to(vector, images.dtype) for vector in vectors]
    return to(ops.batch_norm(images, *vectors, eps=epsilon), x.dtype).reshape(x.shape)  # type: ignore[misc]


@translates("InstanceNormalization")
def _instance_norm(site: Site, x: X, scale: X, bias: X, *, epsilon: float = 1e-5) -> X:
    return ops.group_norm(x, x.shape[1], scale, bias, epsilon)


@translates("GroupNormalization")
def _group_norm(
    site: Site, x: X, scale: X, bias: X, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> X:
    """Before opset 21 the vectors had an entry for each group."""
    scale, bias = (expanded(v[:, None], (v.size, x.shape[1] // v.size)).reshape((-1,)) for v in (scale, bias))
    return ops.group_norm(x, num_groups, scale, bias, epsilon)


@translates("LpNormalization", only={"p": (1, 2)})
def _lp_norm(site: Site, x: X, *, axis: int = -1, p: int = 2) -> X:
    wide = widened(x)
    norms = ops.sum(ops.abs(wide), axis, True) if p == 1 else ops.sqrt(ops.sum(ops.sqr(wide), axis, True))
    return to(ops.div(wide, ops.where(ops.eq(norms, 0), 1.0, norms)), x.dtype)
