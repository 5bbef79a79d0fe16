"""Random numbers, which NumPy draws in each call. A node with a `seed` has a stream of its own."""

import os
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import F32, X, working
from fuelcpu._core.dtypes import Dtype
from fuelcpu.onnx._rules.common import computed_on_host, to
from fuelcpu.onnx._rules.shapes import checked_shape
from fuelcpu.onnx._rules.table import Raw, Site, translates
from fuelcpu.onnx._types import dtype_of

_streams: dict[None, Any] = {}
"""Holds the shared generator under the key None, once there is one."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_streams.clear)


def set_seed(seed: int) -> None:
    """Seeds the random numbers of all nodes that have no `seed` attribute. They differ from ONNX Runtime's."""
    _streams[None] = np.random.default_rng(seed)


def _random_values(site: Site, method: str, shape: Any, dtype: Dtype, seed: float | None) -> X:
    streams = _streams if seed is None else site.node.state

    def draw(sizes: tuple[int, ...]) -> Any:
        if None not in streams:
            streams[None] = np.random.default_rng(None if seed is None else np.float32(seed).view(np.uint32))
        return np.asarray(getattr(streams[None], method)(sizes, working(dtype)))

    return computed_on_host(site, draw, (*shape,), shape, working(dtype))


def _shape_and_dtype(like: Any, shape: Any, dtype: int) -> tuple[Any, Dtype]:
    return checked_shape(shape) if like is None else like.shape, dtype_of(dtype) if dtype else getattr(
        like, "dtype", F32
    )


@translates("RandomNormal RandomNormalLike", is_pure=False)
def _normal(
    site: Site,
    like: Raw = None,
    *,
    dtype: int = 0,
    mean: float = 0,
    scale: float = 1,
    seed: Any = None,
    shape: Any = (),
) -> X:
    shape, kind = _shape_and_dtype(like, shape, dtype)
    return to(ops.affine(_random_values(site, "standard_normal", shape, kind, seed), scale, mean), kind)


@translates("RandomUniform RandomUniformLike", is_pure=False)
def _uniform(
    site: Site, like: Raw = None, *, dtype: int = 0, high: float = 1, low: float = 0, seed: Any = None, shape: Any = ()
) -> X:
    shape, kind = _shape_and_dtype(like, shape, dtype)
    return to(ops.affine(_random_values(site, "random", shape, kind, seed), high - low, low), kind)


@translates("Bernoulli", is_pure=False)
def _bernoulli(site: Site, chances: X, *, dtype: int = 0, seed: Any = None) -> X:
    uniform = _random_values(site, "random", chances.shape, chances.dtype, seed)
    return to(ops.lt(uniform, to(chances, uniform.dtype)), _shape_and_dtype(chances, (), dtype)[1])
