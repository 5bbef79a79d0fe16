"""Reads the JSON that fuelcpu writes, as a dataclass or a `TypedDict` whose annotations are the schema."""

import json
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelValueError

Kind = TypeVar("Kind")


def _refuse_misspelt_keys(found: dict[str, Any], kind: Any) -> None:
    """Unknown keys are ignored, so a misspelt optional field would silently take its default."""
    from difflib import get_close_matches

    unknown = found.keys() - kind.__annotations__.keys()
    for name in (name for name in kind.__annotations__ if name not in found):
        if near := get_close_matches(name, unknown, 1, 0.8):
            raise FuelValueError(f"it has {near[0]}, expected {name}")


def converted(found: Any, kind: type[Kind]) -> Kind:
    """Checks parsed JSON against `kind`. The strings "nan" and "inf" count as numbers, since JSON lacks them."""
    import msgspec

    if isinstance(found, dict):
        _refuse_misspelt_keys(found, kind)
    try:
        return msgspec.convert(found, kind, strict=False)
    except msgspec.ValidationError as error:
        raise FuelValueError(str(error)) from None


def parse_versioned(text: str | bytes, version: int, writer: str, kind: type[Kind]) -> Kind:
    """Parses JSON with any `format_version` up to `version`. Bytes may be UTF-16, which PowerShell's `>` writes."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FuelValueError(f"it is not JSON, expected the output of {writer}: {error}") from None
    if not isinstance(fields, dict) or "format_version" not in fields:
        raise FuelValueError(f"it has no format_version, expected the output of {writer}")
    scalars.one_of("format_version", fields.pop("format_version"), range(1, version + 1))
    return converted(fields, kind)


def read_versioned(path: str | PathLike[str], version: int, writer: str, kind: type[Kind]) -> Kind:
    return parse_versioned(Path(path).read_bytes(), version, writer, kind)
