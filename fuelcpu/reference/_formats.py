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

_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel() + 0.0
_NON_LINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_FP4 = np.outer([1, -1], np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4], np.float32)).ravel() + 0.0
_TABLES = {"nf4": NF4_VALUES, "fp4": _FP4, "e2m1": np.copysign(_E2M1, 7.5 - np.arange(16)), "affine4": np.arange(16.0)}

# Each block's fields in order, with their sizes in bytes. Those named d, dmin and m are f16.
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
    "iq4_nl": {"d": 2, "qs": 16},
    "iq4_xs": {"d": 2, "sh": 2, "sl": 4, "qs": 128},
    "mxfp4": {"x": 1, "qs": 16},
    "nvfp4": {"s": 4, "qs": 32},
    "tq1_0": {"qs": 52, "d": 2},
    "tq2_0": {"qs": 64, "d": 2},
}


def _bits(field: Array, byte: Any, first: Any, width: int) -> Any:
    """Extracts `width` bits, starting at bit `first`, from that `byte` of each block's field."""
    return field[:, byte].astype(np.int64) >> first & (1 << width) - 1


def _small_block(format: str, b: dict[str, Array]) -> Any:
    """Decodes GGML's 32-element blocks. Here and below, `b` has the blocks' fields and `e` numbers the elements."""
    if format.startswith("q8"):
        return b["d"] * b["qs"].view(np.int8)
    e = np.arange(32)
    code = _bits(b["qs"], e % 16, e // 16 * 4, 4) + (16 * _bits(b["qh"], e // 8, e % 8, 1) if "qh" in b else 0)
    return b["d"] * code + b["m"] if "m" in b else b["d"] * (code - (16 if "qh" in b else 8))


def _large_block(format: str, b: dict[str, Array]) -> Any:
    """Decodes the 256-element blocks of GGML's k-quants."""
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


def _e4m3(codes: Array) -> Any:
    exponent, fraction = codes >> 3 & 15, codes & 7
    return np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10.0), fraction * 2.0**-9)


def _signed_e4m3(codes: Array) -> Any:
    return np.where(codes & 127 == 127, np.nan, _e4m3(codes)) * np.where(codes & 128, -1, 1)


def _table_block(format: str, b: dict[str, Array]) -> Any:
    """Decodes the GGML formats whose 4-bit codes index a table of values."""
    e = np.arange(2 * b["qs"].shape[1])
    if format == "nvfp4":
        scale = np.where(b["s"] == 127, 0, _e4m3(b["s"]))[:, e // 16]
        return scale * _E2M1[_bits(b["qs"], e // 16 * 8 + e % 8, e // 8 % 2 * 4, 4)]
    code, run = _bits(b["qs"], e // 32 * 16 + e % 16, e // 16 % 2 * 4, 4), e // 32
    if format == "mxfp4":
        return 2.0 ** (b["x"] - 127.0) * _E2M1[code]
    if format == "iq4_nl":
        return b["d"] * _NON_LINEAR[code]
    scale = _bits(b["sl"], run // 2, run % 2 * 4, 4) + 16 * _bits(b["sh"], run // 4, run % 4 * 2, 2)
    return b["d"] * (scale - 32) * _NON_LINEAR[code]


def _ternary_block(format: str, b: dict[str, Array]) -> Any:
    e = np.arange(256)
    if format == "tq2_0":
        return b["d"] * (_bits(b["qs"], e // 128 * 32 + e % 32, e // 32 % 4 * 2, 2) - 1)
    byte = np.select([e < 160, e < 240], [e % 32, 32 + e % 16], 48 + e % 4)
    place = np.select([e < 160, e < 240], [e // 32, e // 16 - 10], (e - 240) // 4)
    return b["d"] * (3 * (_bits(b["qs"], byte, 0, 8) * 3**place % 256) // 256 - 1)


def _scaled_rows(w: Any) -> Any:
    k = w.shape[-1]
    if w.format in _TABLES:
        levels = _TABLES[w.format][np.stack([w.data & 15, w.data >> 4], -1).reshape(-1, k)]
    else:
        levels = w.data.astype(np.float64) if w.format == "affine8" else _signed_e4m3(w.data)
    block = np.arange(k) // w.block_size
    values = (levels - w.zero_points[:, block] if "affine" in w.format else levels) * w.absmax[:, block]
    return values if getattr(w, "columns", None) is None else values[:, w.columns.argsort()]


def decode_nf4(packed: Array, absmax: Array, block_size: int) -> Array:
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), 2 * packed.shape[1])
    return np.asarray(NF4_VALUES[codes] * absmax.repeat(block_size).reshape(codes.shape))


def _int16_rows(w: Any) -> Array:
    """Decodes the int16 format. A block is its codes, padded to an even number, and then its f32 scale."""
    width = 2 * w.block_size + 4
    blocks = [w.data[:, at : at + width].copy() for at in range(0, w.data.shape[1], width)]
    values = [x.view("<i2")[:, :-2] * x.view("<f4")[:, -1:].astype(np.float64) for x in blocks]
    return np.concatenate([np.zeros((len(w.data), 0)), *values], 1)[:, : w.shape[-1]]


def decode(w: Any) -> Array:
    """Returns the float64 values of anything that has the attributes of a `QuantizedWeight`."""
    return _decoded_rows(w).reshape(w.shape)


def _decoded_rows(w: Any) -> Array:
    if w.format in (*_TABLES, "affine8", "f8e4m3_blocks"):
        return np.asarray(_scaled_rows(w))
    if w.format == "int8":
        return np.asarray(w.data.view(np.int8) * w.scales.astype(np.float64)[:, None])
    if w.format == "int16":
        return _int16_rows(w)
    if w.format == "f8e4m3":
        return np.asarray(_signed_e4m3(w.data) * w.scale)
    sizes = _FIELDS[w.format]
    parts = np.split(w.data.reshape(-1, sum(sizes.values())), np.cumsum(list(sizes.values()))[:-1], 1)
    fields = {
        name: part.copy().view("<f2").astype(np.float64) if name in ("d", "dmin", "m") else part.copy()
        for name, part in zip(sizes, parts, strict=True)
    }
    if not w.format.startswith("q"):
        return np.asarray((_ternary_block if w.format.startswith("tq") else _table_block)(w.format, fields))
    return np.asarray((_large_block if w.format.endswith("k") else _small_block)(w.format, fields))
