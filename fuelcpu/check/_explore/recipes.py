"""The inputs that `explore` makes: the sizes of each op's named axes, and the values to fill them with."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu.ops._registry import OPS

Rng = np.random.Generator
Fill = Callable[[Rng, tuple[int, ...]], Array]

SIZES = {
    **dict.fromkeys("*bh", (1, 2, 3)),
    **dict.fromkeys("uv", (1, 3, 3, 4)),
    **dict.fromkeys("co", (1, 3, 16, 19)),
    **dict.fromkeys("yx", (4, 9, 17, 32)),
    **dict.fromkeys("mqs", (1, 2, 7, 16, 33, 65, 130)),
    **dict.fromkeys("nk", (1, 2, 3, 5, 8, 15, 17, 31, 33, 64, 65, 100, 127, 129, 257, 1000, 1025)),
    **dict.fromkeys("er", (1, 2, 5)),
    "d": (2, 8, 16, 24, 64, 72),
}
"""The lengths to draw from, for each letter that names an axis in an op's recipe. "*" is a leading batch axis."""
TILED = "mnkqsd"
"""The axes whose lengths `multiple_of` applies to."""


def _cancelling(rng: Rng, shape: tuple[int, ...]) -> Any:
    return rng.standard_normal(shape) + 30 * (-1.0) ** np.arange(shape[-1])


def _sprinkled(values: list[float], share: float) -> Fill:
    """Returns a fill of normal values, of which about the fraction `share` are replaced by some of `values`."""
    return lambda rng, shape: np.where(rng.random(shape) < share, rng.choice(values, shape), rng.standard_normal(shape))


STYLES: dict[str, Fill] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "small": lambda rng, shape: rng.standard_normal(shape) * 3e-3,
    "large": lambda rng, shape: rng.standard_normal(shape) * 4,
    "positive": lambda rng, shape: rng.uniform(0.5, 1, shape),
    "negative": lambda rng, shape: rng.uniform(-12, -4, shape),
}
"""Ways to fill the first operand, by name. The other operands are drawn from a normal distribution."""


def styles(op: str) -> dict[str, Fill]:
    """Returns the ways to fill this op's first operand: `STYLES`, and any harder ones that suit the op."""
    definition, found = OPS[op], STYLES.copy()
    if definition.family != "attention":
        found["large"] = lambda rng, shape: rng.standard_normal(shape) * 50
    if definition.family == "attention" or definition.samples[0].arithmetic == "f64":
        return found
    found |= {"large-mean": lambda rng, shape: rng.standard_normal(shape) + 300, "cancelling": _cancelling}
    if op in ("softmax", "log_softmax"):
        found["masked"] = _sprinkled([-np.inf], 0.3)
    elif (definition.axes is None and definition.family != "rows") or op in (
        "log",
        "log2",
        "log10",
        "sqrt",
        "rsqrt",
        "where",
        "matmul",
        "linear",
    ):
        found["special"] = _sprinkled([0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -1.0, 2.5], 0.02)
    return found
