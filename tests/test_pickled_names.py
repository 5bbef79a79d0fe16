"""New pickles name only public modules, so that private ones are free to move."""

import importlib.util
import inspect
import pickle
import re
import sys

import pytest

from fuelcpu import dispatch, pool
from fuelcpu._core import pickled_names


def private_modules(value):
    return re.findall(rb"fuelcpu[\w.]*\._\w+", pickle.dumps(value, protocol=2))


@pytest.mark.parametrize(
    "suffix", ["", ".ops", ".reference", ".dispatch", ".check", ".pool", ".pbp", ".bench", ".byte_kernels"]
)
def test_functions_and_classes_pickle_by_their_public_names(suffix):
    module = importlib.import_module(f"fuelcpu{suffix}")
    for value in (getattr(module, name) for name in module.__all__):
        if inspect.isfunction(value) or inspect.isclass(value):
            assert private_modules(value) == []
            assert pickle.loads(pickle.dumps(value)) is value


def test_objects_and_methods_pickle_by_public_names():
    assert private_modules([dispatch.default_table(), dispatch.KernelTable.run, pool.Engine(), pool.Emitter()]) == []


def test_a_moved_module_forwards_unless_it_still_exists(monkeypatch):
    for name in ("fuelcpu.pool._gone", "fuelcpu.pool._rules"):
        monkeypatch.setitem(pickled_names.MOVED, name, "fuelcpu.dispatch")
    assert pickle.loads(b"cfuelcpu.pool._gone\nLayout\n.") is dispatch.Layout
    del sys.modules["fuelcpu.pool._gone"], pool._gone
    monkeypatch.delitem(sys.modules, "fuelcpu.pool._rules")
    assert importlib.util.find_spec("fuelcpu.pool._rules").origin.endswith("_rules.py")
