"""The tensors of one quantised layer."""

from collections.abc import Callable
from typing import Any, TypeVar

from fuelcpu import QuantizedWeight
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError

_Choice = TypeVar("_Choice")

Maker = Callable[[], Any]
"""Makes a weight when it is asked for."""


class Layer:
    """The tensors whose names start with `prefix`. Taking one removes it from `tensors`."""

    def __init__(self, tensors: dict[str, Array], prefix: str) -> None:
        self.tensors, self.prefix = tensors, prefix

    def take(self, suffix: str, rank: int | None = None) -> Array:
        if (tensor := self.take_optional(suffix, rank)) is None:
            raise FuelValueError(f"it lacks {self.prefix}{suffix}, or that tensor is empty")
        return tensor

    def take_optional(self, suffix: str, rank: int | None = None) -> Array | None:
        """Removes and returns a tensor, or None if it is absent or empty: some tools store an empty one for none."""
        if (tensor := self.tensors.pop(self.prefix + suffix, None)) is None or not tensor.size:
            return None
        if rank is not None and tensor.ndim != rank:
            raise FuelValueError(f"{self.prefix}{suffix} has shape {tensor.shape}, expected rank {rank}")
        return tensor

    def only(self, what: str, fitting: set[_Choice]) -> _Choice:
        """Returns the one choice that fits this layer, out of the several that a config may describe, or raises."""
        if len(fitting) != 1:
            raise FuelValueError(f"the config gives {len(fitting)} {what} that fit {self.prefix}, expected one")
        return fitting.pop()


Joiners = dict[str, Callable[[Layer], Maker]]
"""Maps each name suffix that marks a quantised layer to the function that joins the layer's tensors into a weight."""


def maker(convert: Callable[..., Any], *given: Any) -> Maker:
    """Defers the conversion of a layer's tensors. `convert` is one of the functions of `ops._sources`."""
    return lambda: QuantizedWeight._of(*convert(*given))
