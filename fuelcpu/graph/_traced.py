"""The values that a traced function sees in place of arrays."""

import operator
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from fuelcpu import ops
from fuelcpu._core.dtypes import NARROW_FLOATS, as_dtype, is_torch_dtype, short_name
from fuelcpu._core.errors import FuelTypeError
from fuelcpu._core.geometry import Shape
from fuelcpu.graph import _numpy_ops
from fuelcpu.graph._ir import Form, Value, new_tuple
from fuelcpu.ops._tracing import Symbolic

_VIEW_FUNCTIONS: set[Any] = {
    np.broadcast_to, np.expand_dims, np.flip, np.moveaxis, np.squeeze, np.swapaxes, np.transpose, np.permute_dims,
    np.matrix_transpose, np.split, np.array_split,
}  # fmt: skip
_AS_METHODS: set[Any] = {np.reshape, np.ravel, np.astype, np.sum, np.mean, np.max, np.min, np.any, np.all}
_UFUNCS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "matmul": np.matmul,
    "pow": np.power, "floordiv": np.floor_divide, "mod": np.remainder, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift, "eq": np.equal, "ne": np.not_equal,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "neg": np.negative,
    "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip


class TracingError(FuelTypeError):
    """A compiled function did something that cannot be recorded."""

    __module__ = "fuelcpu.graph"


@lru_cache(4096, typed=True)
def _view(form: Form, method: str, *arguments: Any) -> tuple[Form, int] | None:
    """None for a reshape that needs a copy."""
    if method == "reshape":
        try:
            return form.viewed(lambda x: x.reshape(arguments, copy=False))[0]
        except ValueError:
            if form.is_dense:
                raise
            return None
    if method == "index":
        # An ellipsis keeps NumPy from reading an element.
        index = [slice(*item) if type(item) is tuple else item for item in arguments]
        return form.viewed(lambda x: x[(*index, *[...] * (... not in arguments))])[0]
    return form.viewed(operator.methodcaller(method, *arguments))[0]


def _integers(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """From one sequence of them, or several."""
    items = values[0] if len(values) == 1 and np.iterable(values[0]) else values
    return tuple([x if type(x) is int or x is None else operator.index(x) for x in items])


def _index_item(item: Any) -> Any:
    if type(item) is slice:
        return _integers((item.start, item.stop, item.step))
    if item is None or item is ... or (isinstance(item, int | np.integer) and type(item) not in (bool, Traced)):
        return item
    raise TracingError("a traced value takes only integers and slices as indices: use ops.index_select")


def _index_items(index: Any) -> tuple[Any, ...]:
    return tuple(map(_index_item, index if type(index) is tuple else [index]))


class Traced(Symbolic):
    """An array whose values exist only when the plan runs. It has NumPy's views, operators and commonest methods."""

    __module__ = "fuelcpu.graph"
    __slots__ = ("_addend", "_kind", "_tracer", "_value")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tracer: Any, view: Value, addend: int = 0, kind: type = np.ndarray) -> None:
        self._tracer, self._value = tracer, view
        self._addend = addend
        """Added to an integer scalar when it is used, so that a position costs no step."""
        self._kind = kind
        """The class of what it stands for: an array, a NumPy scalar or a tensor."""

    __class__ = property(lambda self: self._kind)  # for isinstance

    @property
    def shape(self) -> Shape:
        """Known while tracing, as are the dtype and the strides."""
        shape = self._value.form.shape
        return sys.modules["torch"].Size(shape) if self._kind is not np.ndarray and self._is_tensor else shape

    @property
    def dtype(self) -> Any:
        dtype = self._value.form.dtype
        return getattr(sys.modules["torch"], dtype.name) if self._is_tensor else dtype

    @property
    def size(self) -> Any:
        if self._is_tensor:
            return lambda dim=None: self.shape if dim is None else self.shape[dim]
        return self._value.form.size

    strides = property(lambda self: self._value.form.strides)
    ndim = property(lambda self: len(self.shape))
    itemsize = property(lambda self: self._value.form.dtype.itemsize)
    nbytes = property(lambda self: self._value.form.size * self.itemsize)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    def _at(self, view: Any) -> "Traced":
        if issubclass(self._kind, np.generic):
            return self.copy()._at(view)
        buffer, _, offset = self._value
        return Traced(self._tracer, new_tuple(Value, (buffer, view[0], offset + view[1])), 0, self._kind)

    def _as_array(self) -> "Traced":
        return Traced(self._tracer, self._value, self._addend) if self._is_tensor else self

    def _refuse(self, why: str) -> NoReturn:
        self._tracer.flaw = "it catches a TracingError"
        raise TracingError(why)

    def _as_scalar(self, addend: int = 0) -> "Traced":
        """NumPy's scalars are copies, so the tracer makes one if the element is about to change."""
        scalar = Traced(self._tracer, value := self._value, addend, value.form.dtype.type)
        self._tracer.scalars.setdefault(value.buffer, []).append(scalar)
        return scalar

    @property
    def _is_tensor(self) -> bool:
        return self._kind is not np.ndarray and self._kind.__module__.startswith("torch")

    def transpose(self, *axes: Any) -> "Traced":
        """A view, as in NumPy."""
        method = "swapaxes" if self._is_tensor and len(axes) == 2 else "transpose"
        return self._at(_view(self._value.form, method, *_integers(axes)))

    def swapaxes(self, first: int, second: int) -> "Traced":
        """A view, as in NumPy."""
        return self._at(_view(self._value.form, "swapaxes", first, second))

    def squeeze(self, axis: Any = None) -> "Traced":
        """A view, as in NumPy."""
        if self._is_tensor and type(axis) is int and self.shape[axis] != 1:
            return self
        return self._at(_view(self._value.form, "squeeze", None if axis is None else _integers((axis,))))

    def view(self, dtype: Any, *sizes: int) -> "Traced":
        """The same bytes as another type, or for a tensor in another shape."""
        if self._is_tensor and not is_torch_dtype(dtype):
            return self.reshape(dtype, *sizes)
        return self._at(_view(self._value.form, "view", as_dtype(dtype) if self._is_tensor else np.dtype(dtype)))

    def reshape(self, *shape: Any, **options: Any) -> "Traced":
        """A view where the layout allows one, and otherwise a copy."""
        self._takes_no(options)
        view = _view(self._value.form, "reshape", *(shape if type(shape[0]) is int else _integers(shape)))
        return self._at(view) if view else self.copy().reshape(*shape)

    def ravel(self) -> "Traced":
        """A view if it is contiguous, and otherwise a copy."""
        return (self if self._value.form.is_dense else self.copy()).reshape(-1)

    def flatten(self) -> "Traced":
        """A copy with one axis."""
        return self.reshape(-1) if self._is_tensor else self.copy().reshape(-1)

    def _takes_no(self, options: dict[str, Any]) -> None:
        if given := [name for name, value in options.items() if value is not None and (name, value) != ("order", "C")]:
            self._refuse(f"a traced value's methods take no {given[0]}: use fuelcpu.ops")

    def copy(self, order: str = "C") -> "Traced":
        """A dense copy."""
        self._takes_no({"order": order})
        copy: Any = ops.contiguize(self)
        copy._kind = self._kind if self._is_tensor else np.ndarray
        return copy  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: Any = None) -> "Traced":
        return self.copy()

    __copy__ = __deepcopy__

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        """As in NumPy."""
        return self if not copy and self.dtype == dtype else _numpy_ops.converted(self._as_array(), np.dtype(dtype))

    def __getitem__(self, index: Any) -> "Traced":
        items = (index,) if type(index) is int or index is None else _index_items(index)
        part = self._at(_view(self._value.form, "index", *items))
        return part if part._value.form.shape or ... in items or self._is_tensor else part._as_scalar()

    def __setitem__(self, index: Any, value: Any) -> None:
        dest = self._at(_view(self._value.form, "index", *_index_items(index)))
        self._tracer.assign(dest, value)

    def __len__(self) -> int:
        if not (shape := self._value.form.shape):
            raise TracingError("a traced value of shape () has no length")
        return shape[0]

    def __iter__(self) -> Iterator["Traced"]:
        return (self[at] for at in range(len(self)))

    def _operate(self, ufunc: np.ufunc, *inputs: Any, out: Any = None) -> Any:
        if out is None and not self.shape and self._value.form.dtype.kind in "iu" and self.itemsize >= 4:
            first, other = inputs[0] is self, inputs[-1] if inputs[0] is self else inputs[0]
            if type(other) is int and abs(other) < 2**31 and (ufunc is np.add or (ufunc is np.subtract and first)):
                scalar = self._as_scalar(self._addend + (other if ufunc is np.add else -other))
                scalar._kind = self._kind if self._is_tensor else scalar._kind
                return scalar
        arrays = [x._as_array() if type(x) is Traced else x for x in (*inputs, out)]
        if self._is_tensor and not _numpy_ops.means_the_same_to_torch(ufunc, arrays[:-1]):
            self._refuse(f"PyTorch has its own rules for {ufunc.__name__} of these types: use ops.cast and fuelcpu.ops")
        result = _numpy_ops.operated(ufunc, arrays[:-1], None if out is None else arrays[-1].dtype, self._is_tensor)
        if out is not None:
            self._tracer.assign(out, result)
        result = self._like(result)
        return result if out is None else out

    def _like(self, result: "Traced") -> "Traced":
        """NumPy gives a scalar where there are no axes."""
        self._tracer.used_operators = True
        result._kind = self._kind if self._is_tensor else np.ndarray if result.shape else result.dtype.type
        return result

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = (None,), **options: Any) -> Any:
        """NumPy comes here for `array + traced` and the like."""
        if ufunc not in _UFUNCS.values() or method != "__call__" or options:
            self.__array__()
        return self._operate(ufunc, *inputs, out=out[0])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if args and args[0] is self:
            if function in _AS_METHODS or function in (np.shape, np.ndim):
                found = getattr(self, function.__name__)
                return found(*args[1:], **kwargs) if callable(found) else found
            if function in _VIEW_FUNCTIONS:
                views = [*map(self._at, self._value.form.viewed(lambda x: function(x, *args[1:], **kwargs)))]
                return views if "split" in function.__name__ else views[0]
        return self.__array__()

    def __bool__(self) -> NoReturn:
        self._refuse(
            "cannot branch on a traced value, which has no values until the plan runs: choose with ops.where, "
            "or branch outside the compiled function"
        )

    def __index__(self) -> NoReturn:
        self._refuse(
            "a traced value has no number until the plan runs. It may be a k_len, a position or an entry of start, or "
            "the indices of ops.index_select; for anything else, return it or close over a plain number"
        )

    __int__ = __float__ = __complex__ = item = tolist = __index__
    __round__ = __divmod__ = lambda self, *_: self.__index__()

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse(
            "NumPy cannot read a traced value, which has no values until the plan runs: use fuelcpu.ops inside the "
            "compiled function, such as write_slice to assign it, or return the value and use NumPy on the result"
        )

    __reduce_ex__ = __array__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise TracingError("PyTorch cannot read a traced value: use fuelcpu.ops inside the compiled function")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        raise TracingError(f"a traced value has no {name}: use fuelcpu.ops, or return the value and use the result's")

    def __format__(self, spec: str) -> str:
        return self.__index__() if spec else str(self)

    def __str__(self) -> str:
        if not self.shape:
            self._tracer.flaw = "it makes text of a traced number"
        return repr(self)

    def __repr__(self) -> str:
        return f"<Traced {self._value.form}>"


def _define_operator(name: str, ufunc: np.ufunc) -> None:
    def in_place(x: Traced, other: Any) -> Any:
        return x._operate(ufunc, x, other, out=None if issubclass(x._kind, np.generic) else x)

    setattr(Traced, f"__{name}__", lambda x, *other: x._operate(ufunc, x, *other))
    if hasattr(operator, f"i{name}"):
        setattr(Traced, f"__r{name}__", lambda x, other: x._operate(ufunc, other, x))
        setattr(Traced, f"__i{name}__", in_place)


def _reduction(name: str) -> Callable[..., Traced]:
    def method(self: Traced, axis: Any = None, third: Any = None, *, keepdims: bool = False, **options: Any) -> Traced:
        options["keepdim" if self._is_tensor else "dtype or out"] = options.get("keepdim", third)
        if self._is_tensor:
            axis, keepdims = options.pop("dim", axis), bool(options.pop("keepdim") or keepdims)
            if name in ("max", "min") and axis is not None:
                self._refuse(f"a tensor's {name} along an axis gives indices too: use ops.{name} and ops.arg{name}")
            if short_name(self._value.form.dtype) in NARROW_FLOATS and name in ("sum", "mean"):
                return self._like(getattr(ops, name)(self, axis, keepdims))
        self._takes_no(options)
        return self._like(_numpy_ops.reduced(name, self._as_array(), axis, keepdims))

    method.__doc__ = "As in NumPy."
    return method


for _name, _ufunc in _UFUNCS.items():
    _define_operator(_name, _ufunc)
for _name in ("sum", "mean", "max", "min", "any", "all", "argmax", "argmin"):
    setattr(Traced, _name, _reduction(_name))
