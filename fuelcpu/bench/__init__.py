"""`fuelcpu-bench`: each kernel's time, rate and error, beside its peers and the machine's limits."""

from fuelcpu.bench._command import main

__all__ = ["main"]
