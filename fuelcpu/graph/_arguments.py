"""Turns a call's arguments into arrays, and into the signature that a plan is kept under."""

from typing import Any, NamedTuple

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelTypeError
from fuelcpu.graph._trees import flatten
from fuelcpu.ops._runner import intake


class Arguments(NamedTuple):
    structure: Any
    leaves: list[Any]
    kinds: tuple[Any, ...]
    """For each leaf, (shape, dtype) if it is an array, and otherwise (None, type, value)."""
    arrays: list[Array]

    @property
    def signature(self) -> Any:
        return self.structure, self.kinds


def parse(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], integers_vary: bool) -> Arguments:
    """If `integers_vary`, a Python int is a 0-d array. Whatever is not an array is fixed for a plan."""
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    kinds: list[Any] = []
    arrays = []
    for at, leaf in enumerate(leaves):
        if type(leaf) is int and integers_vary:
            leaf = np.array(_scalars.integer(f"{name}: argument {at}", leaf))
        if hasattr(leaf, "__dlpack__") or (isinstance(leaf, np.generic) and not isinstance(leaf, float | str)):
            arrays.append(array := intake(name, f"argument {at}", leaf))
            kinds.append((array.shape, array.dtype))
        elif leaf.__hash__ is None:
            raise FuelTypeError(
                f"{name}: argument {at} is a {type(leaf).__name__}, expected an array or a hashable value"
            )
        else:
            kinds.append((None, type(leaf), leaf.hex() if isinstance(leaf, float) else leaf))
    return Arguments(structure, leaves, tuple(kinds), arrays)
