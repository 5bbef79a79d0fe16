"""What was released keeps working. `public_names.txt` only grows: run this file at a release, to add what is new."""

import enum
import importlib
import inspect
import re
from pathlib import Path

PINNED = Path(__file__).with_name("public_names.txt")
MODULES = ["", ".ops", ".reference", ".dispatch", ".graph", ".check", ".pool", ".pbp", ".bench", ".byte_kernels"]


def parameters(value):
    if isinstance(value, enum.EnumType):  # whose signature changes with Python's version
        return ""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return ""
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(plain))


def members(name, value):
    yield name, parameters(value)
    if inspect.isclass(value):
        own = (key for base in value.__mro__ if base.__module__.startswith("fuelcpu") for key in vars(base))
        yield from ((f"{name}.{key}", parameters(getattr(value, key))) for key in own if not key.startswith("_"))


def public_names():
    modules = [importlib.import_module(f"fuelcpu{suffix}") for suffix in MODULES]
    return dict(
        entry
        for module in modules
        for name in module.__all__
        for entry in members(f"{module.__name__}.{name}".removeprefix("fuelcpu."), getattr(module, name))
    )


def pinned_names():
    return dict(re.fullmatch(r"([\w.]+)(.*)", line).groups() for line in PINNED.read_text().splitlines())


def test_every_released_name_keeps_its_parameters():
    assert pinned_names().items() - public_names().items() == set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{name}{text}\n" for name, text in sorted((public_names() | pinned_names()).items())))
