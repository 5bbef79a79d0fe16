"""The backend's options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fuelcpu._core import scalars
from fuelcpu._core.errors import error_prefix
from fuelcpu._core.weight_formats import precision_name


class Options(NamedTuple):
    freeze: bool
    precision: str | None
    strict: bool = False


def parse(given: Mapping[str, Any] | None) -> Options:
    """Checks the `options` of `torch.compile`. A `precision` implies `freeze`."""
    given = given or {}
    with error_prefix("fuelcpu"):
        for name in given:
            scalars.one_of("an option", name, Options._fields)
        freeze, precision = scalars.flag("freeze", given.get("freeze", False)), precision_name(given.get("precision"))
        return Options(freeze or bool(precision), precision, scalars.flag("strict", given.get("strict", False)))
