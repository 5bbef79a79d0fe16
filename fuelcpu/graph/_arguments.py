"""Flattens a call's arguments into arrays and other leaves, and describes each leaf for the cache key."""

import pickle
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core.dtypes import Array, Dtype
from fuelcpu._core.errors import FuelTypeError, error_prefix
from fuelcpu._core.geometry import Shape
from fuelcpu._core.interop import speaks_dlpack
from fuelcpu.graph._errors import refuse_gradient
from fuelcpu.graph._trees import ATOMS, flatten
from fuelcpu.ops._runner import as_operand
from fuelcpu.ops._tracing import Symbolic

_LEAF_TYPES = (np.generic, np.dtype, np.ufunc, type, Symbolic, FunctionType, BuiltinFunctionType, ModuleType)


class ArrayKind(NamedTuple):
    """What the cache key needs to know about an array argument."""

    shape: Shape
    dtype: Dtype
    strides: Shape | None
    """None if the array is C-contiguous."""
    type: type


class Arguments(NamedTuple):
    """The arguments of one call, flattened."""

    structure: Any
    """The containers as `flatten` describes them, whether there are keywords, and whether tensors track gradients."""
    leaves: list[Any]
    kinds: tuple[Any, ...]
    """A description of each leaf, which is one of these:

    - an `ArrayKind`, for an array
    - the index of an earlier leaf, for an array that is passed twice
    - (type, value), for a fixed value such as a number, with a float as its `repr`
    - None, for one of the `objects`
    """
    arrays: list[Array]
    objects: list[Any]
    """The leaves that are compared by identity, such as a function, a packed weight or a method's `self`."""
    converted: bool
    """Whether any of the `arrays` is a copy, made to convert its byte order."""
    sources: list[Any]
    """The original object for each of the `arrays`, such as a tensor."""


def is_array(x: Any) -> bool:
    """The class is asked first, since an arbitrary argument's `__getattr__` may do anything."""
    return hasattr(type(x), "__dlpack__") and speaks_dlpack(x)


def is_leaf(x: Any) -> bool:
    """Whether x is kept whole when arguments are flattened.

    Any other object is taken apart, so that its arrays are read at each call and its other values are compared.
    """
    kind = type(x)
    is_ours = (kind.__module__ or "").startswith("fuelcpu") and kind.__hash__ is object.__hash__  # type: ignore[comparison-overlap]
    return kind is object or is_array(x) or issubclass(kind, _LEAF_TYPES) or is_ours


def _is_traced(kind: type, leaf: Any) -> bool:
    """Whether a leaf is read at each call, as arrays and most NumPy scalars are.

    NumPy's integers may be sizes or axes, and its f64 is a Python float, so these are fixed values instead.
    """
    return is_array(leaf) or (issubclass(kind, np.generic) and not issubclass(kind, float | str | bytes | np.integer))


def parse(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], whole: Any = None) -> Arguments:
    """Flattens a call's arguments. `name` is for error messages, and `whole` is an object not to take apart."""
    leaves: list[Any] = []
    try:
        tree, stops = (
            (args, kwargs) if kwargs else args,
            is_leaf if whole is None else lambda x: x is whole or is_leaf(x),
        )
        structure = flatten(tree, leaves, stops), bool(kwargs), False
    except (AttributeError, TypeError, RecursionError, pickle.PicklingError) as error:
        raise FuelTypeError(
            f"{name}: an argument cannot be taken apart, expected arrays and objects that pickle: {error}"
        ) from None
    kinds: list[Any] = []
    places: dict[int, int] = {}
    arrays, objects, sources, converted = [], [], list[Any](), False
    for at, leaf in enumerate(leaves):
        kind = type(leaf)
        if kind is np.ndarray or _is_traced(kind, leaf):
            array = leaf
            if kind is not np.ndarray or not leaf.dtype.isnative:
                with error_prefix(name):
                    array = as_operand(f"argument {at}", leaf)
                    refuse_gradient(f"argument {at}", leaf)
                converted |= not getattr(getattr(leaf, "dtype", None), "isnative", True)
                # A tensor that the function closes over may need a gradient, so the grad mode is part of the key.
                if hasattr(leaf, "requires_grad"):
                    structure = *structure[:2], sys.modules["torch"].is_grad_enabled()
            arrays.append(array)
            sources.append(leaf)
            layout = array.shape, array.dtype, None if array.flags.c_contiguous else array.strides, kind
            kinds.append(
                tuple.__new__(ArrayKind, layout) if (first := places.setdefault(id(leaf), at)) == at else first
            )
        elif kind in ATOMS or issubclass(kind, np.generic | np.dtype):
            kinds.append((kind, repr(leaf) if issubclass(kind, float | complex) else leaf))
        else:
            objects.append(leaf)
            kinds.append(None)
    return tuple.__new__(Arguments, (structure, leaves, tuple(kinds), arrays, objects, converted, sources))
