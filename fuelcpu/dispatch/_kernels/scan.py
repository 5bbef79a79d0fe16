"""State-space scans, and the convolution along time that goes with them."""

import math

from fuelcpu._core import routines, scalars
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, check_chunk_size
from fuelcpu.dispatch._kernels.entry import Flag, Flops, Operands, Size, kernel, keys


def _per_update(flops: int, *sizes: str) -> Flops:
    return lambda shapes, params: flops * math.prod(params[name] for name in ("batch", *sizes))


def _scan(call: Operands, *sizes: int) -> Fields:
    named = zip(("batch", "length", "heads", "head_dim", "state_dim", "groups"), sizes, strict=True)
    return {"dtype": call.dtype, "initial_dtype": call.dtype, **dict(named)}


@kernel(
    "selective_scan",
    routines.SELECTIVE_SCAN,
    "u delta a b c out",
    keys("T T T T T T"),
    flops=_per_update(16, "seqlen", "dim", "dstate"),
)
def _selective(call: Operands, batch: Size, seqlen: Size, dim: Size, dstate: Size, delta_softplus: Flag) -> Fields:
    return _scan(call, batch, seqlen, dim, 1, dstate, 1) | {"softplus": delta_softplus}


@kernel(
    "ssd_chunk_scan",
    routines.SSD_SCAN,
    "x dt a b c out",
    keys("T T T T T T"),
    flops=_per_update(4, "seqlen", "heads", "head_dim", "state_dim"),
)
def _ssd(
    call: Operands, batch: Size, seqlen: Size, heads: Size, head_dim: Size, state_dim: Size, chunk_size: Size
) -> Fields:
    check_chunk_size(chunk_size, seqlen)
    return _scan(call, batch, seqlen, heads, head_dim, state_dim, heads)


@kernel(
    "causal_conv1d",
    routines.CAUSAL_CONV,
    "x weight bias out",
    keys("T T T T"),
    flops=_per_update(2, "channels", "seq_out", "kernel"),
)
def _causal_conv(
    call: Operands, batch: Size, channels: Size, seq_in: Size, seq_out: Size, kernel: Size, use_silu: Flag
) -> Fields:
    if seq_in != seq_out + scalars.integer("kernel", kernel, 1) - 1:
        raise FuelValueError(f"seq_in is {seq_in}, expected {seq_out + kernel - 1}: seq_out + kernel - 1")
    sizes = {"batch": batch, "channels": channels, "length": seq_out, "taps": kernel}
    return {"dtype": call.dtype, "padded": True, "activation": "silu" if use_silu else "identity", **sizes}
