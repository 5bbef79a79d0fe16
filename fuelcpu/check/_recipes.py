"""The inputs that `explore` makes: each op's operands by named axes, and the values to fill them with."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelValueError

Rng = np.random.Generator

# A letter is an axis, a digit a fixed size, and "*" any leading axes. After a colon come the operand's values:
# "+" is positive, "-" negative, "?" bool, and a letter an index into that axis.
_AXES = {
    **dict.fromkeys(["rms_norm", "bias_gelu"], "*n n"),
    **dict.fromkeys(["softmax_backward", "log_softmax_backward", "rms_norm_backward", "layer_norm_backward"], "*n *n"),
    **dict.fromkeys(["relu_backward", "silu_mul", "powi_backward"], "*n *n"),
    **dict.fromkeys(["cross_entropy", "cross_entropy_backward"], "mn m:n"),
    **dict.fromkeys(["log", "sqrt", "rsqrt"], "*n:+"),
    **dict.fromkeys(["triu", "tril"], "mn"),
    "layer_norm": "*n n n",
    "add_layer_norm": "*n *n n n",
    "pow": "*n:+ *n",
    "where": "*n:? *n *n",
    "masked_fill": "*n *n:?",
    "index_select": "kn m:k",
    "max_to_backward": "mn m1",
    "matmul": "*mk *kn",
    "fused_linear": "*mk kn n",
    "linear": "*k nk",
    "rope": "*sd sd sd",
    "attention": "bhqd bgsd bgsd",
    "attention_backward": "bhqd bgsd bgsd bhqd",
    "conv2d": "bcyx ocuv",
    "conv_transpose2d": "bcyx couv",
    "max_pool2d": "bcyx",
    "causal_conv1d": "bcn cv",
    "selective_scan": "bnd bnd:+ dc:- bnc bnc",
    "ssd_chunk_scan": "bnhd bnh:+ h:- bnhc bnhc",
}
_BY_FIRST_PARAMETERS = {("x",): "*n", ("a", "b"): "*n *n"}

SIZES = {
    **dict.fromkeys("*bh", (1, 2, 3)),
    **dict.fromkeys("uv", (1, 3, 3, 4)),
    **dict.fromkeys("co", (1, 3, 16, 19)),
    **dict.fromkeys("yx", (4, 9, 17, 32)),
    **dict.fromkeys("mqs", (1, 2, 7, 16, 33, 65, 130)),
    **dict.fromkeys("nk", (1, 2, 3, 5, 8, 15, 17, 31, 33, 64, 65, 100, 127, 129, 257, 1000, 1025)),
    "d": (2, 8, 16, 24, 64, 72),
}
TILED = "mnkqsd"


def axes_of(op: str) -> list[tuple[str, str]]:
    """Each operand's axes, and its kind of values."""
    parameters = tuple(inspect.signature(getattr(ops, op)).parameters)
    arrays = tuple(
        name for name in parameters if name in ("x", "a", "b", "grad", "indices", "w", "weight", "packed", "q")
    )
    recipe = _AXES.get(op) or (_BY_FIRST_PARAMETERS.get(arrays) if parameters[: len(arrays)] == arrays else None)
    if not recipe:
        raise FuelValueError(f"there is no recipe for the inputs of {op}, expected you to make them and call compare")
    return [(axes, kind) for axes, _, kind in (word.partition(":") for word in recipe.split())]


def _cancelling(rng: Rng, shape: tuple[int, ...]) -> Any:
    return rng.standard_normal(shape) + 30 * (-1.0) ** np.arange(shape[-1])


def _sprinkled(values: list[float], share: float) -> Callable[[Rng, tuple[int, ...]], Any]:
    return lambda rng, shape: np.where(rng.random(shape) < share, rng.choice(values, shape), rng.standard_normal(shape))


def styles(op: str) -> dict[str, Callable[[Rng, tuple[int, ...]], Array]]:
    """Ways to fill the first operand. The others are normal."""
    found = {
        "normal": lambda rng, shape: rng.standard_normal(shape),
        "small": lambda rng, shape: rng.standard_normal(shape) * 3e-3,
        "large": lambda rng, shape: rng.standard_normal(shape) * (4 if "attention" in op else 50),
        "positive": lambda rng, shape: rng.uniform(0.5, 1, shape),
        "negative": lambda rng, shape: rng.uniform(-12, -4, shape),
    }
    if "attention" in op or "scan" in op:
        return found
    found |= {"large-mean": lambda rng, shape: rng.standard_normal(shape) + 300, "cancelling": _cancelling}
    if op in ("softmax", "log_softmax"):
        found["masked"] = _sprinkled([-np.inf], 0.3)
    elif op not in _AXES or op in ("log", "sqrt", "rsqrt", "where", "matmul", "linear"):
        found["special"] = _sprinkled([0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -1.0, 2.5], 0.02)
    return found
