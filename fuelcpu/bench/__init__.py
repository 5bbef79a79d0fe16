"""`fuelcpu-bench`: each kernel's time, rate and error, beside its peers and the machine's limits."""

from fuelcpu._core.pickled_names import publish as _publish
from fuelcpu.bench._command import main

__all__ = ["main"]

_publish(__name__, __all__)
