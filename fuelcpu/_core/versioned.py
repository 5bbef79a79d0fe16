"""Reads the JSON files that fuelcpu writes."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelValueError


def read_versioned(path: str | PathLike[str], version: int, writer: str, *required: str) -> dict[str, Any]:
    """The file's fields but for `format_version`. It may be in UTF-16, as PowerShell redirects output."""
    try:
        fields = json.loads(Path(path).read_bytes())
    except ValueError:
        fields = None
    if isinstance(fields, dict):
        scalars.one_of("format_version", fields.pop("format_version", None), [version])
        if fields.keys() >= set(required):
            return fields
    raise FuelValueError(f"it is not a whole report, expected the output of {writer}")
