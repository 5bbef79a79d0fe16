"""Kernels on arrays: NumPy's, ml_dtypes', and any CPU tensor that speaks DLPack. See docs/ops.md."""

from fuelcpu.ops._attention import attention
from fuelcpu.ops._elementwise import add, cast, mul, silu, silu_mul
from fuelcpu.ops._index import index_select
from fuelcpu.ops._move import contiguize, write_slice
from fuelcpu.ops._packed import pack
from fuelcpu.ops._products import linear
from fuelcpu.ops._reduce import argmax
from fuelcpu.ops._rows import rms_norm, rope, softmax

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
