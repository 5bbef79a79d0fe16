"""The form in which a frozen weight is kept."""

import random
from contextlib import suppress

import torch
import torch.nn.functional as F

from fuelcpu import PackedWeight, ops
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.runtime import rounding_pays
from fuelcpu.ops._packed import pack_for_rotation, pack_for_rounding

_LEAST_WEIGHT = 1e-3  # Below it, the f16 scales of blocks underflow.
_BY_WIDTH = ("q2_k", "q3_k", "q4_k", "q4_0", "q4_1", "q5_k", "q5_0", "q5_1", "q6_k", "q8_0")
_WIDER = {
    "nf4": "q4_0",
    "mxfp4": "q4_0",
    "iq4_nl": "q4_0",
    "iq4_xs": "q4_0",
    "int8": "q8_0",
    "f8e4m3": "q8_0",
    "q8_1": "q8_0",
}


def _choices(precision: str) -> tuple[str, ...]:
    """Without a rotation, int8's one scale for a whole row of real activations is too coarse."""
    wider = _BY_WIDTH[_BY_WIDTH.index(_WIDER.get(precision, precision)) :]
    return wider if precision == "int8" else (precision, *wider)


def _suits_rotation(weight: torch.Tensor) -> bool:
    """A small layer would not repay rotating its input."""
    n, k = weight.shape
    return bool(k % 64 == 0 and min(n, k) >= 128)


def _balance(weight: torch.Tensor) -> torch.Tensor:
    """What x is multiplied by, and the weight divided by, before both are rotated.

    A channel with huge activations tends to have small weights, so the norms of the columns stand in for data. The
    signs keep a constant row from becoming one outlier.
    """
    norms = F.normalize(weight).norm(dim=0)
    signs = weight.new_tensor(random.Random(0).choices([-1, 1], k=len(norms)))
    return (norms / norms.median()).nan_to_num(1).clamp(1 / 64, 64) ** (2 / 3) * signs


def _rotated(weight: torch.Tensor) -> PackedWeight:
    balance, size = _balance(weight := weight.float()), 64 if weight.shape[1] % 128 else 128
    return pack_for_rotation(ops.quantize(ops.hadamard(weight, 1 / balance, size), "int8"), balance, size)


def _in_bf16(weight: torch.Tensor, use: str) -> PackedWeight:
    """A convolution reuses its weights, so they gain from bf16 only where its arithmetic does."""
    if weight.dtype != torch.float32 or (use in ("filters", "pointwise") and not rounding_pays()):
        return ops.pack(weight)
    return pack_for_rounding(weight if use == "filters" else ops.cast(weight, "bf16"))


def packed(precision: str | None, weight: torch.Tensor, use: str, is_outer: bool = False) -> PackedWeight:
    if use == "filters" and weight.ndim == 3:
        weight = weight.unsqueeze(2)
    if precision is None or weight.dtype == torch.float64:
        return ops.pack(weight)
    if precision == "int8" and use in ("layer", "pointwise") and _suits_rotation(weight):
        with suppress(FuelValueError):  # It is not finite.
            return _in_bf16(weight, use) if is_outer else _rotated(weight)
    takes_blocks = (
        precision != "bf16" and use in ("layer", "experts") and max(map(abs, weight.aminmax())) >= _LEAST_WEIGHT
    )
    for format in _choices(precision) if takes_blocks else ():
        with suppress(FuelValueError):  # Its rows are not whole blocks, or it is not finite.
            return ops.pack(ops.quantize(weight, format))
    return _in_bf16(weight, use)
