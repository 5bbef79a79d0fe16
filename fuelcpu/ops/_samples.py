"""Sample arguments for ops. The tests, the bench and `explore` all draw theirs here.

A recipe, such as "mn m:n", has a word for each operand. In a word, a letter is an axis, a digit is a fixed size, and
"*" is any leading axes. An optional code after a colon says what values the operand holds: "+" positive, "-" negative,
"?" bools, "@" a weight, "n" indices into axis n, "!n" such indices with no repeats, and "=n" the size of axis n.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

import fuelcpu
from fuelcpu._core.dtypes import Array
from fuelcpu._core.geometry import Shape

Recipe = Sequence[tuple[str, str]]


def parse_recipe(text: str) -> Recipe:
    """Each operand's axes, and its kind of values."""
    return [(axes, kind) for axes, _, kind in (word.partition(":") for word in text.split())]


def shapes_of(recipe: Recipe, sizes: Mapping[str, Shape]) -> list[Shape]:
    return [sum(((int(name),) if name.isdigit() else sizes[name] for name in axes), ()) for axes, _ in recipe]


class Draw:
    """Generates seeded random operands of one float type."""

    def __init__(self, dtype: Any, seed: int = 0) -> None:
        self.dtype, self.rng = dtype, np.random.default_rng(seed)

    def operand(self, shape: Shape, kind: str = "", limit: int = 0, values: Array | None = None) -> Array:
        """Makes an operand of a recipe's `kind`. `limit` is the size of the axis that `kind` names.

        Unless `values` is given, floats are standard normal, or of moderate magnitude if `kind` fixes their sign.
        """
        if kind[-1:].isalpha():
            if kind[0] == "!":
                return self.rng.permutation(limit)[: math.prod(shape)].reshape(shape)
            return np.full(shape, limit) if kind[0] == "=" else self.rng.integers(0, limit, shape)
        if values is None:
            values = self.rng.uniform(0.1, 4, shape) if kind in ("+", "-") else self.rng.standard_normal(shape)
        if kind in ("+", "-"):
            values = np.copysign(values, float(f"{kind}1"))
        return values > 0 if kind == "?" else fuelcpu.ops.cast(values, self.dtype)


class Sample:
    """One way to call an op, at any size.

    `sizes` is a string of words. "yx:side=28" gives the axes y and x the default size 28, which users can set by the
    name "side". "o=4*c" derives a size from others. An option that is a function is called with the `Draw` and the
    axes' sizes.
    """

    def __init__(
        self, sizes: str, variant: str = "", *, axes: str = "", keys: str = "", weight: str | None = None,
        packs: bool = False, arrange: Callable[..., Sequence[Any]] | None = None, arithmetic: str | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        self.text, self.variant, self.options = sizes, variant, options
        self.axes, self.keys = axes, keys
        """The operands' recipe, and the dispatch ops whose code the sample runs. Both default to the op's."""
        self.weight, self.packs = weight, packs
        """The weight's format, and whether it is packed before the call."""
        self.arrange = arrange
        """Converts the operands that the recipe makes to those that the op takes."""
        self.arithmetic = arithmetic
        """"int8" or "f64", where the flops are not in the working type."""

    @property
    def sizes(self) -> dict[str, int]:
        """The default sizes, by name."""
        words = (word.partition(":")[2].partition("=") for word in self.text.split() if ":" in word)
        return {name: int(size) for name, _, size in words}

    def arguments(self, new: Draw, sizes: Sequence[int]) -> tuple[list[Any], dict[str, Any]]:
        known: dict[str, int] = {}
        given = iter(sizes)
        for letters, _, value in (word.partition("=") for word in self.text.split()):
            known |= dict.fromkeys(letters.partition(":")[0], next(given) if ":" in letters else eval(value, {**known}))
        recipe = parse_recipe(self.axes)
        shapes = shapes_of(recipe, {"*": (), **{name: (size,) for name, size in known.items()}})
        operands: list[Any] = []
        for shape, (_, kind) in zip(shapes, recipe, strict=True):
            x = new.operand(shape, kind, known.get(kind[-1:], 0))
            operands.append(fuelcpu.ops.quantize(x, self.weight) if kind == "@" and self.weight else x)
        options = {name: x(new, SimpleNamespace(**known)) if callable(x) else x for name, x in self.options.items()}
        return [*self.arrange(*operands)] if self.arrange else operands, options

    @property
    def packed_operand(self) -> int | None:
        return [kind for _, kind in parse_recipe(self.axes)].index("@") if self.packs else None


MATRIX = "*m:rows=1024 n:width=1024"
LONG_ROWS = "*m:rows=256 n:width=4096"
LOGITS = "*m:rows=32 n:vocab=49152"
WEIGHT = "nm:n=1024 k:k=1024"
