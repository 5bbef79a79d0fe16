"""What goes in, what comes out, and the errors."""

import pickle
import tracemalloc

import numpy as np
import pytest

from fuelcpu import FuelError, ops, reference
from tests.harness import DTYPES, Inputs, assert_close, assert_same_bits, guarded


def f32(*shape):
    return np.ones(shape, np.float32)


def huge(*shape):
    return np.broadcast_to(np.float32(1), shape)


QKV = f32(1, 4, 2, 8), f32(1, 2, 5, 8), f32(1, 2, 5, 8)

BAD_CALLS = [
    (ValueError, r"matmul: a has shape \(2, 3\) and b has shape \(4, 5\)", lambda: ops.matmul(f32(2, 3), f32(4, 5))),
    (ValueError, r"matmul: the batch shapes are \(2,\) and \(4,\)", lambda: ops.matmul(f32(2, 1, 1), f32(4, 1, 1))),
    (TypeError, "matmul: b has dtype u8, expected i8", lambda: ops.matmul(np.int8([1]), np.uint8([1]))),
    (
        ValueError,
        r"fused_linear: bias has shape \(2,\), expected \(3,\)",
        lambda: ops.fused_linear(f32(2), f32(2, 3), f32(2)),
    ),
    (ValueError, "clamp: min is 2 and max is 1", lambda: ops.clamp(f32(2), 2, 1)),
    (ValueError, "clamp: min is nan", lambda: ops.clamp(f32(2), np.nan, 1)),
    (TypeError, "affine: add is 'x', expected a real", lambda: ops.affine(f32(2), 1, "x")),
    (ValueError, "powi: n is 2147483648, expected at most", lambda: ops.powi(f32(2), 2**31)),
    (TypeError, "where: cond has dtype f32, expected bool or u8", lambda: ops.where(f32(2), f32(2), f32(2))),
    (ValueError, r"masked_fill: mask has shape \(2, 2\)", lambda: ops.masked_fill(f32(2), np.eye(2, dtype=bool), 0)),
    (ValueError, "masked_fill: value is 300, .* uint8", lambda: ops.masked_fill(np.uint8([1]), [True], 300)),
    (ValueError, r"sum: axis is \(0, -2\), expected no axis twice", lambda: ops.sum(f32(2, 2), (0, -2))),
    (ValueError, "mean: axis 1 has size 0", lambda: ops.mean(f32(2, 0), 1)),
    (ValueError, r"sum_to: the reduced shape is \(2,\), .* \(2, 3\)", lambda: ops.sum_to(f32(2, 3), (2,))),
    (IndexError, r"cross_entropy: targets holds -1 .* \[0, 3\)", lambda: ops.cross_entropy(f32(1, 3), [-1])),
    (ValueError, "cross_entropy: reduction is 'max'", lambda: ops.cross_entropy(f32(1, 3), [0], "max")),
    (ValueError, "add_layer_norm: residual has shape", lambda: ops.add_layer_norm(f32(2, 3), f32(3))),
    (IndexError, "indices holds -1 at position 70001", lambda: ops.index_select(f32(3), [0] * 70_001 + [-1])),
    (TypeError, "attention: k_len", lambda: ops.attention(*f32(3, 1, 1, 1, 1), k_len=np.float32)),
    (IndexError, "gather: indices holds 3 at position 70000", lambda: ops.gather(f32(3), [0] * 70_000 + [3, 4], 0)),
    (IndexError, "gather: indices holds 0 ", lambda: ops.gather(f32(0), [0], 0)),
    (ValueError, r"gather: indices has shape \(1, 1\), expected \(2, 3\)", lambda: ops.gather(f32(2, 3), [[0]], 1)),
    (IndexError, "index_add: indices holds 2 ", lambda: ops.index_add(f32(2), [2], f32(1), 0)),
    (IndexError, "scatter_add: indices holds -1 ", lambda: ops.scatter_add(f32(2), [-1], f32(1), 0)),
    (ValueError, "concat: got 0 arrays", lambda: ops.concat([])),
    (
        ValueError,
        r"concat: arrays\[1\] has shape \(1, 2\), expected \(1, 3\)",
        lambda: ops.concat([f32(2, 3), f32(1, 2)]),
    ),
    (ValueError, "pad: the padding of axis 0 is 3, expected at most 2", lambda: ops.pad(f32(3), [(0, 3)], "reflect")),
    (ValueError, "pad: axis 0 is empty", lambda: ops.pad(f32(0), [(1, 0)], "replicate")),
    (ValueError, r"pad: padding\[0\]\[0\] is -1", lambda: ops.pad(f32(3), [(-1, 0)])),
    (ValueError, "pad: padding has 1 pairs, expected 2", lambda: ops.pad(f32(3, 3), [(1, 0)])),
    (
        ValueError,
        "pad_backward: the padding of axis 0 is 2, expected at most 1",
        lambda: ops.pad_backward(f32(4), [(2, 0)], "reflect"),
    ),
    (
        ValueError,
        "write_slice_rotating: modulus is 4, expected at most 3",
        lambda: ops.write_slice_rotating(f32(3), f32(1), 0, 0, 4),
    ),
    (
        ValueError,
        "write_slice_rotating: the number of slices is 3",
        lambda: ops.write_slice_rotating(f32(3), f32(3), 0, 0, 2),
    ),
    (ValueError, r"add: a has shape \(2,\) and b has shape \(3,\)", lambda: ops.add(f32(2), f32(3))),
    (TypeError, "add: b has dtype f64, expected f32", lambda: ops.add(f32(2), np.ones(2))),
    (TypeError, "div: a has dtype i64, expected one of f32", lambda: ops.div(np.arange(2), 2)),
    (TypeError, "silu: x is None", lambda: ops.silu(None)),
    (TypeError, "silu: x is a str", lambda: ops.silu("1")),
    (ValueError, "silu: x is ragged", lambda: ops.silu([[1], [2, 3]])),
    (ValueError, "add: b is too large", lambda: ops.add(f32(2), 10**400)),
    (ValueError, r"silu: out has shape \(3,\), expected \(2,\)", lambda: ops.silu(f32(2), out=f32(3))),
    (TypeError, "silu: out has dtype float64, expected float32", lambda: ops.silu(f32(2), out=np.ones(2))),
    (TypeError, "silu: out is a list", lambda: ops.silu(f32(1), out=[0.0])),
    (ValueError, "silu: out is read-only", lambda: ops.silu(f32(2), out=np.frombuffer(bytes(8), np.float32))),
    (ValueError, "silu: out is read-only", lambda: ops.silu(f32(2), out=huge(2))),
    (ValueError, "add: .* too large to index", lambda: ops.add(huge(1 << 40, 1), huge(1 << 40))),
    (MemoryError, "add: could not allocate", lambda: ops.add(huge(1 << 28, 1), huge(1 << 28))),
    (ValueError, "silu: the rank is 33, expected at most 32", lambda: ops.silu(f32(*[1] * 33))),
    (TypeError, "cast: the result has dtype complex64", lambda: ops.cast(f32(2), np.complex64)),
    (TypeError, "cast: dtype is 'f9'", lambda: ops.cast(f32(2), "f9")),
    (ValueError, r"argmax: axis is 2, expected one in \[-1, 1\)", lambda: ops.argmax(f32(2), 2)),
    (TypeError, "argmax: axis is 0.0, expected an integer", lambda: (ops.argmax(f32(2), 0), ops.argmax(f32(2), 0.0))),
    (ValueError, "argmax: the axis's length is 0, expected at least 1", lambda: ops.argmax(f32(0))),
    (ValueError, "argmax: nan is 'drop'", lambda: ops.argmax(f32(2), nan="drop")),
    (ValueError, r"softmax: x has shape \(\), expected at least 1", lambda: ops.softmax(f32())),
    (ValueError, r"rms_norm: weight has shape \(3,\), expected \(2,\)", lambda: ops.rms_norm(f32(2), f32(3))),
    (ValueError, "rms_norm: eps is -1, expected at least 0", lambda: ops.rms_norm(f32(2), eps=-1)),
    (ValueError, "rope: head_dim is 3, expected an even", lambda: ops.rope(f32(2, 3), f32(2, 3), f32(2, 3))),
    (
        IndexError,
        r"rope: positions holds 2 .* \[0, 2\)",
        lambda: ops.rope(f32(1, 2), f32(2, 2), f32(2, 2), positions=[2]),
    ),
    (IndexError, r"index_select: indices holds 3 at position 1, .* \[0, 3\)", lambda: ops.index_select(f32(3), [0, 3])),
    (IndexError, "index_select: indices holds -1 ", lambda: ops.index_select(f32(300), np.int8([-1]))),
    (IndexError, "indices holds 4294967296 ", lambda: ops.index_select(f32(3), [1 << 32])),
    (IndexError, "indices holds 18446744073709551615 ", lambda: ops.index_select(f32(3), np.uint64([2**64 - 1]))),
    (IndexError, "indices holds 3 ", lambda: ops.index_select(ops.pack(f32(3, 2)), [3])),
    (TypeError, "index_select: indices has dtype f64", lambda: ops.index_select(f32(3), [0.5])),
    (TypeError, "contiguize: x has dtype object", lambda: ops.contiguize(np.array([None]))),
    (
        ValueError,
        "write_slice: on axis 0, 2 elements from start 2 .* size of 3",
        lambda: ops.write_slice(f32(3), f32(2), [2]),
    ),
    (ValueError, "write_slice: start has 2 entries, expected 1", lambda: ops.write_slice(f32(3), f32(2), (0, 0))),
    (ValueError, "write_slice: dest is read-only", lambda: ops.write_slice(huge(3), f32(2), (0,))),
    (TypeError, "write_slice: dest is a list", lambda: ops.write_slice([0.0], [1.0], (0,))),
    (
        ValueError,
        r"linear: x has shape \(2, 3\), expected a last axis of 4",
        lambda: ops.linear(f32(2, 3), ops.pack(f32(5, 4))),
    ),
    (TypeError, "linear: w has dtype f32, expected f64", lambda: ops.linear(np.ones(2), f32(2, 2))),
    (ValueError, "linear: activation is 'tanh'", lambda: ops.linear(f32(2), f32(2, 2), activation="tanh")),
    (ValueError, r"pack: w has shape \(2,\), expected 2 axes", lambda: ops.pack(f32(2))),
    (ValueError, "attention: k_len is 6, expected at most 5", lambda: ops.attention(*QKV, k_len=6)),
    (ValueError, "attention: there are 2 KV heads, .* 3 query", lambda: ops.attention(f32(1, 3, 2, 8), *QKV[1:])),
    (ValueError, "attention: there are 0 KV heads", lambda: ops.attention(QKV[0], f32(1, 0, 5, 8), f32(1, 0, 5, 8))),
    (ValueError, r"attention: v has shape \(1, 2, 4, 8\)", lambda: ops.attention(*QKV[:2], f32(1, 2, 4, 8))),
]


@pytest.mark.parametrize(("kind", "message", "call"), BAD_CALLS, ids=[message for _, message, _ in BAD_CALLS])
def test_a_bad_call_names_the_op_and_both_values(kind, message, call):
    with pytest.raises(kind, match=message) as raised:
        call()
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, FuelError)
    assert (type(copy), str(copy)) == (type(raised.value), str(raised.value))


def test_lists_and_scalars_are_f64():
    assert_same_bits(ops.add([[1, 2]], [0.1]), np.array([[1.1, 2.1]]))
    assert_same_bits(ops.mul(3, 0.1), np.array(3 * 0.1))
    assert ops.index_select([1, 2], []).shape == (0,)


def test_a_python_scalar_keeps_the_working_precision():
    # Rounded to bf16 first, the scalar would be 2^-8, and the tie would go down to 1.
    assert ops.add(np.ones(1, DTYPES["bf16"]), 2**-8 + 2**-20)[0] == 1 + 2**-7
    assert ops.mul(1e300, f32(1))[0] == np.inf


def test_dense_input_is_not_copied():
    x = np.ones(1 << 20, DTYPES["bf16"])
    out = ops.add(x, x)
    tracemalloc.start()
    returned = ops.add(x, x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert returned is out
    assert peak < 10_000


def test_an_option_is_read_anew_on_each_call():
    q, k, v = (Inputs("f32", seed)(*x.shape) for seed, x in enumerate(QKV))
    length = np.array(0)
    for length[...] in (2, 5):
        assert_same_bits(ops.attention(q, k, v, k_len=length), ops.attention(q, k, v, k_len=int(length)))


def test_large_results_own_their_memory_and_never_share_it():
    x = np.arange(1 << 16, dtype=np.float32)
    results = [ops.add(x, step) for step in range(40)]
    del results[::2]
    results += [ops.add(x, step) for step in range(41, 81, 2)]
    assert all((result == x + 2 * at + 1).all() and result.flags.owndata for at, result in enumerate(results))
    results[0].resize(1 << 17, refcheck=False)
    assert (results[0][: 1 << 16] == x + 1).all()


def test_out_may_be_an_input_or_overlap_one():
    x = Inputs("f32")(5000)
    for out in (slice(0, 4000), slice(1, 4001), slice(999, 4999)):
        memory = x.copy()
        assert_same_bits(ops.add(memory[:4000], memory[1000:], out=memory[out]), x[:4000] + x[1000:])
    table = x.reshape(50, 100).copy()
    assert_same_bits(ops.add(table, table[0], out=table), x.reshape(50, 100) + x[:100])
    square = np.float32([[1, 2], [3, 4]])
    assert ops.linear(square, square, out=square).tolist() == [[5, 11], [11, 25]]


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "rms_norm", "layer_norm", "cumsum", "silu", "triu"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_rows_in_place(op, dtype):
    x = Inputs(dtype)(3, 77)
    expected = getattr(ops, op)(x)
    assert_same_bits(getattr(ops, op)(x, out=x), expected)


def test_write_slice_takes_a_strided_or_overlapping_dest():
    memory = np.arange(24.0).reshape(4, 6)
    dest = memory[::-1, ::2]
    expected = reference.write_slice(dest, memory[:2, :2], (1, 1))
    assert ops.write_slice(dest, memory[:2, :2], (1, 1)) is dest
    assert_close(dest, expected)
    assert (memory[:, 1::2] == np.arange(24.0).reshape(4, 6)[:, 1::2]).all()


@pytest.mark.parametrize("dtype", ["?", "i2", "c16", "S3", "M8[s]", "i4,f8"])
def test_movement_takes_any_element_size(dtype, isa):
    x = (
        np.random.default_rng(0)
        .integers(0, 2, 40 * 37 * np.dtype(dtype).itemsize, np.uint8)
        .view(dtype)
        .reshape(40, 37)
    )
    assert_same_bits(ops.contiguize(guarded(x).T), x.T.copy())
    assert_same_bits(ops.index_select(x, [36, 0], 1), x.take([36, 0], 1))
    mask, picks = np.tri(40, 37, dtype=bool), np.argsort(np.random.default_rng(0).random(x.shape))
    assert_same_bits(ops.gather(x, picks, 1), np.take_along_axis(x, picks, 1))
    assert_same_bits(ops.where(mask, x, x[0]), np.where(mask, x, x[0]))
    assert_same_bits(ops.pad(x, [(1, 2), (3, 4)], "reflect"), np.pad(x, [(1, 2), (3, 4)], "reflect"))
    assert_same_bits(ops.pad(x, [(1, 0), (0, 0)]), np.concatenate([np.zeros_like(x[:1]), x]))
    assert_same_bits(ops.roll(ops.flip(x, 1), 5, 1), np.roll(x[:, ::-1], 5, 1))


def test_movement_keeps_nan_payloads():
    x = np.uint16([0x7F81, 0x8000, 0xFFFF] * 30).view(DTYPES["bf16"])
    assert_same_bits(ops.where(True, x, 0), x)
    assert_same_bits(ops.masked_fill(x, False, 0), x)


def test_a_failed_write_leaves_its_target_alone():
    dest = f32(4, 2)
    for call in (
        lambda: ops.write_rows(dest, f32(2, 2) * 2, [0, 4]),
        lambda: ops.index_add(dest, [0, 4], f32(2, 2), 0, out=dest),
    ):
        with pytest.raises(IndexError):
            call()
    assert (dest == 1).all()


def test_offsets_beyond_two_gigabytes():
    x = np.zeros((32769, 65536), np.uint8)
    x[-1] = 7
    assert (ops.index_select(x, [32768]) == 7).all()
    assert (ops.contiguize(x[::32768, :9]) == [[0], [7]]).all()
    ops.write_slice(x, np.uint8([[9]]), (32768, 65535))
    assert x[-1, -1] == 9


def test_dlpack_of_either_version():
    class Exporter:
        def __init__(self, device=1):
            self.__dlpack_device__ = lambda: (device, 0)

        def __dlpack__(self):
            return np.float32([1, 2]).__dlpack__()

    assert ops.add(Exporter(), 1).tolist() == [2, 3]
    with pytest.raises(FuelError, match=r"add: a .* expected a CPU tensor"):
        ops.add(Exporter(device=2), 1)
