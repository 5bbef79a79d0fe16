"""Checks whether a device's result for an op, or for a fused kernel, is right. See docs/checking.md.

There is no tolerance to choose. Each element gets an allowance: an error bound that is derived from the inputs, and
from a `Profile` of the arithmetic that the device may use.

`compare` checks one op, and `function` a fused kernel. `explore` searches for inputs on which a kernel fails, and
`audit_torch` checks each op of a PyTorch program as it runs.
"""

from fuelcpu._core.pickled_names import publish as _publish
from fuelcpu.check._audit import Audit, audit_torch
from fuelcpu.check._command import main
from fuelcpu.check._explore import explore, replay
from fuelcpu.check._functions.trial import assert_function, function
from fuelcpu.check._judge.compare import Mismatch, assert_matches, compare
from fuelcpu.check._matrix_units import emulate_matmul
from fuelcpu.check._report import Report
from fuelcpu.check._rules.arithmetic import Profile

__all__ = [
    "Audit",
    "Mismatch",
    "Profile",
    "Report",
    "assert_function",
    "assert_matches",
    "audit_torch",
    "compare",
    "emulate_matmul",
    "explore",
    "function",
    "main",
    "replay",
]

_publish(__name__, __all__)
