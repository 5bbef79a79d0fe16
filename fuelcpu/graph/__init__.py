"""`fuelcpu.compile`: traces a function of ops once, and replays it in one C call. See docs/compile.md."""

from fuelcpu.graph._compiled import Compiled, compile
from fuelcpu.graph._ir import Step
from fuelcpu.graph._plan import Plan
from fuelcpu.graph._profile import Profile
from fuelcpu.graph._traced import Traced, TracingError
from fuelcpu.graph._user_kernels import call

__all__ = ["Compiled", "Plan", "Profile", "Step", "Traced", "TracingError", "call", "compile"]
