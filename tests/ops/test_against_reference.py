import inspect

import numpy as np
import pytest

import fuelcpu
from fuelcpu import ops, reference
from fuelcpu.ops._registry import OPS
from tests.harness import Inputs, assert_close, assert_same_bits, guarded, poisoned
from tests.ops.cases import CASES, ON_WEIGHTS, special, two

# Every tail of a 16-lane vector, then the edges of the unrolled loops and of the tiles.
LENGTHS = [*range(19), 23, 31, 32, 33, 47, 63, 64, 65, 79, 96, 97, 127, 129, 257, 300]
FEW_LENGTHS = [0, 3, 9, 18, 67]

each_case = pytest.mark.parametrize(
    ("case", "dtype"),
    [pytest.param(case, dtype, id=f"{case.op}-{at}-{dtype}") for at, case in enumerate(CASES) for dtype in case.dtypes],
)


def each_array(function, operands):
    if isinstance(operands, np.ndarray):
        return function(operands)
    return type(operands)(each_array(function, x) for x in operands) if isinstance(operands, tuple | list) else operands


def options_of(case, length):
    return case.options(length) if callable(case.options) else case.options


def call(case, operands, length, **out):
    operands = list(operands)
    if case.packed is not None:
        operands[case.packed] = ops.pack(operands[case.packed])
    if OPS[case.op].writes:
        operands[0] = guarded(operands[0].astype(operands[0].dtype.newbyteorder("=")), writable=True)
        out = {}
    if case.result is not None:
        return getattr(ops, case.op)(*operands, **options_of(case, length))[case.result]
    return getattr(ops, case.op)(*operands, **options_of(case, length), **out)


def check(case, got, operands, length):
    expected = getattr(reference, case.op)(*operands, **options_of(case, length))
    expected = expected if case.result is None else expected[case.result]
    # In f64 the reference rounds as much as we do. test_accuracy.py holds the tight bounds.
    assert_close(got, expected, case.ulps * (2 if got.dtype == np.float64 and case.ulps > 1 else 1), case.slack)


@pytest.mark.emulated
@each_case
def test_every_tail_between_guard_pages(case, dtype, isa, pytestconfig):
    lengths = FEW_LENGTHS if pytestconfig.getoption("few_lengths") else LENGTHS
    for length in (length for length in lengths if length >= case.shortest):
        operands = case.operands(Inputs(dtype, length), length)
        fresh = call(case, operands, length)
        check(case, fresh, operands, length)
        for at_start, poison in ((False, 0xFF), (True, 0x55)):
            fenced = each_array(lambda x, s=at_start: guarded(x, at_start=s) if x.flags.c_contiguous else x, operands)
            out = guarded(poisoned(fresh, poison), writable=True, at_start=at_start)
            assert_same_bits(call(case, fenced, length, out=out), fresh)


@each_case
def test_same_bits_for_any_thread_count(case, dtype, isa):
    operands = case.operands(Inputs(dtype), case.large)
    fuelcpu.set_num_threads(1)
    alone = call(case, operands, case.large)
    check(case, alone, operands, case.large)
    for threads in (2, 3, 6):
        fuelcpu.set_num_threads(threads)
        assert_same_bits(call(case, operands, case.large, out=poisoned(alone)), alone)


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16"])
@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c.operands in (special, two) and c.op not in ("add", "mul", "min")],
    ids=lambda case: case.op,
)
def test_a_nan_has_the_same_bits_wherever_the_output_lies(case, dtype, isa):
    new = Inputs(dtype)
    operands = [np.where(new.mask(1500), x, -x) for x in case.operands(new, 1500)]
    fresh = call(case, operands, 1500)
    for offset in range(16):
        assert_same_bits(call(case, operands, 1500, out=np.empty(1516, fresh.dtype)[offset:][:1500]), fresh)


def unaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def strided(x):
    return np.stack([x, x], -1)[..., 0]


def reversed_in_memory(x):
    return np.flip(np.flip(x).copy()) if x.ndim else x


def byte_swapped(x):
    return x.astype(x.dtype.newbyteorder()) if x.dtype.kind in "fiu" and x.itemsize > 1 else x


@each_case
def test_any_memory_layout_gives_the_bits_of_a_clean_copy(case, dtype):
    operands = case.operands(Inputs(dtype), 300)
    clean = call(case, each_array(np.ndarray.copy, operands), 300)
    for disguise in (unaligned, strided, reversed_in_memory, byte_swapped):
        assert_same_bits(call(case, each_array(disguise, operands), 300), clean)
    for disguise in (unaligned, strided):
        assert_same_bits(call(case, operands, 300, out=disguise(poisoned(clean))), clean)


def test_every_op_has_a_case():
    assert {case.op for case in CASES} | ON_WEIGHTS == set(ops.__all__)


@pytest.mark.parametrize("op", ops.__all__)
def test_reference_has_the_same_signature(op):
    ours, theirs = (inspect.signature(getattr(module, op)).parameters.values() for module in (ops, reference))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


def test_the_comparison_can_fail():
    exact = np.array([1.0, 3.0])
    for wrong in ([1 + 2**-22, 3], [1, np.nan], [np.inf, 3]):
        with pytest.raises(AssertionError, match="1 of"):
            assert_close(np.array(wrong, np.float32), exact, ulps=1)
