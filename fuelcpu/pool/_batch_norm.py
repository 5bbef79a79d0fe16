"""A whole batch norm on the engine: a channel to a partition, and as many pieces as SBUF needs."""

import math
import threading
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import BATCH_NORM_INPUTS, Array
from fuelcpu._core.errors import FuelValueError, blaming
from fuelcpu._core.interop import as_array
from fuelcpu.ops._runner import allocator
from fuelcpu.ops._spec import Spec
from fuelcpu.pool._emitter import Coefficient, Emitter, Tensor
from fuelcpu.pool._engine import Engine
from fuelcpu.pool._memory import PARTITIONS, memories

# In each partition: the five values per channel, the chunks' results, and then the data.
_MEAN, _INVERSE, _SCALE, _SUMS, _RESULTS, _DATA = 0, 4, 8, 12, 64, 32 << 10
_CHUNK, _STATS_BYTES = 512, 24
_PIECE = 26 * _CHUNK  # elements, of which x, dy and dx all fit
_SLOTS = (_DATA - _RESULTS) // _STATS_BYTES

_threads = threading.local()


@lru_cache(4096)
def _encoded(arch: int, instruction: str, *operands: Any) -> bytes:
    emitter = Emitter(arch)
    getattr(emitter, instruction)(*operands)
    return emitter.program


class _Runner:
    """Runs instructions on this thread's engine, whose memory is worth keeping from call to call."""

    def __init__(self, arch: int, program: bytearray | None) -> None:
        memories(arch)
        if getattr(getattr(_threads, "engine", None), "arch", None) != arch:
            _threads.engine = Engine(arch)
        self.engine: Engine = _threads.engine
        self.program = program

    def run(self, *instructions: tuple[Any, ...]) -> None:
        program = b"".join(_encoded(self.engine.arch, *instruction) for instruction in instructions)
        self.engine.run(program)
        if self.program is not None:
            self.program += program

    def write(self, offset: int, array: Array) -> None:
        self.engine.write("sbuf", 0, offset, array)

    def read(self, offset: int, shape: tuple[int, ...], dtype: Any = "f32") -> Array:
        return self.engine.read("sbuf", 0, offset, shape, dtype)


def _by_channel(x: Array) -> Array:
    """`[channels, images, pixels]`"""
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).swapaxes(0, 1)


def _pieces(x: Array) -> Iterator[tuple[slice, ...]]:
    """Whole images where they are small enough, and otherwise parts of one."""
    _, images, pixels = x.shape
    step = max(_PIECE // pixels, 1)
    for image in range(0, images, step):
        for pixel in range(0, pixels, _PIECE):
            yield slice(None), slice(image, image + step), slice(pixel, pixel + _PIECE)


def _chunks(piece: Array, offset: int, tag: str, size: int = _CHUNK) -> list[Tensor]:
    count = piece[0].size
    return [Tensor(offset + at * piece.itemsize, tag, (min(size, count - at),)) for at in range(0, count, size)]


def _statistics(runner: _Runner, x: Array, tag: str) -> Array:
    """`[channels, 2]`: the mean and the variance."""
    lanes, used, seen = len(x), 0, 0

    def aggregate() -> Array:
        runner.run(("aggregate", Tensor(_RESULTS, "f32", (6 * used,)), Tensor(_MEAN, "f32", (2,)), lanes))
        return runner.read(_MEAN, (lanes, 2))

    for piece in (x[at] for at in _pieces(x)):
        chunks = _chunks(piece, _DATA, tag)
        if used + len(chunks) > _SLOTS:
            # What has been seen so far becomes one triple, and an empty one.
            summary = np.zeros((lanes, 6), np.float32)
            summary[:, 0], summary[:, 1:3] = seen, aggregate() * [1, seen]
            runner.write(_RESULTS, summary)
            used = 1
        runner.write(_DATA, piece)
        slots = (Tensor(_RESULTS + _STATS_BYTES * slot, "f32", (6,)) for slot in range(used, _SLOTS))
        runner.run(*(("stats", chunk, slot, lanes) for chunk, slot in zip(chunks, slots, strict=False)))
        used, seen = used + len(chunks), seen + piece[0].size
    return aggregate()


def _images(name: str, value: Any) -> tuple[Array, Spec]:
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
    with blaming("batch_norm"):
        x, spec = _images("x", x)
        gamma, beta = _per_channel(x.shape[1], gamma=gamma, beta=beta)
        runner, statistics, rows = _Runner(arch, program), np.empty((x.shape[1], 2), np.float32), _by_channel(x)
        for first in range(0, len(rows), PARTITIONS):
            statistics[first : first + PARTITIONS] = _statistics(runner, rows[first : first + PARTITIONS], spec.tag())
        mean, variance = statistics.T.copy()
        scale = ops.mul(ops.rsqrt(ops.add(variance, scalars.real("eps", eps))), gamma)
        # No opcode of this family normalises. A few images at a time stay in the cache between the steps.
        rows, step = rows.swapaxes(0, 1), max((1 << 18) // max(x[:1].size, 1), 1)
        y = allocator(x.nbytes)(rows.shape, x.dtype)
        for some in (slice(at, at + step) for at in range(0, len(x), step)):
            narrow = spec.tag() != "f32"
            t = ops.sub(
                ops.cast(rows[some], "f32") if narrow else rows[some], mean[:, None], out=None if narrow else y[some]
            )
            ops.add(ops.mul(t, scale[:, None], out=t), beta[:, None], out=t)
            if narrow:
                ops.cast(t, x.dtype, out=y[some])
    return y.reshape(x.shape), mean, variance


def _gradients(runner: _Runner, arrays: list[Array], tag: str, values: list[Array], newer: bool) -> Array:
    """Fills dx, the last of the arrays, for up to 128 channels, and returns their three sums."""
    (x, dy, dx), (gamma, mean, inverse), lanes, n = arrays, values, len(arrays[0]), arrays[0][0].size
    offsets = [_DATA + 4 * _PIECE * at for at in range(3)]
    mean_at, inverse_at, scale_at = (Coefficient(offset) for offset in (_MEAN, _INVERSE, _SCALE))

    def load(at: tuple[slice, ...], size: int) -> Iterator[tuple[Tensor, ...]]:
        runner.write(offsets[0], x[at])
        runner.write(offsets[1], dy[at])
        return zip(*(_chunks(x[at], offset, tag, size) for offset in offsets), strict=True)

    runner.write(_MEAN, np.stack([mean, inverse, gamma * inverse / np.float32(n)], 1))
    sums = np.zeros((lanes, 3))
    for at in _pieces(x):
        # A bundle's sums are serial, so short chunks keep their error small.
        chunks = [
            (*pair[:2], mean_at, inverse_at, Tensor(_RESULTS + 12 * slot, "f32", (3,)))
            for slot, pair in enumerate(load(at, 2 * _CHUNK))
        ]
        runner.run(*(("gradients", *chunk, lanes, 0x94 if newer else 0x63) for chunk in chunks))
        sums += runner.read(_RESULTS, (lanes, len(chunks), 3)).sum(1, np.float64)
    runner.write(_SUMS, sums.astype(np.float32))
    for at in _pieces(x):
        (tensors,) = load(at, _PIECE)
        if newer:
            runner.run(("backprop2", *tensors, Tensor(_SUMS, "f32", (2,)), scale_at, mean_at, n, lanes))
        else:
            runner.run(("backprop", *tensors, Tensor(_SCALE, "f32", (3,)), mean_at, n, lanes))
        ops.write_slice(dx[at], runner.read(offsets[2], dx[at].shape, dx.dtype), (0, 0, 0))
    return sums


def batch_norm_backward(
    x: Any, dy: Any, gamma: Any, mean: Any, var: Any, eps: float = 1e-5, *, arch: int = 30,
    newer_opcodes: bool | None = None, program: bytearray | None = None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The gradients of `batch_norm`: dx, and dgamma and dbeta in f32.

    It runs 0x94 and 0x8E with `newer_opcodes`, as it does by default from level 50, and otherwise 0x63 and 0x64.
    """
    with blaming("batch_norm_backward"), np.errstate(all="ignore"):
        (x, spec), (dy, dy_spec) = _images("x", x), _images("dy", dy)
        dy_spec.expect_like(spec)
        gamma, mean, var = _per_channel(x.shape[1], gamma=gamma, mean=mean, var=var)
        values = gamma, mean, ops.rsqrt(ops.add(var, scalars.real("eps", eps)))
        runner, dx, sums = (
            _Runner(arch, program),
            allocator(x.nbytes)(x.shape, x.dtype),
            np.empty((x.shape[1], 3), np.float32),
        )
        newer, arrays = arch >= 50 if newer_opcodes is None else newer_opcodes, [_by_channel(z) for z in (x, dy, dx)]
        for some in (slice(first, first + PARTITIONS) for first in range(0, x.shape[1], PARTITIONS)):
            sums[some] = _gradients(runner, [z[some] for z in arrays], spec.tag(), [z[some] for z in values], newer)
    return dx, sums[:, 2].copy(), sums[:, 0].copy()
