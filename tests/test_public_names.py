"""A program that follows the manual keeps working. Run this file at a release, to pin the names that it newly shows."""

import enum
import importlib
import inspect
import itertools
import re
from pathlib import Path

import pytest

PINNED = Path(__file__).with_name("public_names.txt")
ROOT = Path(__file__).parents[1]
# Each module, with the pages of the manual that describe it.
PAGES = {
    "fuelcpu": "ops threads weights compile byte-kernels",
    "fuelcpu.ops": "ops weights",
    "fuelcpu.reference": "ops weights",
    "fuelcpu.byte_kernels": "byte-kernels",
    "fuelcpu.dispatch": "byte-kernels",
    "fuelcpu.graph": "compile",
    "fuelcpu.check": "checking gpus",
    "fuelcpu.pool": "pool",
    "fuelcpu.pbp": "ops",
    "fuelcpu.torch": "pytorch",
}
each_module = pytest.mark.parametrize(
    "module", [pytest.param(name, marks=[pytest.mark.peers] * (name == "fuelcpu.torch")) for name in PAGES]
)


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


def public_names(module):
    imported = importlib.import_module(module)
    return dict(entry for name in imported.__all__ for entry in members(name, getattr(imported, name)))


def code_in_manual(module):
    pages = [ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in PAGES[module].split())]
    return " ".join(re.findall(r"```.*?```|`[^`]*`", "".join(page.read_text("utf-8") for page in pages), re.DOTALL))


def byte_kernel_pattern(code):
    """From spellings like `{add,sub}_T`, `cast_{from}_to_{to}` and `..._backward_T`, which extends the one before."""
    code = re.sub(r"`(\S+)_T` `\.\.\.", r"`\1_T` `\1", code)
    pattern = "|".join(re.findall(r"`([\w{},]*_[\w{},]+)`", code))
    pattern = re.sub(r"\{[a-z]+\}", r"\\w+", pattern).translate(str.maketrans("{,}", "(|)"))
    return pattern.replace("_T", "_(f32|f64|bf16|f16|f8e4m3)")


def shown_names(module):
    """A class has parameters only if the manual calls it, and all the members of an enum that it names."""
    code, names = code_in_manual(module), public_names(module)
    if module == "fuelcpu.byte_kernels":
        pattern = byte_kernel_pattern(code)
        return {name: text for name, text in names.items() if re.fullmatch(pattern, name)}
    words, imported = set(re.findall(r"\b\w+\b(?!=)", code)), importlib.import_module(module)
    enums = {name for name in words if isinstance(vars(imported).get(name), enum.EnumType)}
    is_constructed = {name: f"{name}(" in code for name in names if inspect.isclass(vars(imported).get(name))}
    return {
        name: text if is_constructed.get(name, True) else ""
        for name, text in names.items()
        if name.rpartition(".")[2] in words or name.partition(".")[0] in enums
    }


def pinned_names(module):
    return dict(re.findall(rf"^{module}:([\w.]+)(.*)", PINNED.read_text(), re.MULTILINE))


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


@each_module
def test_every_pinned_name_keeps_its_parameters(module):
    now, pinned = public_names(module), pinned_names(module)
    assert pinned
    assert [name for name, old in pinned.items() if name not in now or (old and not still_takes(old, now[name]))] == []


@each_module
def test_only_what_the_manual_shows_is_pinned(module):
    assert pinned_names(module).keys() - shown_names(module).keys() == set()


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
    pins = {module: shown_names(module) | pinned_names(module) for module in PAGES}
    PINNED.write_text(
        "".join(sorted(f"{module}:{name}{text}\n" for module in pins for name, text in pins[module].items()))
    )
