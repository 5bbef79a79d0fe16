"""The arithmetic of the Pool engine's bundles. Each reads partitioned memory, and gives f32 rows, one for each lane."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from fuelcpu import _scalars
from fuelcpu._dtype_names import ITEM_BYTES
from fuelcpu._errors import FuelTypeError
from fuelcpu._geometry import Fields
from fuelcpu._kernel_list.entry import Flag, Flops, Operands, Real, Size, kernel, keys

_WALK_KEYS = ("dtype", "partition_bytes", "offset", "steps", "nums")


def _walk(name: str, value: Any) -> Fields:
    if not isinstance(value, Mapping) or value.keys() != {*_WALK_KEYS}:
        raise FuelTypeError(f"{name} is {value!r}, expected a dict of {', '.join(_WALK_KEYS)}")
    fields: Fields = {key: _scalars.size(key, value[key]) for key in ("partition_bytes", "offset")}
    fields |= {
        key: [_scalars.integer(key, x) for x in _scalars.sequence(key, value[key], 4)] for key in ("steps", "nums")
    }
    return fields | {"dtype": _scalars.one_of("dtype", value["dtype"], ITEM_BYTES)}


Walk = Annotated[Fields, _walk, "Mapping[str, Any]"]


def _per_element(flops: int) -> Flops:
    return lambda shapes, params: int(flops * params["lanes"] * math.prod(params["x"]["nums"]))


def _bundle(op: str, buffers: str, key: str, flops: int) -> Callable[[Callable[..., Fields]], Callable[..., Fields]]:
    return kernel(op, op, buffers, keys(key, [""]), name=None, works_in="f32", flops=_per_element(flops))


@_bundle("bundle_load", "memory out", "u8 f32", 0)
@_bundle("bundle_store", "values dest", "f32 u8", 0)
@_bundle("bn_aggregate", "memory out", "u8 f32", 6)
def _one_walk(call: Operands, lanes: Size, x: Walk) -> Fields:
    return {"lanes": lanes, "x": x}


@_bundle("bn_stats", "memory out", "u8 f32", 7)
def _stats(call: Operands, lanes: Size, x: Walk, even_count: Real, odd_count: Real, transposed: Flag = False) -> Fields:
    return {"lanes": lanes, "x": x, "counts": [even_count, odd_count], "transposed": transposed}


@_bundle("bn_gradient_sums", "x_memory dy_memory means_and_inverses out", "u8 u8 f32 f32", 7)
@_bundle("bn_backprop", "x_memory dy_memory latches out", "u8 u8 f32 f32", 6)
def _two_walks(call: Operands, lanes: Size, x: Walk, dy: Walk) -> Fields:
    return {"lanes": lanes, "x": x, "dy": dy}
