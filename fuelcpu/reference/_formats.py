"""Decodes quantised weights, element by element as the formats define them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NF4_VALUES = np.array(
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ]
)  # fmt: skip

# Each block's fields in order, with their sizes in bytes. Those of two bytes are f16.
_FIELDS = {
    "q4_0": {"d": 2, "qs": 16},
    "q4_1": {"d": 2, "m": 2, "qs": 16},
    "q5_0": {"d": 2, "qh": 4, "qs": 16},
    "q5_1": {"d": 2, "m": 2, "qh": 4, "qs": 16},
    "q8_0": {"d": 2, "qs": 32},
    "q8_1": {"d": 2, "s": 2, "qs": 32},
    "q2_k": {"sc": 16, "qs": 64, "d": 2, "dmin": 2},
    "q3_k": {"hm": 32, "qs": 64, "sc": 12, "d": 2},
    "q4_k": {"d": 2, "dmin": 2, "sc": 12, "qs": 128},
    "q5_k": {"d": 2, "dmin": 2, "sc": 12, "qh": 32, "qs": 128},
    "q6_k": {"ql": 128, "qh": 64, "sc": 16, "d": 2},
}


def _bits(field: Array, byte: Any, first: Any, width: int) -> Any:
    return field[:, byte].astype(np.int64) >> first & (1 << width) - 1


def _small_block(format: str, b: dict[str, Array]) -> Any:
    if format.startswith("q8"):
        return b["d"] * b["qs"].view(np.int8)
    e = np.arange(32)
    code = _bits(b["qs"], e % 16, e // 16 * 4, 4) + (16 * _bits(b["qh"], e // 8, e % 8, 1) if "qh" in b else 0)
    return b["d"] * code + b["m"] if "m" in b else b["d"] * (code - (16 if "qh" in b else 8))


def _large_block(format: str, b: dict[str, Array]) -> Any:
    e, sc = np.arange(256), b["sc"]
    lane, run, group, half, quarter = e % 32, e // 32, e // 16, e // 128, e // 32 % 4
    if format == "q6_k":
        low = _bits(b["ql"], 64 * half + quarter % 2 * 32 + lane, quarter // 2 * 4, 4)
        return b["d"] * sc.view(np.int8)[:, group] * (low + 16 * _bits(b["qh"], 32 * half + lane, 2 * quarter, 2) - 32)
    if format in ("q2_k", "q3_k"):
        code = _bits(b["qs"], 32 * half + lane, 2 * quarter, 2)
        if format == "q2_k":
            return b["d"] * _bits(sc, group, 0, 4) * code - b["dmin"] * _bits(sc, group, 4, 4)
        scale = _bits(sc, group % 8, group // 8 * 4, 4) + 16 * _bits(sc, 8 + group % 4, group // 4 * 2, 2)
        return b["d"] * (scale - 32) * (code + 4 * _bits(b["hm"], lane, run, 1) - 4)
    code = _bits(b["qs"], run // 2 * 32 + lane, run % 2 * 4, 4) + (
        16 * _bits(b["qh"], lane, run, 1) if "qh" in b else 0
    )
    scale = np.where(run < 4, _bits(sc, run, 0, 6), _bits(sc, run + 4, 0, 4) + 16 * _bits(sc, run - 4, 6, 2))
    minimum = np.where(run < 4, _bits(sc, run + 4, 0, 6), _bits(sc, run + 4, 4, 4) + 16 * _bits(sc, run, 6, 2))
    return b["d"] * scale * code - b["dmin"] * minimum


def decode_nf4(packed: Array, absmax: Array, block_size: int) -> Array:
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), 2 * packed.shape[1])
    return np.asarray(NF4_VALUES[codes] * absmax.repeat(block_size).reshape(codes.shape))


def decode(w: Any) -> Array:
    """The float64 values of anything with the attributes of a `QuantizedWeight`."""
    return _decoded_rows(w).reshape(w.shape)


def _decoded_rows(w: Any) -> Array:
    if w.format == "nf4":
        return decode_nf4(w.data, w.absmax, w.block_size)
    if w.format == "int8":
        return np.asarray(w.data.view(np.int8) * w.scales.astype(np.float64)[:, None])
    if w.format == "f8e4m3":
        exponent, fraction = w.data >> 3 & 15, w.data & 7
        size = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10.0), fraction * 2.0**-9)
        return np.asarray(np.where(w.data & 127 == 127, np.nan, size) * np.where(w.data & 128, -w.scale, w.scale))
    sizes = _FIELDS[w.format]
    parts = np.split(w.data.reshape(-1, sum(sizes.values())), np.cumsum(list(sizes.values()))[:-1], 1)
    fields = {
        name: part.copy().view("<f2").astype(np.float64) if sizes[name] == 2 else part.copy()
        for name, part in zip(sizes, parts, strict=True)
    }
    return np.asarray((_large_block if w.format.endswith("k") else _small_block)(w.format, fields))
