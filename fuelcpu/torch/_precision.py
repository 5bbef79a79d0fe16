"""The form in which a frozen weight is kept."""

import torch

from fuelcpu import PackedWeight, ops
from fuelcpu._core.errors import FuelValueError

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


def _choices(precision: str, is_rotated: bool) -> tuple[str, ...]:
    """Without a rotation, one scale for a whole row of real activations is too coarse."""
    wider = _BY_WIDTH[_BY_WIDTH.index(_WIDER.get(precision, precision)) :]
    return wider if precision == "int8" and not is_rotated else (precision, *wider)


def run_length(k: int) -> int:
    """Of the rotation for rows of k, or 0 if there is none."""
    return next((size for size in (128, 64) if k % size == 0), 0)


def suits_rotation(weight: torch.Tensor) -> bool:
    """A small layer would not repay rotating its input. f16 has too little range for balanced activations."""
    n, k = weight.shape
    return bool(run_length(k)) and min(n, k) >= 128 and weight.dtype in (torch.float32, torch.bfloat16)


def packed(precision: str | None, weight: torch.Tensor, use: str, balance: torch.Tensor | None = None) -> PackedWeight:
    if use == "convolution":
        return ops.pack(weight if weight.ndim == 4 else weight.unsqueeze(2))
    if precision is None or use == "exact" or weight.dtype == torch.float64:
        return ops.pack(weight)
    dtype = weight.dtype
    if balance is not None:
        weight = torch.from_numpy(ops.hadamard(weight.float(), 1 / balance.float(), run_length(weight.shape[1])))
    for format in () if precision == "bf16" or use == "wide" else _choices(precision, balance is not None):
        try:
            return ops.pack(ops.quantize(weight, format))
        except FuelValueError:
            continue  # Its rows are not whole blocks, or it is not finite.
    return ops.pack(weight if dtype == torch.float16 else ops.cast(weight, "bf16"))
