"""The file that holds a case from `explore`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.array_files import from_raw, open_arrays
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.versioned import parse_versioned
from fuelcpu.check._arithmetic import Profile

_CASE_VERSION = 1
_SCHEMA = {
    "op": str,
    "options": {"profile": {f"{item.name}?": bool for item in fields(Profile)}, "*": object},
    "arrays": {"*": [object]},
}


def save_case(path: Path, op: str, inputs: Sequence[Array], options: Mapping[str, Any]) -> None:
    """The arrays go as bytes, and `case` is JSON that says what they are."""
    arrays = {str(at): x for at, x in enumerate(inputs)} | {
        name: x for name, x in options.items() if isinstance(x, np.ndarray)
    }
    plain = {name: x for name, x in options.items() if name not in arrays}
    kinds = {name: [short_name(x.dtype), x.shape] for name, x in arrays.items()}
    text = json.dumps(
        {"format_version": _CASE_VERSION, "op": op, "options": plain, "arrays": kinds},
        default=lambda x: asdict(x) if is_dataclass(x) else x.item() if isinstance(x, np.generic) else np.dtype(x).name,  # type: ignore[arg-type]
    )
    stored: dict[str, Any] = {name: np.frombuffer(x.tobytes(), np.uint8) for name, x in arrays.items()}
    with path.open("wb") as file:
        np.savez_compressed(file, case=np.array(text), **stored)


def load_case(path: Path) -> tuple[str, list[Array], dict[str, Any]]:
    with open_arrays(path) as (_, stored):
        if "case" not in stored:
            raise FuelValueError("it holds no case, expected a .npz from Report.save")
        case, arrays = parse_versioned(str(stored.pop("case")()), _CASE_VERSION, "Report.save", _SCHEMA), {}
        for name, kind in case["arrays"].items():
            dtype, shape = scalars.sequence(f"arrays.{name}", kind, 2)
            data = stored[scalars.one_of("an array's name", name, stored)]()
            arrays[name] = from_raw(data, dtype, scalars.sizes(f"the shape of {name}", shape))
    inputs = [arrays.pop(name) for name in list(arrays) if name.isdigit()]
    return case["op"], inputs, case["options"] | arrays
