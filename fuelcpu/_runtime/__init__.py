"""Runs what the compiler made: binds a program to a call's sizes, places its temporaries, and replays it in C."""

from typing import Any

from fuelcpu._core import runtime
from fuelcpu._runtime.callbacks import as_callback
from fuelcpu._runtime.placement import Temporaries
from fuelcpu._runtime.profile import Profile, profile_of
from fuelcpu._runtime.program import BoundProgram, Program, Relocations, StepFailure, Timing
from fuelcpu._runtime.program_cache import ProgramCache
from fuelcpu._runtime.report import Report, Table, host_step_entry, timed_steps
from fuelcpu._runtime.steps import ExternalStep, Segment, Step

__all__ = [
    "BoundProgram", "ExternalStep", "Profile", "Program", "ProgramCache", "Relocations", "Report", "Segment", "Step",
    "StepFailure", "Table", "Temporaries", "Timing", "as_callback", "host_step_entry", "profile_of", "timed_steps",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Pickles of version 0.1.0 name this module for the functions that are now in `fuelcpu._core.runtime`."""
    return getattr(runtime, name)
