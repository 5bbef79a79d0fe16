"""Fast, portable CPU kernels for machine learning. The array functions are in `fuelcpu.ops`."""

from fuelcpu import _threadpoolctl, ops
from fuelcpu._errors import FuelError, FuelIndexError, FuelMemoryError, FuelTypeError, FuelValueError
from fuelcpu._interop import to_torch
from fuelcpu._runtime import get_num_threads, isa, set_num_threads, supported_isas
from fuelcpu._storage import CpuStorageBytes
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._quantized import QuantizedWeight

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
    "get_num_threads",
    "isa",
    "ops",
    "set_num_threads",
    "supported_isas",
    "to_torch",
]

_threadpoolctl.register_when_imported()
