import mmap
import pickle

import numpy as np
import pytest

from fuelcpu import FuelError, check, ops
from fuelcpu._core.weight_formats import QUANTIZABLE
from tests.harness import NO_ACCESS, Inputs, assert_same_bits, protect, replayed

new = Inputs("f32")


@pytest.mark.emulated
@pytest.mark.parametrize("format", [None, *QUANTIZABLE])
def test_each_row_has_the_bits_of_its_experts_own_product(format, isa):
    values, bias, x, ids = new(4, 20, 256), new(4, 20), new(7, 2, 256), new.indices(4, 7, 2, dtype=np.uint8)
    stored = (lambda w: ops.quantize(w, format)) if format else np.asarray
    w = stored(values)
    for arrange in (lambda w: w), ops.pack:
        got = ops.grouped_linear(x, arrange(w), ids, bias)
        check.assert_matches("grouped_linear", got, x, w, ids, bias)
        assert_same_bits(ops.grouped_linear(x, pickle.loads(pickle.dumps(arrange(w))), ids, bias), got)
        for expert in range(4 * (format != "f8e4m3")):  # which has one scale for all the experts
            alone = ops.linear(x[ids == expert], arrange(stored(values[expert])), bias[expert])
            assert_same_bits(got[ids == expert], alone)
    compiled = replayed(lambda x, ids: ops.grouped_linear(x, w, ids, bias))
    assert_same_bits(compiled(x, ids), got)


@pytest.mark.parametrize("tokens", [1, 60])
def test_an_expert_that_nobody_chose_is_not_read(tokens, isa):
    size = 64 * 256 * 4
    w = np.frombuffer(mmap.mmap(-1, 3 * size), np.float32).reshape(3, 64, 256)
    w[...], x, ids = new(3, 64, 256), new(tokens, 256), np.tile([2, 0], (tokens, 1))
    expected = ops.grouped_linear(x, w, ids)
    protect(w[1].ctypes.data, size, NO_ACCESS)
    assert_same_bits(ops.grouped_linear(x, w, ids), expected)


@pytest.mark.parametrize("bad", [3, -1])
def test_an_id_out_of_range_leaves_the_output(bad):
    out = np.zeros((2, 1, 5), np.float32)
    with pytest.raises(FuelError, match=f"grouped_linear: ids holds {bad}"):
        ops.grouped_linear(new(2, 8), new(3, 5, 8), [[0], [bad]], out=out)
    assert not out.any()
