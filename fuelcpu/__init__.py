"""Fast, portable CPU kernels for machine learning. The array functions are in `fuelcpu.ops`."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from fuelcpu import _threadpoolctl, ops
from fuelcpu._errors import FuelError, FuelIndexError, FuelMemoryError, FuelTypeError, FuelValueError
from fuelcpu._interop import to_torch
from fuelcpu._runtime import get_num_threads, isa, set_num_threads, supported_isas
from fuelcpu._storage import CpuStorageBytes
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._quantized import QuantizedWeight

if _TYPE_CHECKING:
    from fuelcpu.graph import compile

__version__ = "0.1.0"

__all__ = [
    "CpuStorageBytes",
    "FuelError",
    "FuelIndexError",
    "FuelMemoryError",
    "FuelTypeError",
    "FuelValueError",
    "PackedWeight",
    "QuantizedWeight",
    "compile",
    "get_num_threads",
    "isa",
    "ops",
    "set_num_threads",
    "supported_isas",
    "to_torch",
]

_threadpoolctl.register_when_imported()


def __getattr__(name: str) -> _Any:
    """The other modules load on first use, to keep the import short."""
    if name == "compile":
        return _import_module("fuelcpu.graph").compile
    if name in ("check", "graph", "pool", "bench", "byte_kernels", "dispatch", "pbp", "reference"):
        return _import_module(f"fuelcpu.{name}")
    raise AttributeError(f"module 'fuelcpu' has no attribute {name!r}")
