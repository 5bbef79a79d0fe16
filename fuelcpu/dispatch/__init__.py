"""The dispatch table: kernels by `(op, dtypes, backend)`, for executors. See docs/byte-kernels.md."""

from fuelcpu._core.layout import Layout
from fuelcpu._core.pickled_names import publish as _publish
from fuelcpu.dispatch._builtin import _call, _cost, default_table  # noqa: F401
from fuelcpu.dispatch._entry import Capabilities, Cost, Entry, Precision, Storage
from fuelcpu.dispatch._kernels.entry import _listed  # noqa: F401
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

_publish(__name__, [*__all__, "_call", "_cost", "_listed"])  # A pickled table refers to the three private ones.
