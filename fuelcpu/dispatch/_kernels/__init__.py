"""The kernel list, from which `byte_kernels`, its type stub and the dispatch keys are all derived.

Each kernel is a preset of a general C routine: it fixes some of the routine's parameters and renames others.
"""

from typing import Any

from fuelcpu._core import routines
from fuelcpu._core.geometry import Fields
from fuelcpu._core.native import ffi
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
from fuelcpu.dispatch._kernels.entry import KERNELS, Kernel, Key, Operands, Real, Signed, Sizes, keys, with_parameters

__all__ = ["KERNELS", "Kernel", "Key", "Operands", "named_kernels", "plain_kernel"]


def _parameter(kind: Any) -> Any:
    return Sizes if kind.kind == "array" else Real if kind.cname == "double" else Signed


def plain_kernel(routine: routines.Routine) -> Kernel:
    """Makes the default entry for a float routine with no preset. It takes the C struct's fields, except dtypes."""
    writes = routine.writes.split()
    buffers = [*routine.reads.split(), writes[0]]
    words = routine.key.split() or ["T"] * sum(not word.endswith("?") for word in buffers) + ["W"] * len(writes[1:])
    pattern, further = words[: len(words) - len(writes[1:])], words[len(words) - len(writes[1:]) :]
    other = next((word for word in pattern[:-1] if word != "T"), "")
    dtypes = [name for name in routine.required if name.endswith("dtype")]

    def preset(call: Operands, **params: Any) -> Fields:
        return {name: other if name in ("index_dtype", "uniform_dtype") else call.dtypes[0] for name in dtypes} | params

    fields = {name: field.type for name, field in ffi.typeof(f"fc_{routine.name}_params").fields}
    numbers = {name: _parameter(kind) for name, kind in routine.required.items() if name not in dtypes}
    optional = {
        name: _parameter(kind)
        for name, kind in fields.items()
        if name not in routine.required and not name.endswith("dtype")
    }
    preset = with_parameters(preset, numbers, optional)
    return Kernel(
        routine.name, routine, " ".join(buffers), keys(" ".join(pattern)), preset, name=None, further=tuple(further)
    )


_preset = {kernel.routine for kernel in KERNELS}
KERNELS += [plain_kernel(routine) for routine in routines.ROUTINES if routine.in_table and routine not in _preset]


def named_kernels() -> dict[str, tuple[Kernel, Key]]:
    """Each name in `byte_kernels`, with its entry and dtypes."""
    return {name: (kernel, key) for kernel in KERNELS for name, key in kernel.names().items()}
