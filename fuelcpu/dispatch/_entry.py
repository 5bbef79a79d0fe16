"""A table's entries, their operands and their metadata."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuelcpu._core.dtypes import ITEM_BYTES, as_dtype, short_name
from fuelcpu._core.errors import FuelTypeError, FuelValueError, error_prefix
from fuelcpu._core.layout import Layout, as_layout
from fuelcpu._core.storage import CpuStorageBytes

Params = Mapping[str, Any] | None


def dtype_tag(dtype: Any) -> str:
    tag = dtype if isinstance(dtype, str) and dtype in ITEM_BYTES else short_name(as_dtype(dtype))
    if tag not in ITEM_BYTES and tag != "bool":
        raise FuelTypeError(f"dtype is {tag}, expected one of {', '.join(ITEM_BYTES)}")
    return "u8" if tag == "bool" else tag


@dataclass(frozen=True)
class Storage:
    """An operand of a dispatch call: bytes and their dtype. `dtype` is converted to a short name such as "f32"."""

    bytes: CpuStorageBytes
    dtype: str

    def __post_init__(self) -> None:
        with error_prefix("Storage"):
            if not isinstance(self.bytes, CpuStorageBytes):
                raise FuelTypeError(f"bytes is a {type(self.bytes).__name__}, expected a CpuStorageBytes")
            object.__setattr__(self, "dtype", dtype_tag(self.dtype))


@dataclass(frozen=True)
class Capabilities:
    """What an entry supports. With `strided_input`, it reads its inputs by their layouts' strides."""

    strided_input: bool = False


@dataclass(frozen=True)
class Precision:
    """The reproducibility and the error bounds that an entry promises. A bound of None promises nothing."""

    bit_stable_on_same_hardware: bool = True
    max_ulp: float | None = None
    max_relative: float | None = None
    max_absolute: float | None = None
    notes: str = ""


@dataclass(frozen=True)
class Cost:
    """An estimate of one call's work."""

    flops: int = 0
    bytes_moved: int = 0
    kernel_overhead_ns: int = 0


KernelFunction = Callable[[Sequence[Storage], Sequence[Storage], Sequence[Layout], Params], object]
CostFunction = Callable[[Sequence[tuple[int, ...]], Sequence[str], Params], Cost]


def check_operands(inputs: Any, outputs: Any, layouts: Any) -> None:
    for name, storages in (("inputs", inputs), ("outputs", outputs)):
        if not isinstance(storages, list | tuple) or not all(isinstance(item, Storage) for item in storages):
            raise FuelTypeError(f"{name} is {storages!r}, expected a list of Storage")
    if not outputs:
        raise FuelValueError("got 0 outputs, expected at least 1")
    if not isinstance(layouts, list | tuple):
        raise FuelTypeError(f"layouts is a {type(layouts).__name__}, expected a list of Layout")
    if len(layouts) != (count := len(inputs) + len(outputs)):
        raise FuelValueError(f"got {len(layouts)} layouts, expected {count}: the inputs', then the outputs'")
    for at, layout in enumerate(layouts):
        as_layout(f"layouts[{at}]", layout)


@dataclass(frozen=True, eq=False)
class Entry:
    """One implementation of a key. Call it as `entry(inputs, outputs, layouts, params)`."""

    op: str
    dtypes: tuple[str, ...]
    backend: str
    precision: Precision
    capabilities: Capabilities
    source: str
    _function: KernelFunction = field(repr=False)
    _cost: CostFunction | None = field(repr=False)
    _address: int = field(default=0, repr=False)
    """The address of a C function that a compiled plan can call without Python, or 0 if there is none."""

    def __call__(
        self, inputs: Sequence[Storage], outputs: Sequence[Storage], layouts: Sequence[Layout], params: Params = None
    ) -> None:
        with error_prefix(self.op):
            check_operands(inputs, outputs, layouts)
            if params is not None and not isinstance(params, Mapping):
                raise FuelTypeError(f"params is a {type(params).__name__}, expected a dict or None")
            self._function(inputs, outputs, layouts, params)

    def cost(self, layouts: Sequence[Layout], params: Params = None) -> Cost:
        """Estimates the work of a call with these layouts and parameters."""
        with error_prefix(self.op):
            shapes = [as_layout(f"layouts[{at}]", layout).shape for at, layout in enumerate(layouts)]
            return self._cost(shapes, self.dtypes, params) if self._cost else Cost()
