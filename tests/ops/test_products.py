import copy
import pickle

import pytest

from fuelcpu import ops
from tests.harness import FLOATS, Inputs, assert_same_bits

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_packed_weight_keeps_its_type_and_its_bits(dtype, isa):
    w = Inputs(dtype).special(1000, 301)
    packed = ops.pack(w)
    assert (packed.shape, packed.dtype) == (w.shape, w.dtype)
    assert w.nbytes <= packed.nbytes <= 1.03 * w.nbytes
    for twin in (packed, copy.deepcopy(packed), *(pickle.loads(pickle.dumps(packed, protocol)) for protocol in (2, 5))):
        assert_same_bits(twin.unpack(), w)


@pytest.mark.parametrize(("dtype", "weight"), [("f32", "f32"), ("f32", "bf16"), ("f64", "f64"), ("f16", "f16")])
def test_a_row_has_the_same_bits_in_any_batch_on_packed_weights(dtype, weight, isa):
    new = Inputs(dtype)
    x, w, bias = new(70, 600), ops.pack(new(150, 600, dtype=weight)), new(150)
    whole = ops.linear(x, w, bias, "silu")
    for rows in (1, 2, 3, 5, 7, 16, 24, 25):
        assert_same_bits(ops.linear(x[-rows:], w, bias, "silu"), whole[-rows:])
