"""`fuelcpu-bench`: each op's time, rate and error, with NumPy beside it."""

from fuelcpu.bench._command import main

__all__ = ["main"]
