"""The one kernel list.

Each entry presets a general C routine. The C table of routines, `byte_kernels`, its type stub and the
dispatch keys are all derived from it. The build imports it, so it needs neither NumPy nor the extension.
"""

from fuelcpu._kernel_list import (  # noqa: F401
    attention,
    conv,
    elementwise,
    matmul,
    move,
    pool_engine,
    probe,
    quantized,
    reduce,
    rows,
    scan,
)
from fuelcpu._kernel_list.elementwise import FORMULAS
from fuelcpu._kernel_list.entry import KERNELS, Kernel, Key, Operands

__all__ = ["FORMULAS", "KERNELS", "Kernel", "Key", "Operands", "named_kernels"]


def named_kernels() -> dict[str, tuple[Kernel, Key]]:
    """Each name in `byte_kernels`, with its entry and dtypes."""
    return {name: (kernel, key) for kernel in KERNELS for name, key in kernel.names().items()}
