"""Runs a function's ops one by one, with every float in f64, so that a caller can alter each result on its way."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fuelcpu._compiler import COPY, Buffer, Node, Position, Value, Weight, form_of
from fuelcpu._core.dtypes import Array, Dtype, as_dtype
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.native import span_of
from fuelcpu.check._arguments import Arguments, as_list, finite, has_floats, is_float, wide
from fuelcpu.check._functions.reading import Function
from fuelcpu.check._rules.arithmetic import limits
from fuelcpu.check._rules.choice import chosen
from fuelcpu.check._rules.pieces import Piece, data_bytes, pieces
from fuelcpu.ops._registry import OPS


def _storage_dtype(dtype: Dtype) -> Dtype:
    return np.dtype(np.float64) if has_floats(dtype) else dtype


def results_of(node: Node) -> list[Value]:
    return [node.written] if node.written else node.results[: node.call.result_count]


def _fits_fp8(x: Any) -> bool:
    """Whether each value has at most four significant bits."""
    return is_float(x) and not (np.frexp(finite(x))[0] * 16 % 1).any()


def is_conversion(given: Arguments) -> bool:
    return given.op == "cast" and has_floats(as_dtype(given["dtype"]))


def _layouts(ranking: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """Yields the device's top-k result in `shape`, once for each axis that may have been the ranked one."""
    yield ranking.reshape(shape)
    for axis in range(ranking.ndim - 1):
        if ranking.shape[axis] == shape[-1]:
            yield from (x.reshape(shape) for x in (np.moveaxis(ranking, axis, -1), ranking.swapaxes(axis, -1)))


def _in_order_of(theirs: Array, values: Array, indices: Array) -> Array:
    """Reorders the `indices` of `values` to match the order of the device's values, `theirs`.

    A row is all -1 if the device's values are near neither `values` nor their negatives.
    """
    ascending, ordered = np.take_along_axis(indices, values.argsort(), -1), np.full(indices.shape, -1)
    for signed in (-theirs, theirs):
        is_alike = np.isclose(np.sort(signed), np.sort(values), rtol=0.02, atol=0).all(-1, keepdims=True)
        ordered = np.where(is_alike, np.take_along_axis(ascending, signed.argsort().argsort(), -1), ordered)
    return ordered


def _unrounded(given: Arguments) -> list[Array]:
    """Computes a call in f64. A cast to a float type does not round, though it still saturates."""
    if not is_conversion(given):
        return as_list((given if given.op == "index_select" else given.widened()).run())
    x, largest = np.array(given["x"], np.float64), float(limits(as_dtype(given["dtype"])).max)
    return [x.clip(-largest, largest) if given["saturate"] and as_dtype(given["dtype"]).itemsize == 1 else x]


class Machine:
    """An interpreter for one run of a function. It holds the run's buffers and the position of the next op.

    For each node, a caller takes `call`, passes that to `computed`, alters the results if it likes, and calls `store`.
    The function's own arrays are never written: they are copied first.
    """

    def __init__(self, function: Function, rng: np.random.Generator | None = None) -> None:
        """`rng` breaks those ties in `top_k` that the device's results do not settle."""
        self.function, self.position, self._rng = function, 0, rng
        self._given = {x.buffer: (span_of(array)[0], x.form.low) for x, array in function.arguments.items()}
        self._own: dict[Buffer, tuple[Array, int, Dtype]] = {}
        """For each buffer of this run: its elements, how many bytes lie before offset 0, and its declared dtype."""
        self._last_use = {x.buffer: at for at, node in enumerate(function.nodes) for x in node.reads}
        self._last_use |= {x.buffer: len(function.nodes) for x in function.results + function.written}
        sources = {x.buffer for node in function.nodes for x in node.reads if x.buffer.address}
        given = data_bytes(function.arguments.values()) + sum(buffer.nbytes for buffer in sources)
        self.most_bytes = given + sum(x.form.nbytes for x in function.results)

    def fork(self) -> "Machine":
        """Returns a machine that can continue from this position without affecting this one."""
        other, changing = copy.copy(self), {x.written.buffer for x in self.function.nodes if x.written}
        other._own = {key: (x.copy() if key in changing else x, *rest) for key, (x, *rest) in self._own.items()}  # type: ignore[misc]
        return other

    def _address(self, buffer: Buffer) -> tuple[int, int]:
        return self._given.get(buffer, (buffer.address, 0))

    def read(self, value: Value) -> Array:
        buffer, form, offset = value.buffer, value.form, value.offset
        if not form.size:
            return np.zeros(form.shape, form.dtype)
        if buffer not in self._own:
            if address := self._address(buffer)[0]:
                return form.at(address + offset, (self.function, buffer), writable=False)
            self._make_own(value)
        flat, before, declared = self._own[buffer]
        if declared != form.dtype and (has_floats(declared) or has_floats(form.dtype)):
            raise FuelValueError(f"fn views the bits of a computed {declared} as {form.dtype}, expected a cast")
        growth = flat.itemsize // declared.itemsize
        strides = [stride * growth for stride in form.strides]
        return np.ndarray(form.shape, _storage_dtype(form.dtype), flat, (before + offset) * growth, strides)

    def _make_own(self, value: Value) -> None:
        dtype, (address, low) = value.form.dtype, self._address(value.buffer)
        whole = form_of((value.buffer.nbytes // dtype.itemsize,), dtype)
        flat = (
            whole.at(address + low).astype(_storage_dtype(dtype))
            if address
            else np.zeros(whole.shape, _storage_dtype(dtype))
        )
        self._own[value.buffer] = flat, -low, dtype

    def _write(self, value: Value, array: Array, is_new: bool) -> None:
        if is_new and value.is_whole:
            self._own[value.buffer] = np.ascontiguousarray(array).reshape(-1), 0, value.form.dtype
        elif value.form.size:
            if value.buffer not in self._own:
                self._make_own(value)
            self.read(value)[...] = array

    def _argument(self, item: Any) -> Any:
        if type(item) is Position:
            return int(self.read(item.value)) + item.addend
        if type(item) is Weight:
            return item.with_arrays(self._argument(item.parts))
        if type(item) is tuple:
            return tuple(map(self._argument, item))
        return self.read(item) if type(item) is Value else item

    def call(self, node: Node) -> Arguments | Callable[[], list[Array]]:
        """Returns a node's call as `Arguments`. For a copy or a NumPy operator, returns a function that computes it."""
        op, arguments = node.op, {name: self._argument(item) for name, item in node.arguments.items()}
        if op is COPY:
            return lambda: [np.array(arguments["source"], _storage_dtype(arguments["source"].dtype))]
        if op.family == "host" and node.name.startswith("numpy."):
            return partial(_through_numpy, node, **arguments)
        if OPS.get(name := node.name) is not op:
            raise FuelValueError(f"fn calls {name}, expected only the functions of fuelcpu.ops or PyTorch")
        given = Arguments(name, (), arguments).general()
        floats = (x.form.dtype for x in node.reads if has_floats(x.form.dtype))
        given.declared = np.dtype(np.float32) if name in ("index_select", "dequantize") else next(floats, None)
        if self.function.has_fp8 and name in ("matmul", "linear") and all(map(_fits_fp8, [*given.values()][:2])):
            given.declared = as_dtype("f8e4m3")
        return given

    def in_pieces(self, node: Node, given: Arguments, memory_factor: int = 1) -> Iterator[Piece]:
        return pieces(given, sum(x.form.size for x in results_of(node)), self.most_bytes * memory_factor)

    def computed(self, node: Node, given: Arguments | Callable[[], list[Array]]) -> list[Array]:
        """Returns the node's results in f64, with nothing rounded."""
        if not isinstance(given, Arguments):
            return given()
        if given.op == "top_k":
            return self._top_k(given.widened())
        return assembled(node, ((piece, _unrounded(piece.given)) for piece in self.in_pieces(node, given, 4)))

    def _top_k(self, given: Arguments) -> list[Array]:
        """Computes `top_k`, and takes the device's own choices wherever they are equally good."""
        x = given["x"]
        order = self._rng.permutation(x.shape[-1]) if self._rng else np.arange(x.shape[-1])
        values, places = given.changed(x=x[..., order]).run()
        indices = order[places].astype(places.dtype)

        def tried(theirs: Array) -> tuple[Array, Array, Any]:
            if is_float(theirs):
                theirs = _in_order_of(finite(theirs), finite(values), indices)
            picked = chosen(x, theirs)
            same = np.sort(picked) == np.sort(values) if self.function.ranks_in_any_order else picked == values
            return theirs.astype(indices.dtype), picked, same.all(-1, keepdims=True)

        # Indices come last, and so prevail. Of the layouts, the one that fits most rows is taken for the device's.
        for other in sorted((y for y in self.function.choices if y.size == indices.size), key=is_float, reverse=True):
            theirs, picked, is_as_good = max(map(tried, _layouts(other, indices.shape)), key=lambda x: int(x[2].sum()))
            indices, values = np.where(is_as_good, theirs, indices), np.where(is_as_good, picked, values)
        return [values, indices]

    def store(self, arrays: Sequence[Array]) -> None:
        """Stores the results of the next node, frees the buffers that are now dead, and moves on."""
        node = self.function.nodes[self.position]
        for value, array in zip(results_of(node), arrays, strict=True):
            self._write(value, array, not node.written)
        for x in (x for x in node.reads if self._last_use[x.buffer] == self.position):
            self._own.pop(x.buffer, None)
        self.position += 1

    def finish(self) -> list[Array]:
        """Runs the remaining nodes unaltered, and returns the results and then the written arguments."""
        for node in self.function.nodes[self.position :]:
            self.store(self.computed(node, self.call(node)))
        arrays = map(self.read, self.function.results + self.function.written)
        return [wide(x) if is_float(x) else x for x in arrays]


def _through_numpy(node: Node, inputs: Sequence[Array], step: Any) -> list[Array]:
    out = np.zeros(node.results[0].form.shape, _storage_dtype(node.results[0].form.dtype))
    if node.name == "numpy.astype" and is_float(out):
        out[...] = inputs[0]
    else:
        step.function(*(wide(x) if is_float(x) else x for x in inputs), out)
    return [out]


def assembled(node: Node, parts: Iterable[tuple[Piece, Sequence[Array]]]) -> list[Array]:
    """Joins the results of a node's pieces into its whole results."""
    forms, whole = [x.form for x in results_of(node)], list[Array]()
    for piece, arrays in parts:
        if not piece.spans:
            return [
                np.require(x, _storage_dtype(form.dtype), ["C", "W"]) for x, form in zip(arrays, forms, strict=True)
            ]
        whole = whole or [np.empty(form.shape, _storage_dtype(form.dtype)) for form in forms]
        for result, array in zip(whole, arrays, strict=True):
            result[piece.place(result.shape)] = array
    return whole
