"""The short names of the element types. The build reads this, so it needs no NumPy."""

NUMPY_NAMES = {
    "f32": "float32",
    "f64": "float64",
    "bf16": "bfloat16",
    "f16": "float16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}

ITEM_BYTES = {name: 1 if name.startswith("f8") else int(name.lstrip("bfiu")) // 8 for name in NUMPY_NAMES}

NARROW_FLOATS = ("bf16", "f16", "f8e4m3")
FLOATS = ("f32", "f64", *NARROW_FLOATS)
QUANTIZED_INPUTS = ("f32", "bf16", "f16")  # what a quantised weight can multiply
BATCH_NORM_INPUTS = ("f32", "bf16", "f16")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")  # the formulas that give bool
CASTABLE = (*FLOATS, "f8e5m2")
INTEGERS = tuple(name for name in NUMPY_NAMES if name not in CASTABLE)


def working_type(name: str) -> str:
    """The type that arithmetic on this float type is done in."""
    return "f64" if name == "f64" else "f32"


# Each GGML format, with the spelling that its byte kernel has.
GGML_FORMATS = {
    **{name: name for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q8_1")},
    **{"q2_k": "q2k", "q3_k": "q3k", "q4_k": "q4_k_m", "q5_k": "q5k", "q6_k": "q6k"},
}
