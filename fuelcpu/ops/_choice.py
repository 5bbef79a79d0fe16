"""Ops that choose: top-k, sampling a token, and routing a token to experts."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import FLOATS, Array
from fuelcpu._core.errors import FuelValueError
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, run, run_for_all
from fuelcpu.ops._samples import Sample
from fuelcpu.ops._spec import Spec, propagates
from fuelcpu.ops._types import Operand, Out

_op = family("choice", axes="")

_U32 = np.dtype(np.uint32)
_VOCABULARY = "*m:rows=4 n:vocab=151936"


@Planner("x")
def _top_k(x: Spec, k: Any, nan: Any) -> Call:
    is_integer = x.tag((*FLOATS, "i64")) == "i64"
    fields = (x._replace(dtype=np.dtype(np.float64)) if is_integer else x).rows() | {"of_integers": is_integer}
    shape = (*x.shape[:-1], k := scalars.integer("k", k, 0, fields["width"]))
    return Call(
        routines.TOP_K, fields | {"k": k, "propagate_nan": propagates(nan)}, shape, x.dtype, extras=[(shape, _U32)]
    )


@_op(Sample(_VOCABULARY, axes="mn", k=lambda new, n: min(n.n, 50)), axes="*n", exact=True)
def top_k(x: Operand, k: int, nan: str = "skip") -> tuple[Array, ...]:
    """Returns `(values, uint32 indices)` of the k largest elements along the last axis, largest first.

    The lowest index wins a tie.

    x holds floats or int64. NaN ranks below every number, or above with `nan="propagate"`.
    """
    return run_for_all(_top_k, (k, nan), x)


@Planner("logits uniform")
def _sample(logits: Spec, uniform: Spec, temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> Call:
    fields = logits.rows()
    uniform.expect_shape(logits.shape[:-1])
    fields |= {
        "uniform_dtype": uniform.tag(("f32", "f64")),
        "temperature": scalars.real("temperature", temperature),
        "top_k": 0 if top_k is None else scalars.integer("top_k", top_k, 1),
        "top_p": 1 if top_p is None else scalars.real("top_p", top_p),
        "min_p": 0 if min_p is None else scalars.real("min_p", min_p),
    }
    return Call(routines.SAMPLE, fields, uniform.shape, _U32)


def _with_uniform(logits: Array) -> list[Array]:
    return [logits, np.random.default_rng(0).random(len(logits))]


@_op(Sample(_VOCABULARY, axes="mn", arrange=_with_uniform, temperature=0.25, top_p=0.9), exact=True, refuses="f")
def sample(
    logits: Operand,
    uniform: Operand,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    *,
    out: Out = None,
) -> Array:
    """Samples a uint32 token from each row of logits.

    `temperature`, `top_k`, `top_p` and `min_p` are applied in that order, as in transformers. A temperature of 0 gives
    `argmax`. `uniform` supplies the randomness, as an f32 or f64 in [0, 1) for each row: the token is the first index
    whose cumulative probability exceeds that number.
    """
    return run(_sample, (temperature, top_k, top_p, min_p), out, logits, uniform)


@Planner("logits bias?")
def _route(
    logits: Spec, bias: Spec | None, k: Any, score: Any, groups: Any, keep: Any, normalise: Any, scale: Any
) -> Call:
    fields = logits.rows()
    if (groups is None) != (keep is None):
        raise FuelValueError(f"groups is {groups} and keep is {keep}, expected both or neither")
    fields |= {
        "bias_dtype": logits.vectors_tag(fields["width"], bias),
        "k": (k := scalars.integer("k", k, 1, fields["width"])),
        "sigmoid": scalars.one_of("score", score, ("softmax", "sigmoid")) == "sigmoid",
        "groups": 1 if groups is None else scalars.integer("groups", groups, 1),
        "keep": 1 if keep is None else scalars.integer("keep", keep, 1),
        "normalise": scalars.flag("normalise", normalise),
        "scale": scalars.real("scale", scale),
    }
    shape = (*logits.shape[:-1], k)
    return Call(routines.ROUTE, fields, shape, _U32, extras=[(shape, np.dtype(np.float32))])


@_op(Sample("*m:tokens=512 n:experts=128", axes="mn", k=lambda new, n: min(n.n, 8)), axes="*n")
def route(
    logits: Operand,
    k: int,
    score: str = "softmax",
    bias: Operand | None = None,
    groups: int | None = None,
    keep: int | None = None,
    normalise: bool = True,
    scale: float = 1.0,
) -> tuple[Array, ...]:
    """Picks each token's best k experts from logits `[..., experts]`. Returns `(uint32 ids, f32 weights)`.

    The scores p are the "softmax" or the "sigmoid" of the logits, and experts are ranked by p + bias. With `groups`,
    the experts are split into that many groups, and only the `keep` groups whose two best experts score highest are
    eligible. The weights are the chosen experts' p, divided by their sum if `normalise`, times `scale`.
    """
    return run_for_all(_route, (k, score, groups, keep, normalise, scale), logits, bias)
