"""Fast, portable CPU kernels for machine learning. The array functions are in `fuelcpu.ops`."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from fuelcpu import ops
from fuelcpu._core import pickled_names as _pickled_names
from fuelcpu._core import pool_control as _pool_control
from fuelcpu._core.errors import FuelError, FuelIndexError, FuelMemoryError, FuelTypeError, FuelValueError
from fuelcpu._core.interop import to_torch
from fuelcpu._core.runtime import get_num_threads, isa, set_num_threads, supported_isas
from fuelcpu._core.storage import CpuStorageBytes
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._quantized import QuantizedWeight

if _TYPE_CHECKING:
    from fuelcpu._loading import load_weights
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
    "load_weights",
    "ops",
    "set_num_threads",
    "supported_isas",
    "to_torch",
]

_pool_control.register_when_imported()
_pickled_names.publish(__name__, globals().keys() & __all__)
_pickled_names.forward_moved_modules()


def __getattr__(name: str) -> _Any:
    """Imports the other subpackages on first use, to keep `import fuelcpu` fast."""
    if name == "compile":
        return _import_module("fuelcpu.graph").compile
    if name == "load_weights":
        globals()[name] = _import_module("fuelcpu._loading").load_weights
        _pickled_names.publish(__name__, [name])
        return globals()[name]
    if name in ("check", "graph", "pool", "bench", "byte_kernels", "dispatch", "pbp", "reference", "torch", "onnx"):
        return _import_module(f"fuelcpu.{name}")
    raise AttributeError(f"module 'fuelcpu' has no attribute {name!r}")
