import numpy as np
import pytest

from fuelcpu import FuelError, pbp, reference
from tests.harness import Inputs, assert_close, assert_same_bits, poisoned

A, B = pbp.conv2d_pbp_0f1b_0i1o_01fb_experimental_1, pbp.conv2d_pbp_fb01_io01_01bf_kernel_experimental_1


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize(("c_in", "c_out", "dilation"), [(3, 5, None), (40, 130, (2, 1)), (200, 2, (1, 3))])
def test_both_kernels_give_the_convolution(c_in, c_out, dilation, dtype, isa):
    new, padding = Inputs(dtype), [[2, 1], [0, 3]]
    x, w = new(2, c_in, 9, 6), new(c_out, c_in, 5, 2)
    expected = reference.conv2d(x, w, padding=padding, dilation=dilation or 1).transpose(2, 3, 1, 0)
    first, second = poisoned(new(*expected.shape)), poisoned(new(*expected.swapaxes(2, 3).shape))
    assert A(x.transpose(2, 1, 3, 0), w.transpose(2, 1, 3, 0), first, padding, rhs_dilation=dilation, colour=1) is first
    assert_close(first, expected, slack=32)
    B(x.swapaxes(0, 1), w.swapaxes(0, 1), second, padding, None, dilation, feature_group_count=1)
    assert_same_bits(second.swapaxes(2, 3), first)


@pytest.mark.parametrize("c_in", [3, 40, 200])
def test_sums_follow_the_tile_plan(c_in, isa):
    """With weights of 1, the products are exact and the bits show the order of the additions."""
    img, total = Inputs("f32")(5, c_in, 2, 50), np.zeros(50, np.float32)
    for channels, rows, column in pbp.tile_plan(50, c_in, 1, (1, 1), (5, 2)).partition_tiles:
        assert len(channels) * len(rows) <= 128
        total += sum(img[row, channel, column] for row in rows for channel in channels)
    out = A(img, np.ones((5, c_in, 2, 1), np.float32), np.empty((1, 1, 1, 50), np.float32), (0, 0))
    assert_same_bits(out.ravel(), total)


def test_replication_factors_and_tile_limits():
    table = {(7, 3, 1): 7, (3, 64, 1): 2, (223, 3, 2): 42, (5, 40, 2): 2, (3, 200, 1): 1}
    assert {given: pbp.replication_factor(*given) for given in table} == table
    plan = pbp.tile_plan(6, 64, 130, (10, 10), 3)
    assert (plan.h_rep, [*map(len, plan.filter_tiles)], [*map(len, plan.column_tiles)]) == (2, [128, 2], [512, 88])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filter": (3, 9, 3, 9), "stride": 2}, "c_in_assert != C_in"),
        ({"out": (4, 4, 9, 9)}, "c_out_assert != C_out"),
        ({"out": (4, 4, 5, 9), "stride": 2}, "batch_assert != N_batch"),
        ({"stride": (2, 1)}, r"stride != \(1, 1\)"),
        ({"padding": (0, 1)}, "H_out is 2, expected 0|H_out is 4, expected 2"),
        ({"filter": (129, 2, 3, 5), "padding": (64, 1)}, "H_filter > 128"),
        ({"padding": (1, -1)}, "Only supports positive paddings"),
        (
            {"lhs_dilation": (2, 2), "rhs_dilation": (2, 2)},
            "rhs_dilation is not supported when lhs_dilation is enabled",
        ),
        ({"lhs_dilation": (2, 2)}, "lhs_dilation is"),
        ({"groups": 2}, "groups is 2"),
        ({"batch_group_count": 2}, "batch_group_count is 2"),
        ({"in_perm": [0, 1, 2, 3]}, "in_perm is"),
        ({"dsts_shapes": [(1, 2, 3, 4)]}, "dsts_shapes is"),
    ],
)
def test_guards(change, message):
    given = {"img": (4, 2, 4, 1), "filter": (3, 2, 3, 5), "out": (4, 4, 5, 1), "padding": (1, 1)} | change
    arrays = {name: np.ones(given[name], np.float32) for name in ("img", "filter", "out")}
    with pytest.raises(ValueError, match=message) as raised:
        A(**given | arrays)
    assert isinstance(raised.value, FuelError)
    assert (arrays["out"] == 1).all()
