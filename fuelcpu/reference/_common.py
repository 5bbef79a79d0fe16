"""Input conversion, accurate sums and decorators for the reference.

It shares no code with the kernels that it tests.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from fuelcpu.reference._formats import decode

Array = NDArray[Any]


def plain(value: Any) -> Array:
    """Returns a NumPy array of the same values. Weights are decoded, and a tensor of narrow floats becomes float32."""
    if hasattr(value, "unpack"):
        value = value.unpack()
    if hasattr(value, "absmax"):
        return decode(value)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return np.asarray((value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy())
    return np.asarray(value)


def wide(value: Any) -> Array:
    """Returns a copy of the values in float64."""
    return plain(value).astype(np.float64)


def rounding_errors(terms: Array, sums: Array) -> Array:
    """Returns the exact rounding error of each step of `sums`, which is `terms.cumsum(-1)`, by Knuth's two-sum."""
    before, lost = sums[..., :-1], np.zeros_like(sums)
    added = sums[..., 1:] - before
    lost[..., 1:] = (before - (sums[..., 1:] - added)) + (terms[..., 1:] - added)
    return np.where(np.isfinite(lost), lost, 0)


def running_sums(x: Array, axis: int) -> Array:
    """Returns a compensated cumulative sum, as if in twice the precision. Windows and Arm Macs have no long double."""
    sums = (terms := np.moveaxis(x, axis, -1)).cumsum(-1)
    lost = rounding_errors(terms, sums).cumsum(-1)
    return np.moveaxis(np.where(lost, sums + lost, sums), -1, axis)


def total(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """Returns a compensated sum. NumPy's own is less accurate along an outer axis, where it keeps one running total."""
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    kept = [size for at, size in enumerate(x.shape) if at not in axes]
    terms = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, math.prod(x.shape[at] for at in axes))
    sums = running_sums(terms, -1)[..., -1:].sum(-1)
    return np.expand_dims(sums, axes) if keepdims else np.asarray(sums)


def is_integral(value: Any) -> bool:
    """Whether the value is an array of integers or bools. A list is taken as float64."""
    return hasattr(value, "dtype") and not hasattr(value, "unpack") and plain(value).dtype.kind in "iub"


def number(value: Any) -> Array:
    """Converts an operand of an op that also works on integers: integers and bools stay, and floats become float64."""
    return plain(value) if is_integral(value) else wide(value)


def moved(value: Any) -> Array:
    """Copies an operand of an op that only moves data: floats become float64, and other types stay."""
    array = plain(value)
    return wide(array) if "float" in array.dtype.name or isinstance(value, list | tuple) else array.copy()


def scalar(value: float, like: Any) -> Array:
    """Rounds a scalar to the type that the array `like` is computed in (f64 or f32), and returns it in float64."""
    return wide(value if plain(like).dtype.itemsize == 8 else np.float32(value))


OPS: dict[str, Callable[..., Any]] = {}
"""The functions that the package exports, by name."""


def exported(function: Callable[..., Array]) -> Callable[..., Array]:
    """Decorator that adds a function to the package's exports, as it is."""
    function.__module__ = "fuelcpu.reference"  # Pickles name it.
    OPS[function.__name__] = function
    return function


def op_with_several_results(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator that exports an op. It then always returns arrays, and gives no warnings for infinities and NaN."""

    function.__doc__ = function.__doc__ or f"What `fuelcpu.ops.{function.__name__}` computes, in float64."

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
        return (
            tuple(np.asarray(x, order="C") for x in result) if type(result) is tuple else np.asarray(result, order="C")
        )

    return exported(wrapped)


def op(function: Callable[..., Any]) -> Callable[..., Array]:
    """Decorator that does what `op_with_several_results` does, and adds an `out=` parameter."""
    quiet = op_with_several_results(function)

    @functools.wraps(function)
    def wrapped(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        result = quiet(*args, **kwargs)
        if out is None:
            return result
        with np.errstate(all="ignore"):
            out[...] = result[0] if type(result) is tuple else result
        return (out, *result[1:]) if type(result) is tuple else out

    signature, keyword = (
        inspect.signature(function),
        inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None),
    )
    wrapped.__signature__ = signature.replace(parameters=[*signature.parameters.values(), keyword])  # type: ignore[attr-defined]
    return exported(wrapped)
