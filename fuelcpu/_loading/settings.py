"""Reads a quantization_config, whose values may be of any type, and refuses the settings that we do not know."""

from collections.abc import Collection
from typing import Any

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelValueError

Settings = dict[str, Any]

_TYPE_NAMES = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}

COMMON = {"quant_method", "modules_to_not_convert", "modules_to_convert", "ignored_layers", "dequantize"}
"""Settings that any method may have. They can be ignored, since the tensors show which layers are quantised."""


def typed(name: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise FuelValueError(f"{name} is {value!r}, expected {_TYPE_NAMES[kind]}")
    return value


def get(settings: Settings, name: str, kind: type, default: Any = None) -> Any:
    """Returns a setting after checking its type, or `default` if the setting is absent or null."""
    return default if settings.get(name) is None else typed(name, settings[name], kind)


def check_choice(settings: Settings, name: str, choices: Collection[str]) -> str | None:
    """Returns a setting in lower case, after checking that it is one of `choices`, or None if it is absent."""
    value = get(settings, name, str)
    return None if value is None else scalars.one_of(name, value.lower(), choices)


def refuse_unknown(settings: Settings, known: Collection[str]) -> None:
    """Raises for an unknown setting that is not off or empty, since it may change what the tensors mean."""
    for name, value in settings.items():
        if name not in known and value is not False and value not in (None, "", [], {}):
            raise FuelValueError(f"the setting {name} is {value!r}, which is not supported")
