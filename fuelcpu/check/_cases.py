"""Writes and reads the .npz file that holds a test case from `explore`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from fuelcpu import QuantizedWeight
from fuelcpu._core import scalars
from fuelcpu._core.array_files import from_raw, open_arrays
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.versioned import converted, parse_versioned
from fuelcpu._core.weight_formats import FORMATS, Coding
from fuelcpu.check._rules.arithmetic import Profile
from fuelcpu.ops._quantized import matrix_shape

_CASE_VERSION = 3
_VERSION_OF_PROFILE_FIELD = {"winograd": 2, "gpu": 3, "quantized_activations": 3}


class _WeightCoding(TypedDict, total=False):
    format: str | None
    shape: list[int]
    block_size: int
    scale: float


class _Case(TypedDict):
    op: str
    options: dict[str, Any]
    arrays: dict[str, tuple[str, list[int]]]
    """The dtype and shape of each array."""
    groups: NotRequired[dict[str, _WeightCoding]]
    """The inputs that are made of several arrays: a quantised weight, or a list, whose coding is empty."""


def save_case(path: Path, op: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Writes a case. Each array is stored as raw bytes, and the entry `case` is JSON that describes them.

    Version 2 adds `groups`, for an input that is a list or a quantised weight, and the profile's `winograd`. Version 3
    adds its `gpu` and `quantized_activations`. A case is written in the oldest version that holds it.
    """
    arrays, groups = dict[str, Array](), dict[str, Any]()
    for at, x in enumerate(inputs):
        if isinstance(x, np.ndarray):
            arrays[str(at)] = x
        else:
            arrays |= {f"{at}.{place}": part for place, part in enumerate(getattr(x, "_parts", x))}
            groups[str(at)] = (
                {} if isinstance(x, list | tuple) else dict(zip(Coding._fields[:4], x._coding, strict=False))
            )
    arrays |= {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    plain, profile = {name: x for name, x in options.items() if name not in arrays}, asdict(options["profile"])
    profile = {
        name: x for name, x in profile.items() if name not in _VERSION_OF_PROFILE_FIELD or x != getattr(Profile(), name)
    }
    version = max(1 + bool(groups), *(_VERSION_OF_PROFILE_FIELD.get(name, 1) for name in profile))
    head: dict[str, Any] = {"format_version": version} | ({"groups": groups} if version > 1 else {})
    kinds = {name: [short_name(x.dtype), x.shape] for name, x in arrays.items()}
    text = json.dumps(
        head | {"op": op, "options": plain | {"profile": profile}, "arrays": kinds},
        default=lambda x: x.item() if isinstance(x, np.generic) else np.dtype(x).name,
    )
    stored: dict[str, Any] = {name: np.frombuffer(x.tobytes(), np.uint8) for name, x in arrays.items()}
    with path.open("wb") as file:
        np.savez_compressed(file, case=np.array(text), **stored)


def _weight(coding: dict[str, Any], parts: list[Array]) -> QuantizedWeight:
    format, shape = scalars.one_of("a weight's format", coding.get("format"), FORMATS), coding.setdefault("shape", ())
    parts = [*scalars.sequence(f"a {format} weight's arrays", parts, 1 + len(FORMATS[format].extras))]
    return QuantizedWeight._of(Coding(**coding)._replace(shape=matrix_shape(shape)), *parts)


def load_case(path: Path) -> tuple[str, list[Any], dict[str, Any]]:
    """Returns the op's name, the inputs and the options that `save_case` wrote."""
    with open_arrays(path) as (_, stored):
        if "case" not in stored:
            raise FuelValueError("it holds no case, expected a .npz from Report.save")
        case = parse_versioned(str(stored.pop("case")()), _CASE_VERSION, "Report.save", _Case)
        arrays: dict[str, Any] = {}
        for name, (dtype, shape) in case["arrays"].items():
            data = stored[scalars.one_of("an array's name", name, stored)]()
            arrays[name] = from_raw(data, dtype, scalars.sizes(f"the shape of {name}", shape))
        for at, coding in case.get("groups", {}).items():
            parts = [arrays.pop(name) for name in list(arrays) if name.startswith(f"{at}.")]
            arrays[at] = _weight({**coding}, parts) if coding else parts
        profile = converted(case["options"].get("profile"), Profile)
    inputs = [arrays.pop(name) for name in sorted(filter(str.isdigit, arrays), key=int)]
    return case["op"], inputs, case["options"] | arrays | {"profile": profile}
