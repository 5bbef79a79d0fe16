"""Brings an op's arguments to the host, and binds them to its parameters."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from fuelcpu import PackedWeight, QuantizedWeight, ops, reference
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, Dtype, short_name
from fuelcpu._core.errors import FuelTypeError
from fuelcpu._core.interop import as_array, speaks_dlpack
from fuelcpu.ops._registry import OPS
from fuelcpu.ops._runner import INTEGRAL_OPERANDS

Rule = TypeVar("Rule", bound=Callable[["Arguments"], Any])

RULES: dict[str, Callable[["Arguments"], Any]] = {}


def rule(*judged: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Returns a decorator that registers a function as the rule for these ops.

    A rule takes a call's `Arguments`, and returns an `Expectation`, or a list with one for each result.
    """

    def add(function: Rule) -> Rule:
        RULES.update({op.__name__: function for op in judged})
        return function

    return add


def on_host(name: str, value: Any) -> Any:
    """Returns a tensor on any device as a NumPy array, and any other value as it is. `name` is its parameter's."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        value = value.get()
    elif hasattr(value, "devices"):  # JAX
        value = np.asarray(value)
    if speaks_dlpack(value):
        return as_array(name, value, name in INTEGRAL_OPERANDS)
    return [on_host(name, item) for item in value] if name == "arrays" and isinstance(value, list | tuple) else value


def has_floats(dtype: Dtype) -> bool:
    return "float" in dtype.name


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and has_floats(value.dtype)


def is_weight(value: Any) -> bool:
    return isinstance(value, PackedWeight | QuantizedWeight)


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def wide(value: Any) -> Array:
    """Returns the values as a float64 array. A packed or quantised weight is decoded."""
    if hasattr(value, "unpack"):
        value = value.unpack()
    return np.asarray(ops.dequantize(value) if isinstance(value, QuantizedWeight) else value, np.float64)


def finite(value: Any) -> Array:
    """Returns the values in float64, with 0 in place of each NaN and infinity.

    Results that are not finite need no allowance: they only have to be in the right places.
    """
    array = wide(value)
    return array if np.isfinite(array).all() else np.where(np.isfinite(array), array, 0)


class Arguments(dict[str, Any]):
    """One call of an op: all of its arguments except `out`, by parameter name, with the defaults filled in."""

    declared: Dtype | None = None
    """The dtype that the data had, if the arrays have since been widened."""
    whole: "Arguments | None" = None
    """The original call, if this one is a piece of it or a widened copy."""

    def __init__(self, op: str, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        self.op = scalars.one_of("op", op, sorted(OPS))
        self.definition = OPS[self.op]
        signature = inspect.signature(getattr(ops, op))
        try:
            bound = signature.bind(*args, **keywords)
        except TypeError as error:
            raise FuelTypeError(f"{op}: {error}, expected ({', '.join(signature.parameters)})") from None
        bound.apply_defaults()
        super().__init__({name: on_host(name, value) for name, value in bound.arguments.items() if name != "out"})

    @property
    def dtype(self) -> Dtype:
        """The dtype that the device computes on: the declared one, or else that of the first float operand."""
        if self.declared:
            return self.declared
        arrays = (x for value in self.values() for x in (value if isinstance(value, list) else [value]))
        quantized = any(map(is_weight, self.values()))
        return next((x.dtype for x in arrays if is_float(x)), np.dtype(np.float32 if quantized else np.float64))

    def changed(self, op: str | None = None, /, **changes: Any) -> "Arguments":
        """Returns a copy with some arguments replaced, and with another op if `op` is given."""
        other = Arguments(op or self.op, (), self | changes)
        other.declared, other.whole = self.declared, self.whole
        return other

    def general(self) -> "Arguments":
        """Rewrites `nf4_matmul` and `qmatmul` as calls of `linear`. Any other call is returned as it is."""
        if self.op == "nf4_matmul":
            rows, half = np.shape(self["packed"])
            weight = QuantizedWeight.from_nf4(self["packed"], self["absmax"], (rows, 2 * half), self["block_size"])
            return Arguments("linear", (self["x"], weight), {})
        return self.changed("linear") if self.op == "qmatmul" else self

    def widened(self) -> "Arguments":
        """Returns a copy with every float array in f64, and with a product's weights decoded."""
        costly = self.definition.costly
        changes = {name: wide(x) for name, x in self.items() if is_float(x) or (costly and is_weight(x))}
        if "arrays" in self:
            changes["arrays"] = [wide(x) if is_float(x) else x for x in self["arrays"]]  # type: ignore[assignment]
        other = self.changed(**changes)
        other.declared, other.whole = self.dtype, self.whole or self
        return other

    def in_one_type(self) -> "Arguments":
        """Converts the floats to f32 or f64 if our op would refuse them: for e5m2, or a bias of another dtype."""
        kinds = {short_name(x.dtype) for x in self.values() if is_float(x)}
        odd_bias = self.definition.costly and is_float(self.get("bias")) and self["bias"].dtype != self.dtype
        if self.op == "cast" or not (odd_bias or "f8e5m2" in kinds):
            return self
        other = self.mapped(lambda x: x.astype(np.float64 if "f64" in kinds else np.float32))
        other.declared = self.dtype
        return other

    def mapped(self, function: Callable[[Array], Array]) -> "Arguments":
        """Returns a copy with `function` applied to each float array."""
        return self.changed(**{name: function(x) for name, x in self.items() if is_float(x)})

    def run(self) -> Any:
        """Computes the call with our own kernels. An operand that the op writes to is copied first."""
        written = self.definition.writes
        return getattr(ops, self.op)(**self | ({written: np.array(self[written])} if written else {}))

    def run_reference(self) -> Any:
        """Computes the call in float64, with `fuelcpu.reference`."""
        return getattr(reference, self.op)(**self)
