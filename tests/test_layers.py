"""Each layer of docs/architecture.md imports only from its own and those below it."""

import ast
import re
from pathlib import Path

import pytest

import fuelcpu
from tests.harness import ROOT

PACKAGE = Path(fuelcpu.__file__).parent

# `_core` is the bottom.
PYTHON_LAYERS = {
    "bench": 5,
    "check": 5,
    "torch": 4,
    "graph": 4,
    "onnx": 4,
    "_compiler": 3,
    "_runtime": 2,
    "_loading": 2,
    "pool": 2,
    "pbp": 2,
    "ops": 1,
    "byte_kernels": 1,
    "dispatch": 1,
}
C_LAYERS = ["native", "kernels", "dispatch"]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("fuelcpu."))


def test_python_imports_go_downwards():
    upwards = [
        (str(path), part)
        for path in PACKAGE.rglob("*.py")
        if (own := path.relative_to(PACKAGE).parts[0].removesuffix(".py")) != "__init__"
        for part in imported_parts(path)
        if PYTHON_LAYERS.get(part, 0) > PYTHON_LAYERS.get(own, 0)
    ]
    assert upwards == []


def test_the_reference_uses_no_kernel():
    used = {part for path in (PACKAGE / "reference").glob("*.py") for part in imported_parts(path)}
    assert used == {"reference"}


@pytest.mark.parametrize("layer", C_LAYERS)
def test_c_includes_go_downwards(layer):
    sources = "".join(path.read_text("utf-8") for path in (ROOT / layer).rglob("*.[ch]"))
    assert layer in (used := set(re.findall(r'#include "(\w+)/', sources)))
    assert used <= set(C_LAYERS[: C_LAYERS.index(layer) + 1])
