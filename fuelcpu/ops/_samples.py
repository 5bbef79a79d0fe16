"""Sample arguments for ops. The tests, the bench and `explore` all draw theirs here.

A recipe has a word for each operand. A letter is an axis, a digit a fixed size, and "*" any leading axes. After a colon
come the values: "+" positive, "-" negative, "?" bool, "@" a weight, a letter indices into that axis, "!" and a letter
such indices with no repeats, and "=" and a letter that axis's size.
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
    """Seeded values of one float type."""

    def __init__(self, dtype: Any, seed: int = 0) -> None:
        self.dtype, self.rng = dtype, np.random.default_rng(seed)

    def operand(self, shape: Shape, kind: str = "", limit: int = 0, values: Array | None = None) -> Array:
        """`limit` is the size of the axis that `kind` names. Without `values`, they are normal or of moderate size."""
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

    `sizes` has words such as "yx:side=28", which gives the axes y and x a size that users can set by that name, and
    "o=4*c", which is derived. An option that is a function gets the `Draw` and the axes' sizes.
    """

    def __init__(
        self, sizes: str, variant: str = "", *, axes: str = "", keys: str = "", weight: str | None = None,
        packs: bool = False, arrange: Callable[..., Sequence[Any]] | None = None, arithmetic: str | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        self.text, self.variant, self.options = sizes, variant, options
        self.axes, self.keys = axes, keys
        """Its recipe and the dispatch ops whose code it runs, where they are not the op's."""
        self.weight, self.packs = weight, packs
        """The weight's format, and whether it is packed before the call."""
        self.arrange = arrange
        """From the recipe's operands to the op's."""
        self.arithmetic = arithmetic
        """"int8" or "f64", where the flops are not in the working type."""

    @property
    def sizes(self) -> dict[str, int]:
        """The usual sizes, by name."""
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
