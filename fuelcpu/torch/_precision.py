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


def _choices(precision: str) -> tuple[str, ...]:
    return precision, *_BY_WIDTH[_BY_WIDTH.index(_WIDER.get(precision, precision)) :]


def packed(weight: torch.Tensor, use: str, precision: str | None) -> PackedWeight:
    if use == "convolution":
        return ops.pack(weight if weight.ndim == 4 else weight.unsqueeze(2))
    if precision is None or weight.dtype == torch.float64:
        return ops.pack(weight)
    for format in _choices(precision) if precision != "bf16" else ():
        try:
            return ops.pack(ops.quantize(weight, format))
        except FuelValueError:
            continue  # Its rows are not whole blocks, or it is not finite.
    return ops.pack(ops.cast(weight, "bf16") if weight.dtype == torch.float32 else weight)
