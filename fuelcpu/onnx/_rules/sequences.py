"""Sequences. At compile time a sequence is a list of tensors, so each length needs a plan of its own."""

from itertools import accumulate
from typing import Any

import numpy as np

from fuelcpu._compiler.arrays import sliced, with_axis
from fuelcpu.onnx._rules.common import axis_of, expect
from fuelcpu.onnx._rules.table import Number, Numbers, Raw, Site, translates
from fuelcpu.onnx._rules.views import concat


def _position(position: Any, count: int, spare: int = 0) -> int:
    expect(-count <= (position := int(position)) < count + spare, f"the position {position} is outside {count} tensors")
    return int(position + count * (position < 0))


@translates("SequenceEmpty")
def _empty(site: Site, *, dtype: int = 1) -> list[Any]:
    return []


@translates("SequenceConstruct")
def _construct(site: Site, *tensors: Raw) -> list[Any]:
    return [*tensors]


@translates("SequenceLength")
def _length(site: Site, tensors: Raw) -> Any:
    return np.array(len(tensors), np.int64)


@translates("SequenceAt")
def _at(site: Site, tensors: Raw, position: Number) -> Any:
    return tensors[_position(position, len(tensors))]


@translates("SequenceInsert")
def _insert(site: Site, tensors: Raw, tensor: Raw, position: Number = None) -> list[Any]:
    at = len(tensors) if position is None else _position(position, len(tensors), 1)
    return [*tensors[:at], tensor, *tensors[at:]]


@translates("SequenceErase")
def _erase(site: Site, tensors: Raw, position: Number = None) -> list[Any]:
    at = _position(-1 if position is None else position, len(tensors))
    return [*tensors[:at], *tensors[at + 1 :]]


@translates("SplitToSequence")
def _split(site: Site, x: Raw, split: Numbers = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    x = site.as_value(x)
    size = x.shape[axis := axis_of(axis, x.ndim)]
    if split is None and not keepdims:
        return [x[(*[slice(None)] * axis, at)] for at in range(size)]
    if split is None or not site.inputs[1].shape:
        part = split[0] if split else 1
        expect(part > 0, "split is not positive")
        split = [part] * (size // part) + ([size % part] if size % part else [])
    expect(sum(split) == size, "the parts do not add up to the axis")
    return [sliced(x, axis, end - part, end) for part, end in zip(split, accumulate(split), strict=True)]


@translates("ConcatFromSequence")
def _concat(site: Site, tensors: Raw, *, axis: int, new_axis: int = 0) -> Any:
    expect(tensors, "the sequence is empty")
    return concat(site, *(with_axis(x, axis) if new_axis else x for x in tensors), axis=axis)


@translates("OptionalHasElement")
def _has_element(site: Site, x: Raw = None) -> Any:
    return np.array(x is not None)


@translates("OptionalGetElement")
def _get_element(site: Site, x: Raw) -> Any:
    return x
