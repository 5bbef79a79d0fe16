"""The values that a traced function sees in place of arrays."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from fuelcpu import ops
from fuelcpu._dtypes import Dtype
from fuelcpu._errors import FuelTypeError
from fuelcpu._geometry import Shape
from fuelcpu.graph._ir import View
from fuelcpu.ops._tracing import Symbolic

# Layouts are worked out by NumPy, on arrays at this made-up address, which are never read.
_NOWHERE = 1 << 40

_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: ops.add, np.subtract: ops.sub, np.multiply: ops.mul, np.true_divide: ops.div, np.matmul: ops.matmul,
}  # fmt: skip


class TracingError(FuelTypeError):
    """A compiled function did something that cannot be recorded."""

    __module__ = "fuelcpu.graph"


def _operators(op: Callable[..., Any]) -> tuple[Any, Any, Any]:
    return lambda x, other: op(x, other), lambda x, other: op(other, x), lambda x, other: op(x, other, out=x)


def _comparison(op: Callable[..., Any]) -> Any:
    return lambda x, other: bool(x) if x.dtype.kind in "biu" else op(x, other)


class Traced(Symbolic):
    """An array whose values exist only when the plan runs. Reshapes, transposes and slices are views, as in NumPy."""

    __module__ = "fuelcpu.graph"
    __slots__ = ("_addend", "_tracer", "_view")

    def __init__(self, tracer: object, view: View, addend: int = 0) -> None:
        self._tracer, self._view, self._addend = tracer, view, addend

    @property
    def shape(self) -> Shape:
        """Known while tracing, as are the dtype and the strides."""
        return self._view.shape

    @property
    def dtype(self) -> Dtype:
        return self._view.dtype

    @property
    def strides(self) -> Shape:
        """In bytes."""
        return self._view.strides

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    def _viewed(self, method: str, *arguments: Any, **options: Any) -> "Traced":
        view = self._view
        shape, strides, offset = _layout(getattr(view.at(_NOWHERE), method)(*arguments, **options))
        return Traced(self._tracer, View(view.buffer, shape, view.dtype, strides, offset), self._addend)

    def transpose(self, *axes: Any) -> "Traced":
        """A view, as in NumPy."""
        return self._viewed("transpose", *axes)

    def swapaxes(self, first: int, second: int) -> "Traced":
        """A view, as in NumPy."""
        return self._viewed("swapaxes", first, second)

    def reshape(self, *shape: Any) -> "Traced":
        """A view where the layout allows one, and otherwise a copy."""
        try:
            return self._viewed("reshape", *shape, copy=False)
        except ValueError:
            if self._view.is_dense:
                raise
        return self.copy().reshape(*shape)

    def copy(self) -> "Traced":
        """A dense copy."""
        return ops.contiguize(self)  # type: ignore[return-value]

    def __getitem__(self, index: Any) -> "Traced":
        items = index if isinstance(index, tuple) else (index,)
        for item in items:
            if not (item is None or item is ... or type(item) in (int, slice) or isinstance(item, np.integer)):
                raise TracingError("a traced value takes only integers and slices as indices: use ops.index_select")
        return self._viewed("__getitem__", items if any(item is ... for item in items) else (*items, ...))

    def __len__(self) -> int:
        if not self.shape:
            raise TracingError("a traced value of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Traced"]:
        return (self[at] for at in range(len(self)))

    def _shifted(self, other: Any, sign: int) -> "Traced | None":
        if self.shape or self.dtype.kind not in "iu" or not isinstance(other, int | np.integer):
            return None
        return Traced(self._tracer, self._view, self._addend + sign * int(other))

    def __add__(self, other: Any) -> Any:
        return ops.add(self, other) if (position := self._shifted(other, 1)) is None else position

    def __radd__(self, other: Any) -> Any:
        return ops.add(other, self) if (position := self._shifted(other, 1)) is None else position

    def __iadd__(self, other: Any) -> Any:
        return ops.add(self, other, out=self) if (position := self._shifted(other, 1)) is None else position

    def __sub__(self, other: Any) -> Any:
        return ops.sub(self, other) if (position := self._shifted(other, -1)) is None else position

    def __neg__(self) -> Any:
        return ops.neg(self)

    __rsub__, __isub__ = _operators(ops.sub)[1:]
    __mul__, __rmul__, __imul__ = _operators(ops.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(ops.div)
    __matmul__, __rmatmul__, __imatmul__ = _operators(ops.matmul)
    __pow__, __rpow__, __ipow__ = _operators(ops.pow)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, (ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge))

    def __bool__(self) -> NoReturn:
        raise TracingError(
            "cannot branch on a traced value, which has no values until the plan runs: choose with ops.where, "
            "or branch outside the compiled function"
        )

    def __index__(self) -> NoReturn:
        raise TracingError(
            "a traced value has no number until the plan runs. It may be a k_len, a position or an entry of start, or "
            "the indices of ops.index_select; for anything else, return it or close over a plain number"
        )

    __int__ = __float__ = item = tolist = __index__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TracingError(
            "NumPy cannot read a traced value, which has no values until the plan runs: use fuelcpu.ops inside the "
            "compiled function, or return the value and use NumPy on the result"
        )

    __array_function__ = __array__

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = (None,), **options: Any) -> Any:
        """NumPy comes here for `array + traced` and the like."""
        if ufunc not in _OPERATORS or method != "__call__" or options or isinstance(inputs[0], Traced):
            self.__array__()
        if ufunc is np.add and out[0] is None:
            return self.__radd__(inputs[0])
        return _OPERATORS[ufunc](*inputs, out=out[0])

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TracingError("cannot assign to part of a traced value: use ops.write_slice, or an op's out=")

    def __repr__(self) -> str:
        return f"<Traced {str(self._view).partition(':')[2]}>"


def _layout(array: Any) -> tuple[Shape, Shape, int]:
    return array.shape, array.strides, array.ctypes.data - _NOWHERE
