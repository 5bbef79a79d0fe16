"""ONNX's own node tests. A case may be refused, and must otherwise be right."""

import warnings

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases

import fuelcpu.onnx
from fuelcpu import FuelError

pytestmark = pytest.mark.peers

RANDOM = {"Bernoulli", "RandomUniformLike", "RandomNormalLike"}


def is_plain(x):
    if isinstance(x, list):
        return all(map(is_plain, x))
    return isinstance(x, np.ndarray | np.generic) and x.dtype.type.__module__ == "numpy" and x.dtype.kind in "biuf"


def agrees(got, expected, case):
    if isinstance(expected, list):
        return len(got) == len(expected) and all(agrees(*pair, case) for pair in zip(got, expected, strict=True))
    rtol = max(case.rtol, 4e-3) if expected.dtype == np.float16 else case.rtol
    is_alike = (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return is_alike and np.allclose(got, expected, rtol, max(case.atol, 1e-6), equal_nan=True)


def test_none_is_wrong_and_most_are_right():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    right, wrong = 0, []
    for case in cases:
        inputs, expected = map(list, case.data_sets[0])
        if RANDOM & {node.op_type for node in case.model.graph.node} or not is_plain(inputs + expected):
            continue
        try:
            got = fuelcpu.onnx.backend.prepare(case.model).run(inputs)
        except FuelError:
            continue
        right += (is_right := agrees(list(got), expected, case))
        wrong += [] if is_right else [case.name]
    assert wrong == []
    assert right >= 1800
