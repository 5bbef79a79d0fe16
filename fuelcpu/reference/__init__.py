"""Every op in plain float64, with the signatures of `fuelcpu.ops` and none of its code.

Results are float64, or the op's own integer or bool type. The functions assume valid arguments.
"""

from fuelcpu.reference._elementwise import add, cast, mul, silu, silu_mul
from fuelcpu.reference._move import contiguize, index_select, write_slice
from fuelcpu.reference._products import attention, linear, pack
from fuelcpu.reference._reduce import argmax
from fuelcpu.reference._rows import rms_norm, rope, softmax

__all__ = [
    "add",
    "argmax",
    "attention",
    "cast",
    "contiguize",
    "index_select",
    "linear",
    "mul",
    "pack",
    "rms_norm",
    "rope",
    "silu",
    "silu_mul",
    "softmax",
    "write_slice",
]
