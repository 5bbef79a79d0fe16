"""ONNX's element types."""

from functools import cache

from fuelcpu._core.dtypes import Dtype, as_dtype
from fuelcpu.onnx._errors import Unsupported

_TYPES = {
    1: ("float", "f32"), 2: ("uint8", "u8"), 3: ("int8", "i8"), 4: ("uint16", "u16"), 5: ("int16", "i16"),
    6: ("int32", "i32"), 7: ("int64", "i64"), 9: ("bool", "bool"), 10: ("float16", "f16"), 11: ("double", "f64"),
    12: ("uint32", "u32"), 13: ("uint64", "u64"), 16: ("bfloat16", "bf16"), 17: ("float8e4m3fn", "f8e4m3"),
    19: ("float8e5m2", "f8e5m2"),
}  # fmt: skip
"""ONNX's name and ours for each type, by ONNX's code."""

TYPE_CODES = frozenset(_TYPES)
NIBBLES = {21: "u8", 22: "i8"}
"""The 4-bit integer types, which only a constant may have, and the byte type that each is widened to on loading."""


@cache
def dtype_of(code: int) -> Dtype:
    if code not in _TYPES:
        raise Unsupported(f"fuelcpu lacks ONNX's element type {code}")
    return as_dtype(_TYPES[code][1])


def code_of(dtype: Dtype) -> int:
    return next(code for code in _TYPES if dtype_of(code) == dtype)


def tensor_name(code: int) -> str:
    return f"tensor({_TYPES[code][0]})"


def dtype_named(name: str) -> Dtype:
    return dtype_of({tensor_name(code): code for code in _TYPES}[name])
