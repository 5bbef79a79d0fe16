"""The arithmetic of the Pool engine's bundles. Each reads partitioned memory, and gives f32 rows, one for each lane."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import ITEM_BYTES
from fuelcpu._core.errors import FuelTypeError
from fuelcpu._core.geometry import Fields
from fuelcpu.dispatch._kernels.entry import Flag, Operands, Real, Size, kernel, keys

_WALK_KEYS = ("dtype", "partition_bytes", "offset", "steps", "nums")


def _walk(name: str, value: Any) -> Fields:
    if not isinstance(value, Mapping) or value.keys() != {*_WALK_KEYS}:
        raise FuelTypeError(f"{name} is {value!r}, expected a dict of {', '.join(_WALK_KEYS)}")
    fields: Fields = {key: scalars.size(key, value[key]) for key in ("partition_bytes", "offset")}
    fields |= {
        key: [scalars.integer(key, x) for x in scalars.sequence(key, value[key], 4)] for key in ("steps", "nums")
    }
    return fields | {"dtype": scalars.one_of("dtype", value["dtype"], ITEM_BYTES)}


Walk = Annotated[Fields, _walk, "Mapping[str, Any]"]


def _bundle(routine: routines.Routine, buffers: str, key: str) -> Callable[[Callable[..., Fields]], Any]:
    def flops(shapes: Any, params: Mapping[str, Any]) -> int:
        return routine.count_flops({}, [(params["lanes"], *params["x"]["nums"])])

    return kernel(routine.name, routine, buffers, keys(key, [""]), name=None, flops=flops)


@_bundle(routines.BUNDLE_LOAD, "memory out", "u8 f32")
@_bundle(routines.BUNDLE_STORE, "values dest", "f32 u8")
@_bundle(routines.BN_AGGREGATE, "memory out", "u8 f32")
def _one_walk(call: Operands, lanes: Size, x: Walk) -> Fields:
    return {"lanes": lanes, "x": x}


@_bundle(routines.BN_STATS, "memory out", "u8 f32")
def _stats(call: Operands, lanes: Size, x: Walk, even_count: Real, odd_count: Real, transposed: Flag = False) -> Fields:
    return {"lanes": lanes, "x": x, "counts": [even_count, odd_count], "transposed": transposed}


@_bundle(routines.BN_GRADIENT_SUMS, "x_memory dy_memory means_and_inverses out", "u8 u8 f32 f32")
@_bundle(routines.BN_BACKPROP, "x_memory dy_memory latches out", "u8 u8 f32 f32")
def _two_walks(call: Operands, lanes: Size, x: Walk, dy: Walk) -> Fields:
    return {"lanes": lanes, "x": x, "dy": dy}
