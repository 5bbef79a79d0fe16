"""Fits the polynomials of native/math/ and prints them as C initialisers.

Each is a weighted minimax fit, found by Lawson's iteration on Chebyshev nodes in 60-digit arithmetic.
Coefficients are rounded from the lowest power up, and the rest are refitted to absorb each rounding.

    python tools/fit_coefficients.py [NAME ...]
"""

import argparse
import struct
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 60
NODES, ITERATIONS = 240, 60

Function = Callable[..., mp.mpf]


class Fit(NamedTuple):
    """Minimises |weight(x) * (polynomial(x) - target(x))| between `low` and `high`."""

    target: Function
    weight: Function
    low: float
    high: float
    terms: dict[str, int]


HALF_LN2 = 0.3466

FITS = {
    # exp(r) = 1 + r + r^2 P(r)
    "EXP": Fit(
        lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.exp(r), -HALF_LN2, HALF_LN2, {"f32": 5, "f64": 10}
    ),
    # 2^f = 1 + f P(f), for the scans' decays, where it is the error relative to 2^f - 1 that builds up
    "DECAY": Fit(lambda f: (2**f - 1) / f, lambda f: f / (2**f - 1), -0.5, 0.5, {"f64": 7}),
    # 2^f, for weights that are then rounded to bf16
    "ROUGH_EXP2": Fit(lambda f: 2**f, lambda f: 2**-f, 0, 1, {"f32": 4}),
    # log(1 + w) = s P(s^2) with s = w / (2 + w), for w up to 1 in the scans' softplus
    "SOFTPLUS": Fit(lambda z: 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z), lambda z: 0.5, 0, 1 / 9, {"f64": 6}),
    # log(1 + f) = f + f^2 P(f)
    "LOG": Fit(lambda f: (mp.log1p(f) - f) / f**2, lambda f: abs(f**2 / mp.log1p(f)), -1 / 3, 1 / 3, {"f32": 8}),
    # 2 atanh(s) = 2s + 2s^3 / 3 + s^5 P(s^2). pow multiplies its error by up to the largest exponent.
    "ATANH": Fit(
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2,
        lambda z: z**2 / 2,
        0,
        0.02944,
        {"f32": 3, "f64": 7},
    ),
    # sin(r) = r + r^3 P(r^2), a little beyond pi/2 because the multiple of pi is rounded
    "SIN": Fit(
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z, lambda z: z / mp.sinc(mp.sqrt(z)), 0, 2.62, {"f32": 4, "f64": 8}
    ),
    # tanh(r) = r + r^3 P(r^2) for r up to ln 2 / 4
    "TANH": Fit(
        lambda z: (mp.tanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z, 0, HALF_LN2**2 / 4, {"f32": 2, "f64": 6}
    ),
    # atan(r) = r + r^3 P(r^2) for r up to 1/2
    "ATAN": Fit(lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z, 0, 0.25, {"f32": 5, "f64": 12}),
    # erf(x) = x + x P(x^2) for x below 1
    "ERF": Fit(
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        0,
        1,
        {"f32": 7, "f64": 12},
    ),
    # erfc(x) = exp(-x^2) P(1 / (x + 2) - 1/4) for x from 1 to 6
    "ERFC": Fit(
        lambda t: mp.erfc(1 / (t + 0.25) - 2) * mp.exp((1 / (t + 0.25) - 2) ** 2),
        lambda t: mp.exp(-((1 / (t + 0.25) - 2) ** 2)),
        1 / 8 - 0.25,
        1 / 3 - 0.25,
        {"f64": 13},
    ),
    # erfc(x) = exp(P(x - 1)) for x from 1 to 4
    "LOG_ERFC": Fit(lambda t: mp.log(mp.erfc(t + 1)), lambda t: mp.erfc(t + 1), 0, 3, {"f32": 6}),
    # The normal distribution's tail beyond x is exp(x P(x) - x^2 / 2) / 2. The floor on the weight keeps its
    # relative error small far out, where the absolute error no longer shows it.
    "NORMAL_TAIL": Fit(
        lambda x: mp.log(2 * mp.ncdf(-x)) / x + x / 2, lambda x: x * (mp.ncdf(-x) + 1e-5), 0, 6, {"f32": 9}
    ),
}


def rounded(value: mp.mpf, dtype: str) -> float:
    return float(value) if dtype == "f64" else struct.unpack("f", struct.pack("f", float(value)))[0]


def minimax(basis: list[list[mp.mpf]], wanted: list[mp.mpf]) -> list[mp.mpf]:
    """The combination of the `basis` columns with the smallest largest distance from `wanted`."""
    orthonormal, triangle = mp.qr(mp.matrix(basis), mode="skinny")
    projection = orthonormal.T * mp.matrix(wanted)
    # What least squares leaves is small and well conditioned, so float64 can level it.
    residual = np.array((mp.matrix(wanted) - orthonormal * projection).tolist(), float)[:, 0]
    columns, emphasis = np.array(orthonormal.tolist(), float), np.ones(len(wanted))
    for _ in range(ITERATIONS):
        root = np.sqrt(emphasis)
        correction = np.linalg.lstsq(columns * root[:, None], residual * root, rcond=None)[0]
        emphasis *= np.abs(residual - columns @ correction)
        emphasis /= emphasis.sum()
    return list(mp.lu_solve(triangle, projection + mp.matrix(correction.tolist())))


def solve(fit: Fit, dtype: str) -> tuple[list[float], float]:
    """The coefficients, lowest power first, and the weighted error that they leave."""
    middle, radius = mp.mpf(fit.low + fit.high) / 2, mp.mpf(fit.high - fit.low) / 2
    nodes = [middle + radius * mp.cospi(mp.mpf(2 * i + 1) / (2 * NODES)) for i in range(NODES)]
    basis = [[fit.weight(x) * x**power for power in range(fit.terms[dtype])] for x in nodes]
    wanted = [fit.weight(x) * fit.target(x) for x in nodes]
    coefficients = []
    for power in range(fit.terms[dtype]):
        rest = [row[power:] for row in basis]
        if len(rest[0]) == 1:
            best = mp.fdot([row[0] for row in rest], wanted) / mp.fsum(row[0] ** 2 for row in rest)
        else:
            best = minimax(rest, wanted)[0]
        coefficients.append(rounded(best, dtype))
        wanted = [value - coefficients[-1] * row[power] for value, row in zip(wanted, basis, strict=True)]
    return coefficients, float(max(map(abs, wanted)))


def normal_tail_pieces(terms: int = 5, pieces: int = 32) -> list[list[float]]:
    """For each power of r, its coefficient in the tail beyond n / 4 + r. The last piece is zero."""
    columns = []
    for middle in (mp.mpf(n) / 4 for n in range(pieces - 1)):
        fit = Fit(
            lambda r, x=middle: mp.ncdf(-x - r),
            lambda r, x=middle: 1 / mp.ncdf(-x - r),
            -1 / 8 if middle else 0,
            1 / 8,
            {"f32": terms},
        )
        columns.append(solve(fit, "f32")[0])
    return [[*row, 0.0] for row in zip(*columns, strict=True)]


def literal(value: float, dtype: str) -> str:
    digits, exponent = value.hex().split("p")
    return f"{digits.rstrip('0').rstrip('.')}p{int(exponent)}{'f' if dtype == 'f32' else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*FITS, "TAIL_PIECES"]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; all by default")
    for name in parser.parse_args().names or names:
        if name not in FITS:
            rows = (", ".join(literal(c, "f32") for c in row) for row in normal_tail_pieces())
            print(f"static const float {name}[][32] = {{{{{'}, {'.join(rows)}}}}};")
            continue
        for dtype in FITS[name].terms:
            coefficients, error = solve(FITS[name], dtype)
            print(f"// {dtype}: error {error / (2.0**-24 if dtype == 'f32' else 2.0**-53):.2f} unit roundoffs")
            print(f"static const real {name}[] = {{{', '.join(literal(c, dtype) for c in coefficients)}}};")


if __name__ == "__main__":
    main()
