"""The one kernel list.

Each entry presets a general C routine. `byte_kernels`, its type stub and the dispatch keys are derived from it.
"""

from typing import Any

from fuelcpu._core import routines
from fuelcpu._core.geometry import Fields
from fuelcpu.dispatch._kernels import (  # noqa: F401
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
)  # fmt: skip
from fuelcpu.dispatch._kernels.entry import KERNELS, Kernel, Key, Operands, Real, Signed, keys, with_parameters

__all__ = ["KERNELS", "Kernel", "Key", "Operands", "named_kernels", "plain_kernel"]


def plain_kernel(routine: routines.Routine) -> Kernel:
    """The entry of a routine on floats that has no other. Its params are the struct's required numbers."""

    def preset(call: Operands, **params: Any) -> Fields:
        return {"dtype": call.dtype, **params}

    buffers = f"{routine.reads} {routine.writes.split()[0]}"
    numbers = {name: Real if c.cname == "double" else Signed for name, c in routine.required.items() if name != "dtype"}
    pattern = "T " * sum(not word.endswith("?") for word in buffers.split())
    return Kernel(routine.name, routine, buffers, keys(pattern), with_parameters(preset, numbers), name=None)


_preset = {kernel.routine for kernel in KERNELS}
KERNELS += [plain_kernel(routine) for routine in routines.ROUTINES if routine not in {*_preset, routines.CHAIN}]


def named_kernels() -> dict[str, tuple[Kernel, Key]]:
    """Each name in `byte_kernels`, with its entry and dtypes."""
    return {name: (kernel, key) for kernel in KERNELS for name, key in kernel.names().items()}
