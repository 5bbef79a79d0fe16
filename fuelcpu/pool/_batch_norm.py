"""Whole batch norms on the engine. Each channel takes one partition, and the data is cut into pieces that fit SBUF."""

import itertools
import math
import threading
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import ops
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import BATCH_NORM_INPUTS, ITEM_BYTES, Array
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._core.interop import as_array
from fuelcpu.ops._runner import allocator
from fuelcpu.ops._spec import Spec
from fuelcpu.pool._calls import Loan
from fuelcpu.pool._emitter import Coefficient, Emitter, Tensor
from fuelcpu.pool._engine import Engine
from fuelcpu.pool._memory import PARTITIONS, memories

# In each partition: the five values per channel, the chunks' results, and then the data.
_MEAN, _INVERSE, _SCALE, _SUMS, _RESULTS, _DATA = 0, 4, 8, 12, 64, 32 << 10
_CHUNK, _STATS_BYTES = 512, 24
_PIECE = 26 * _CHUNK  # In elements. A piece each of x, dy and dx fits in a partition.
_OFFSETS = [_DATA + 4 * _PIECE * at for at in range(3)]
_SUM_CHUNK = 2 * _CHUNK  # A bundle's sums are serial, so short chunks keep their error small.
_SLOTS = (_DATA - _RESULTS) // _STATS_BYTES

_threads = threading.local()


@lru_cache(4096)
def _encoded(arch: int, instruction: str, *operands: Any) -> bytes:
    emitter = Emitter(arch)
    getattr(emitter, instruction)(*operands)
    return emitter.program


class _Runner:
    """Runs bundles on this thread's engine, which is kept between calls to avoid allocating its memory again."""

    def __init__(self, arch: int, program: bytearray | None) -> None:
        memories(arch)
        if getattr(getattr(_threads, "engine", None), "arch", None) != arch:
            _threads.engine = Engine(arch)
        self.engine: Engine = _threads.engine
        self.program = program

    def run(self, program: bytes, *pieces: "_Piece") -> None:
        """Runs a program with the pieces lent to the engine, as if they were in SBUF at `_OFFSETS`."""
        self.engine._loans = {
            Loan(offset, 4 * _PIECE, piece.row_bytes): piece.span
            for offset, piece in zip(_OFFSETS, pieces, strict=False)
        }
        try:
            self.engine.run(program)
        finally:
            self.engine._loans = {}
        if self.program is not None:
            self.program += program

    def write(self, offset: int, array: Array) -> None:
        self.engine.write("sbuf", 0, offset, array)

    def read(self, offset: int, shape: tuple[int, ...], dtype: Any = "f32") -> Array:
        return self.engine.read("sbuf", 0, offset, shape, dtype)


class _Piece(NamedTuple):
    """The part of an array that one program reads or writes: `length` elements from each row of `span`."""

    span: Array
    row_bytes: int
    length: int


def _planes(x: Array) -> Array:
    """Returns x as dense `[images, channels, pixels]`. Small images are joined into one, to avoid tiny bundles."""
    x = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    if x.shape[2] < _CHUNK:
        return ops.contiguize(x.swapaxes(0, 1)).reshape(1, x.shape[1], len(x) * x.shape[2])
    return x if x.flags.c_contiguous else ops.contiguize(x)


def _pieces(x: Array) -> Iterator[_Piece]:
    pixels = x.shape[2]
    for image in x:
        for first in range(0, pixels, _PIECE):
            yield _Piece(image.reshape(-1)[first:].view(np.uint8), pixels * x.itemsize, min(_PIECE, pixels - first))


def _chunks(count: int, offset: int, tag: str, size: int) -> list[Tensor]:
    return [Tensor(offset + at * ITEM_BYTES[tag], tag, (min(size, count - at),)) for at in range(0, count, size)]


def _slots(first: int, values: int) -> Iterator[Tensor]:
    return (Tensor(_RESULTS + 4 * values * slot, "f32", (values,)) for slot in itertools.count(first))


@lru_cache(4096)
def _stats_program(arch: int, count: int, tag: str, lanes: int, first_slot: int) -> bytes:
    pairs = zip(_chunks(count, _DATA, tag, _CHUNK), _slots(first_slot, 6), strict=False)
    return b"".join(_encoded(arch, "stats", chunk, slot, lanes) for chunk, slot in pairs)


@lru_cache(4096)
def _sums_program(arch: int, count: int, tag: str, lanes: int, first_slot: int, opcode: int) -> bytes:
    triples = zip(*(_chunks(count, at, tag, _SUM_CHUNK) for at in _OFFSETS[:2]), _slots(first_slot, 3), strict=False)
    given = Coefficient(_MEAN), Coefficient(_INVERSE)
    return b"".join(_encoded(arch, "gradients", x, dy, *given, slot, lanes, opcode) for x, dy, slot in triples)


def _statistics(runner: _Runner, x: Array, tag: str) -> Array:
    """Computes the mean and the variance of up to 128 channels, as `[channels, 2]`."""
    lanes, arch, used, seen = x.shape[1], runner.engine.arch, 0, 0

    def aggregate() -> Array:
        runner.run(_encoded(arch, "aggregate", Tensor(_RESULTS, "f32", (6 * used,)), Tensor(_MEAN, "f32", (2,)), lanes))
        return runner.read(_MEAN, (lanes, 2))

    for piece in _pieces(x):
        chunks = -(-piece.length // _CHUNK)
        if used + chunks > _SLOTS:
            # The slots are full, so merge them into the first: one triple for all so far, and one empty triple.
            summary = np.zeros((lanes, 6), np.float32)
            summary[:, 0], summary[:, 1:3] = seen, aggregate() * [1, seen]
            runner.write(_RESULTS, summary)
            used = 1
        runner.run(_stats_program(arch, piece.length, tag, lanes, used), piece)
        used, seen = used + chunks, seen + piece.length
    return aggregate()


def _partitions(x: Array) -> Iterator[slice]:
    return (slice(first, first + PARTITIONS) for first in range(0, x.shape[1], PARTITIONS))


def _checked_images(name: str, value: Any) -> tuple[Array, Spec]:
    array = as_array(name, value)
    spec = Spec(name, array.shape, array.dtype)
    spec.tag(BATCH_NORM_INPUTS)
    spec.expect_rank(2, or_more=True)
    if array.shape[1] and not array.size:
        raise FuelValueError(f"{name} has shape {array.shape}, expected at least one value for each channel")
    return array, spec


def _per_channel(channels: int, **given: Any) -> list[Array]:
    arrays = {name: as_array(name, value) for name, value in given.items()}
    for name, array in arrays.items():
        Spec(name, array.shape, array.dtype).tag()
        Spec(name, array.shape, array.dtype).expect_shape((channels,))
    return [ops.cast(array, "f32") for array in arrays.values()]


def batch_norm(
    x: Any, gamma: Any, beta: Any, eps: float = 1e-5, *, arch: int = 30, program: bytearray | None = None
) -> tuple[Array, Array, Array]:
    """Training-mode batch norm of x `[n, c, ...]`. Returns y, and the f32 mean and population variance.

    The statistics come from encoded bundles, which are appended to `program` if it is given.
    """
    with error_prefix("batch_norm"):
        x, spec = _checked_images("x", x)
        gamma, beta = _per_channel(x.shape[1], gamma=gamma, beta=beta)
        runner, statistics, planes = _Runner(arch, program), np.empty((x.shape[1], 2), np.float32), _planes(x)
        for some in _partitions(x):
            statistics[some] = _statistics(runner, planes[:, some], spec.tag())
        mean, variance = statistics.T.copy()
        eps = scalars.real("eps", eps)
    # No opcode of this family normalises.
    return ops.batch_norm(x, mean, variance, gamma, beta, eps), mean, variance


def _gradients(runner: _Runner, arrays: list[Array], tag: str, values: list[Array], newer: bool) -> Array:
    """Fills dx, the last of the arrays, for up to 128 channels, and returns their three sums."""
    (images, lanes, pixels), (gamma, mean, inverse), arch = arrays[0].shape, values, runner.engine.arch
    pieces, n = list(zip(*map(_pieces, arrays), strict=True)), images * pixels
    runner.write(_MEAN, np.stack([mean, inverse, gamma * inverse / np.float32(n)], 1))
    sums, together = np.zeros((3, lanes)), _SLOTS // (_PIECE // _SUM_CHUNK)
    for first in range(0, len(pieces), together):
        used = 0
        for x, dy, _ in pieces[first : first + together]:
            runner.run(_sums_program(arch, x.length, tag, lanes, used, 0x94 if newer else 0x63), x, dy)
            used += -(-x.length // _SUM_CHUNK)
        sums += np.ascontiguousarray(runner.read(_RESULTS, (lanes, used, 3)).T).sum(1, np.float64)
    runner.write(_SUMS, sums.T.astype(np.float32))
    instruction, *given = (
        ("backprop2", Tensor(_SUMS, "f32", (2,)), Coefficient(_SCALE))
        if newer
        else ("backprop", Tensor(_SCALE, "f32", (3,)))
    )
    # The last pieces are still in the cache.
    for piece in reversed(pieces):
        tensors = (Tensor(offset, tag, (piece[0].length,)) for offset in _OFFSETS)
        runner.run(_encoded(arch, instruction, *tensors, *given, Coefficient(_MEAN), n, lanes), *piece)
    return sums.T


def batch_norm_backward(
    x: Any, dy: Any, gamma: Any, mean: Any, var: Any, eps: float = 1e-5, *, arch: int = 30,
    newer_opcodes: bool | None = None, program: bytearray | None = None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Returns the gradients `(dx, dgamma, dbeta)` of `batch_norm`, the last two in f32.

    `newer_opcodes` selects the opcodes 0x94 and 0x8E in place of 0x63 and 0x64. It defaults to true from level 50.
    """
    with error_prefix("batch_norm_backward"), np.errstate(all="ignore"):
        (x, spec), (dy, dy_spec) = _checked_images("x", x), _checked_images("dy", dy)
        dy_spec.expect_like(spec)
        gamma, mean, var = _per_channel(x.shape[1], gamma=gamma, mean=mean, var=var)
        values = gamma, mean, ops.rsqrt(ops.add(var, scalars.real("eps", eps)))
        runner, sums, planes = _Runner(arch, program), np.empty((x.shape[1], 3), np.float32), [_planes(x), _planes(dy)]
        dx = allocator(x.nbytes)(planes[0].shape, x.dtype)
        newer = arch >= 50 if newer_opcodes is None else newer_opcodes
        for some in _partitions(x):
            arrays = [z[:, some] for z in (*planes, dx)]
            sums[some] = _gradients(runner, arrays, spec.tag(), [z[some] for z in values], newer)
        if len(dx) != len(x):
            dx = ops.contiguize(dx.reshape(x.shape[1], len(x), math.prod(x.shape[2:])).swapaxes(0, 1))
    return dx.reshape(x.shape), sums[:, 2].copy(), sums[:, 0].copy()
