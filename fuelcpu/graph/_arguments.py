"""Turns a call's arguments into arrays, and into the signature that a plan is kept under."""

import pickle
from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelTypeError, blaming
from fuelcpu.graph._trees import ATOMS, flatten
from fuelcpu.ops._runner import intake
from fuelcpu.ops._tracing import Symbolic

VARYING = "an integer"


class Arguments(NamedTuple):
    structure: Any
    leaves: list[Any]
    kinds: tuple[Any, ...]
    """For each leaf: (shape, dtype, strides, type) of an array, the place of an earlier leaf that it is, `VARYING`,
    (type, spelling) of a fixed value, or None for one of the `objects`."""
    arrays: list[Array]
    objects: list[Any]
    """What is known by its identity, such as `self`."""
    converted: bool
    """Some array is a copy."""
    sources: list[Any]
    """What each of the `arrays` was given as."""

    @property
    def signature(self) -> Any:
        return self.structure, self.kinds

    @property
    def likeness(self) -> Any:
        """The signature without its sizes and numbers."""
        return self.structure, *map(_without_numbers, self.kinds)


def _without_numbers(kind: Any) -> Any:
    if type(kind) is tuple and len(kind) == 4:
        return len(kind[0]), kind[1], kind[2] is None, kind[3]
    is_number = kind is VARYING or (type(kind) is tuple and kind[0] is not bool and issubclass(kind[0], Number))
    return VARYING if is_number else kind


def is_array(x: Any) -> bool:
    return hasattr(type(x), "__dlpack__")


def is_integer(x: Any) -> bool:
    """Not of a type so narrow that adding to it would wrap."""
    return (type(x) is int or (issubclass(type(x), np.integer) and x.itemsize >= 4)) and -(2**63) <= x < 2**63


def is_leaf(x: Any) -> bool:
    kind: Any = type(x)
    return kind.__hash__ is object.__hash__ or is_array(x) or issubclass(kind, np.generic | np.dtype | type | Symbolic)


def _with_whole_objects(name: str, tree: Any, leaves: list[Any]) -> Any:
    """An object that hashes but does not pickle is known by its identity."""
    try:
        return flatten(tree, leaves, is_leaf_or_hashable)
    except (AttributeError, TypeError, RecursionError, pickle.PicklingError) as error:
        raise FuelTypeError(
            f"{name}: an argument cannot be taken apart, expected arrays and plain containers: {error}"
        ) from None


def is_leaf_or_hashable(x: Any) -> bool:
    return is_leaf(x) or (type(x).__hash__ is not None and not isinstance(x, tuple))


def parse(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], varying: Callable[..., Any]) -> Arguments:
    """`varying(structure)` gives any leaves whose integers are read when the plan runs."""
    leaves: list[Any] = []
    try:
        structure = flatten((args, kwargs) if kwargs else args, leaves, is_leaf), bool(kwargs)
    except (AttributeError, TypeError, RecursionError, pickle.PicklingError):
        structure = _with_whole_objects(name, (args, kwargs) if kwargs else args, leaves := []), bool(kwargs)
    kinds: list[Any] = []
    places: dict[int, int] = {}
    arrays, objects, sources, converted = [], [], list[Any](), False
    integers = varying(structure) or ()
    for at, leaf in enumerate(leaves):
        kind = type(leaf)
        if at in integers and is_integer(leaf):
            arrays.append(np.array(leaf, np.int64))
            sources.append(None)
            kinds.append(VARYING)
        elif (
            kind is np.ndarray
            or is_array(leaf)
            or (issubclass(kind, np.generic) and not issubclass(kind, float | str | bytes | np.integer))
        ):
            array = leaf
            if kind is not np.ndarray or not leaf.dtype.isnative:
                with blaming(name):
                    array = intake(f"argument {at}", leaf)
                converted |= not getattr(getattr(leaf, "dtype", None), "isnative", True)
            arrays.append(array)
            sources.append(leaf)
            first = places.setdefault(id(leaf), at)
            kinds.append(
                (array.shape, array.dtype, None if array.flags.c_contiguous else array.strides, kind)
                if first == at
                else first
            )
        elif kind in ATOMS or issubclass(kind, np.generic | np.dtype):
            kinds.append((kind, repr(leaf) if issubclass(kind, float | complex) else leaf))
        else:
            objects.append(leaf)
            kinds.append(None)
    return tuple.__new__(Arguments, (structure, leaves, tuple(kinds), arrays, objects, converted, sources))
