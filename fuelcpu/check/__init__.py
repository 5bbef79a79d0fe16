"""Says whether a device's output is right, with an allowance derived for each element. See docs/checking.md."""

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
