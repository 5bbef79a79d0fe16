"""Reads the JSON that fuelcpu writes, and holds it to a schema.

A schema is `str`, `int`, `float`, `bool` or `object`; a list of one schema; or a dict of them. In a dict, a key that
ends in "?" may be absent or null. Keys that it lacks are dropped, unless "*" gives a schema for them.
"""

import json
import reprlib
from os import PathLike
from pathlib import Path
from typing import Any

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelValueError

_EXPECTED = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
}


def _fields(where: str, found: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    from difflib import get_close_matches

    known = {key.removesuffix("?"): key for key in schema if key != "*"}
    others, fields = [name for name in found if name not in known], {}
    for name, key in known.items():
        if name not in found and (near := get_close_matches(name, others, 1, 0.8)):
            raise FuelValueError(f"it has {where}{near[0]}, expected {where}{name}")
        if name not in found and name == key:
            raise FuelValueError(f"it lacks {where}{name}")
        if name == key or found.get(name) is not None:
            fields[name] = _conformed(where + name, found[name], schema[key])
    return fields | {name: _conformed(where + name, found[name], schema["*"]) for name in others if "*" in schema}


def _conformed(where: str, value: Any, schema: Any) -> Any:
    kind = schema if isinstance(schema, type) else type(schema)
    # JSON has one kind of number, and no NaN or infinity.
    if kind is float and ((type(value) is int and abs(value) < 1e308) or value in ("nan", "inf", "-inf")):
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if kind not in (object, type(value)):
        raise FuelValueError(
            f"{where} is {'null' if value is None else reprlib.repr(value)}, expected {_EXPECTED[kind]}"
        )
    if kind is list:
        return [_conformed(f"{where}[{at}]", item, schema[0]) for at, item in enumerate(value)]
    return _fields(f"{where}.", value, schema) if kind is dict else value


def parse_versioned(text: str | bytes, version: int, writer: str, schema: dict[str, Any]) -> dict[str, Any]:
    """The fields but for `format_version`. Bytes may be in UTF-16, as PowerShell redirects output."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FuelValueError(f"it is not JSON, expected the output of {writer}: {error}") from None
    if not isinstance(fields, dict) or "format_version" not in fields:
        raise FuelValueError(f"it has no format_version, expected the output of {writer}")
    scalars.one_of("format_version", fields.pop("format_version"), range(1, version + 1))
    return _fields("", fields, schema)


def read_versioned(path: str | PathLike[str], version: int, writer: str, schema: dict[str, Any]) -> dict[str, Any]:
    return parse_versioned(Path(path).read_bytes(), version, writer, schema)
