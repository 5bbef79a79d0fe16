"""What was released keeps working. `public_names.txt` only grows: run this file at a release, to add what is new."""

import enum
import importlib
import inspect
import itertools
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


def still_takes(old, new):
    """Parameters may gain defaults, and optional ones may be added where they move no other."""
    old, new = (
        [x for x in re.findall(r"(?:[^,() ]|\(.*?\))(?:[^,()]|\(.*?\))*", text[1:-1]) if x != "/"]
        for text in (old, new)
    )
    new = [name if (name := x.partition("=")[0]) in old else x for x in new]
    positional = [*itertools.takewhile(lambda x: not x.startswith("*"), old)]
    added = [x for x in new if x not in old]
    return new[: len(positional)] == positional and {*old} <= {*new} and all("=" in x or x[0] == "*" for x in added)


def test_every_released_name_keeps_its_parameters():
    now = public_names()
    assert [name for name, old in pinned_names().items() if name not in now or not still_takes(old, now[name])] == []


def test_a_change_that_breaks_a_call_is_noticed():
    old = "(x, n=(1, 2), *, out=None)"
    assert still_takes(old, "(x=0, n=(1, 2), axis=-1, *, out=None)")
    for new in (
        "(x, axis=-1, n=(1, 2), *, out=None)",
        "(x, n=(1, 3), *, out=None)",
        "(x, n=(1, 2))",
        old[:-1] + ", k)",
    ):
        assert not still_takes(old, new)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{name}{text}\n" for name, text in sorted((public_names() | pinned_names()).items())))
