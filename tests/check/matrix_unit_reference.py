"""A matrix unit's rule in exact fractions, one element at a time. It shares no code or table with the emulator."""

import math
from fractions import Fraction

import numpy as np

# (block, window, kept, the least exponent that is aligned to)
AMPERE = {"f16": (8, 24, 23, -132), "bf16": (8, 24, 23, -132), "f32": (4, 24, 23, -132)}
HOPPER = {"f16": (16, 25, 23, -133), "bf16": (16, 25, 23, -133), "f32": (8, 25, 23, -133)}
RULES = {
    "v100": {"f16": (4, 23, 23, -999)},
    "a100": AMPERE,
    "ada": AMPERE | dict.fromkeys(["f8e4m3", "f8e5m2"], (16, 13, 13, -999)),
    "h100": HOPPER | dict.fromkeys(["f8e4m3", "f8e5m2"], (32, 13, 13, -999)),
    "b200": HOPPER | dict.fromkeys(["f8e4m3", "f8e5m2"], (32, 25, 23, -999)),
}
LEAST = {"f32": -126, "bf16": -126, "f16": -14, "f8e4m3": -6, "f8e5m2": -14}


def exponent(x, dtype):
    return max(math.frexp(x)[1] - 1, LEAST[dtype])


def on_grid(x, power, rounding=math.trunc):
    return rounding(x / Fraction(2) ** power) * Fraction(2) ** power


def chain(a, b, total, gpu, dtype, accumulator):
    block, window, kept, floor = RULES[gpu][dtype]
    floor = floor if accumulator == "f32" or window == 13 else 4 - window
    for at in range(0, len(a), block):
        pairs = [(x, y) for x, y in zip(a[at : at + block], b[at : at + block], strict=True) if x and y]
        exponents = [exponent(x, dtype) + exponent(y, dtype) for x, y in pairs]
        top = max([floor, *exponents, *[exponent(total, accumulator)] * bool(total)])
        total = sum(on_grid(term, top - window) for term in [total, *(x * y for x, y in pairs)])
        if accumulator == "f16":
            total = on_grid(total, exponent(total, "f16") - 10, round)
        else:
            total = on_grid(total, exponent(total, "f32") - kept)
    return np.float32(float(total))


def dot(a, b, c, gpu, dtype, accumulator="f32", promote_every=None, split_k=1):
    a, b = ([Fraction(float(x)) for x in row] for row in (a, b))
    if dtype == "f32":
        a, b = ([on_grid(x, exponent(x, "f32") - 10) for x in row] for row in (a, b))
    span, total = math.ceil(len(a) / 128 / split_k) * 128, np.float32(0)
    for start in range(0, len(a), span):
        part = np.float32(0)
        for at in range(start, min(start + span, len(a)), promote_every or span):
            some = slice(at, min(at + (promote_every or span), start + span))
            part += chain(a[some], b[some], Fraction(0 if at else float(c)), gpu, dtype, accumulator)
        total += part
    return total
