import pickle

import numpy as np
import pytest

from fuelcpu import CpuStorageBytes, FuelError
from fuelcpu.dispatch import Capabilities, Cost, KernelTable, Layout, NoBackendForOp, Precision, Storage, default_table
from tests.harness import Inputs, assert_close, poisoned
from tests.kernel_samples import SAMPLES, data_dtype, result_like

TABLE = default_table()
F32 = ["f32"] * 3


def stored(array):
    return Storage(CpuStorageBytes.from_slice(array), array.dtype)


def counting(count):
    return stored(np.arange(count, dtype=np.float32))


@pytest.mark.parametrize(
    ("op", "key"), [key[:2] for key in list(TABLE.keys())], ids=lambda part: "-".join(np.ravel(part))
)
def test_each_key_runs_and_has_its_metadata(op, key):
    sample = SAMPLES[op](Inputs(data_dtype(key)), key)
    like = result_like(sample, key)
    out = stored(poisoned(like) if sample.target is None else sample.target)
    layouts = [Layout(x.shape) for x in (*sample.inputs, like)]
    TABLE.run(op, [stored(x) for x in sample.inputs], [out], layouts, sample.params or None)
    assert_close(out.bytes.as_slice(like.dtype).reshape(like.shape), sample.expected, slack=32)

    entry = TABLE.lookup(op, key)
    assert (entry.precision.bit_stable_on_same_hardware, entry.capabilities.strided_input) == (True, False)
    assert entry.source == "portable-cpu"
    assert entry.cost(layouts, sample.params).bytes_moved >= sum(x.nbytes for x in sample.inputs if x.ndim)


def test_costs():
    rows = [Layout((4, 8))] * 2
    assert TABLE.cost("add", F32, [Layout((4, 8))] * 3) == Cost(32, 384, 50)
    assert TABLE.cost("softmax_last_dim", ["bf16"] * 2, rows) == Cost(160, 128, 50)
    assert TABLE.cost("cast", ["f32", "f16"], rows) == Cost(0, 192, 50)
    assert TABLE.cost("write_slice", F32[:2], [Layout((2,)), Layout((100,))]) == Cost(0, 16, 50)
    product = [Layout((2, 3)), Layout((5, 3)), Layout((2, 5))]
    assert TABLE.cost("linear", F32, product, {"m": 2, "n": 5, "k": 3}) == Cost(60, 124, 100)


def test_a_miss_neither_casts_nor_falls_back():
    with pytest.raises(NoBackendForOp, match=r"add: there is no kernel for \['f32', 'f64', 'f32'\]") as raised:
        TABLE.lookup("add", ["f32", "f64", "f32"])
    miss = pickle.loads(pickle.dumps(raised.value))
    assert (miss.op, miss.dtypes, miss.backends) == ("add", ("f32", "f64", "f32"), ("cpu",))
    assert ("add", tuple(F32), "cpu") in miss.keys
    with pytest.raises(NoBackendForOp):
        TABLE.lookup("add", F32, "cuda")
    assert TABLE.lookup_alternatives("nothing", F32) == []
    assert TABLE.precision("nothing", F32).notes == "unaudited"
    assert TABLE.cost("nothing", F32, []) == Cost(0, 0, 0)


def test_alternatives_keep_their_order_and_stay_in_their_table():
    table = default_table()
    table.register("add", F32, print, source="mine")
    assert [entry.source for entry in table.lookup_alternatives("add", F32)] == ["portable-cpu", "mine"]
    assert table.lookup("add", F32).source == "portable-cpu"
    assert len(default_table().lookup_alternatives("add", F32)) == 1
    table.finalize()
    table.register("add", F32, print)
    with pytest.raises(FuelError, match="registered twice"):
        table.finalize()


@pytest.mark.parametrize(
    ("details", "message"), [({}, "cost"), ({"cost": Cost(), "precision": Precision(False)}, "bit-stable")]
)
def test_finalize_demands_metadata(details, message):
    table = KernelTable()
    table.register("mine", F32, print, **details)
    with pytest.raises(FuelError, match=message):
        table.finalize()


@pytest.mark.parametrize(
    ("layout", "held", "strided_input", "copied"),
    [
        (Layout((2, 3)), 6, False, None),
        (Layout((2, 3), (1, 2)), 6, False, [0, 2, 4, 1, 3, 5]),
        (Layout((2, 3), (1, 2)), 6, True, None),
        (Layout((2,), offset=1), 3, True, [1, 2]),
        (Layout((2,)), 3, True, [0, 1]),
    ],
)
def test_run_copies_only_what_the_entry_cannot_read(layout, held, strided_input, copied):
    table, seen, x = KernelTable(), [], counting(held)
    table.register("mine", F32[:2], lambda *call: seen.append(call), capabilities=Capabilities(strided_input))
    table.run("mine", [x], [counting(layout.size)], [layout, Layout(layout.shape)], None)
    (given,), _, (given_layout, _), _ = seen[0]
    if copied:
        assert (given.bytes.as_slice("f32").tolist(), given_layout) == (copied, Layout(layout.shape))
    else:
        assert (given, given_layout) == (x, layout)


@pytest.mark.parametrize("layout", [Layout((2,), (2,)), Layout((2,), offset=1)])
def test_a_strided_destination_is_an_error(layout):
    dest = counting(4)
    with pytest.raises(FuelError, match="contiguous"):
        TABLE.run(
            "write_slice", [counting(1)], [dest], [Layout((1,)), layout], {"dest_shape": (2,), "ranges": [(1, 2)]}
        )
    assert dest.bytes.as_slice("f32").tolist() == [0, 1, 2, 3]


def test_the_wrapper_checks_its_call():
    entry, x, layouts = TABLE.lookup("softmax_last_dim", F32[:2]), counting(6), [Layout((2, 3))] * 2
    params = {"outer_count": 2, "last_dim": 3}
    for message, call in {
        "got 2 inputs, expected 1": ([x, x], [x], [*layouts, layouts[0]], params),
        "got 0 outputs": ([x], [], layouts, params),
        "got 1 layouts, expected 2": ([x], [x], layouts[:1], params),
        "params is a tuple": ([x], [x], layouts, (2, 3)),
        "params lacks": ([x], [x], layouts, None),
        "params has .'eps'.": ([x], [x], layouts, {**params, "eps": 1}),
        "the operands are .'u32', 'f32'.": ([Storage(x.bytes, "u32")], [x], layouts, params),
        "layouts.0. is": ([x], [x], [Layout((2, 3), (1, 2)), layouts[1]], params),
    }.items():
        with pytest.raises(FuelError, match=f"softmax_last_dim: {message}"):
            entry(*call)


def test_a_numba_cfunc_can_be_registered():
    import numba
    from numba import types

    @numba.cfunc(types.int32(types.CPointer(types.voidptr), types.CPointer(types.int64), types.CPointer(types.float64)))
    def scale(data, lengths, params):
        if lengths[0] != lengths[1]:
            return 1
        x, out = (
            numba.carray(data[0], lengths[0] // 4, np.float32),
            numba.carray(data[1], lengths[1] // 4, np.float32),
        )
        for at in range(len(x)):
            out[at] = x[at] * params[0]
        return 0

    table, out = KernelTable(), counting(3)
    table.register("scale", F32[:2], scale)
    table.run("scale", [counting(3)], [out], [Layout((3,))] * 2, {"factor": 2})
    assert out.bytes.as_slice("f32").tolist() == [0, 2, 4]
    with pytest.raises(FuelError, match="scale: the kernel returned 1"):
        table.run("scale", [counting(2)], [out], [Layout((2,)), Layout((3,))], {"factor": 2})
