"""The dispatch table: kernels by `(op, dtypes, backend)`, for executors. See docs/byte-kernels.md."""

from fuelcpu._core.layout import Layout
from fuelcpu.dispatch._builtin import default_table
from fuelcpu.dispatch._entry import Capabilities, Cost, Entry, Precision, Storage
from fuelcpu.dispatch._table import KernelTable, NoBackendForOp

__all__ = [
    "Capabilities",
    "Cost",
    "Entry",
    "KernelTable",
    "Layout",
    "NoBackendForOp",
    "Precision",
    "Storage",
    "default_table",
]
