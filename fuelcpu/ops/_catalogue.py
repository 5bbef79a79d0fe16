"""Every op and formula of `fuelcpu.ops`. Importing this loads all the families."""

from fuelcpu import ops
from fuelcpu.ops._formulas import FORMULAS
from fuelcpu.ops._registry import LOADED

__all__ = ["FORMULAS", "OPS"]

dir(ops)

OPS = dict(sorted(LOADED.items(), key=lambda item: item[1].body.__module__))
"""In one order, whichever family was used first."""
