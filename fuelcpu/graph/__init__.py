"""`fuelcpu.compile`: traces a pure function of ops, and replays it in one C call. See docs/compile.md."""

from fuelcpu._runtime import Profile, Step
from fuelcpu.graph._compiled import Compiled, compile
from fuelcpu.graph._errors import TracingError
from fuelcpu.graph._plan import Plan
from fuelcpu.graph._traced import Traced
from fuelcpu.graph._user_kernels import call

__all__ = ["Compiled", "Plan", "Profile", "Step", "Traced", "TracingError", "call", "compile"]

call.__module__ = compile.__module__ = __name__
