"""What a traced function gets in place of arrays."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler import Value, size_as_operand
from fuelcpu._core.dtypes import NARROW_FLOATS, as_dtype, is_torch_dtype, short_name
from fuelcpu._core.geometry import Shape, dense_strides
from fuelcpu._core.sizes import Size
from fuelcpu._core.views import whole_number
from fuelcpu.graph import _numpy_ops, _views
from fuelcpu.graph._errors import TracingError, refuse_gradient
from fuelcpu.graph._traced_size import TracedSize, unwrapped, wrapped
from fuelcpu.ops._tracing import Symbolic

_AS_METHODS: set[Any] = {np.reshape, np.ravel, np.astype, np.sum, np.mean, np.max, np.min, np.any, np.all}
_UFUNCS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "matmul": np.matmul,
    "pow": np.power, "floordiv": np.floor_divide, "mod": np.remainder, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift, "eq": np.equal, "ne": np.not_equal,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "neg": np.negative,
    "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
_NO_NUMBER = (
    "a traced value has no number until the plan runs. It may be a k_len, a position or an entry of start, or the "
    "indices of ops.index_select; for anything else, return it or close over a plain number"
)
_NO_VALUES = (
    "NumPy cannot read a traced value, which has no values until the plan runs: use fuelcpu.ops inside the traced "
    "function, such as ops.sqrt for np.sqrt or ops.write_slice for an assignment, or return the value and use NumPy "
    "on the result"
)


def _integers(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Normalises axes or sizes that were passed either as one sequence or as separate arguments."""
    items = values[0] if len(values) == 1 and np.iterable(values[0]) else values
    return tuple([x if x is None else whole_number(unwrapped(x)) for x in items])


def _is_basic_index(item: Any) -> bool:
    return item is None or item is ... or type(item) in (slice, int, Size) or issubclass(type(item), np.integer)


def _with_values(tree: Any) -> Any:
    """Replaces each `Traced` in a tree with its elements, for NumPy. Raises unless each depends on constants alone."""
    if type(tree) is dict:
        return {name: _with_values(item) for name, item in tree.items()}
    return (
        type(tree)(map(_with_values, tree))
        if type(tree) in (tuple, list)
        else tree._constant_values()
        if type(tree) is Traced
        else tree
    )


class Traced(Symbolic):
    """The stand-in for an array or a tensor while `fuelcpu.compile` traces a function.

    It has a shape and a dtype, but no elements until the plan runs. It supports `fuelcpu.ops`, and NumPy's views,
    operators and commonest methods. Anything that needs the elements, such as a branch, raises `TracingError`.

    A traced value that depends on constants alone also does whatever else an array does, by computing its elements at
    once.
    """

    __module__ = "fuelcpu.graph"
    __slots__ = ("_addend", "_kind", "_tracer", "_value")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tracer: Any, view: Value, addend: int = 0, kind: type = np.ndarray) -> None:
        self._tracer, self._value = tracer, view
        self._addend = addend
        """A number that is yet to be added to an integer scalar, so that `position + 1` costs no step."""
        self._kind = kind
        """The class that this stands in for: an array, a NumPy scalar or a tensor."""

    __class__ = property(lambda self: self._kind)  # for isinstance

    @property
    def shape(self) -> Shape:
        """The shape, which is known while tracing. A size that changes between calls is symbolic."""
        form = self._value.form
        as_shape: Callable[[Any], tuple[int, ...]] = (
            wrapped if form.is_symbolic or not self._is_tensor else sys.modules["torch"].Size
        )
        return as_shape(form.shape)

    @property
    def dtype(self) -> Any:
        dtype = self._value.form.dtype
        return getattr(sys.modules["torch"], dtype.name) if self._is_tensor else dtype

    @property
    def size(self) -> Any:
        if self._is_tensor:
            return lambda dim=None: self.shape if dim is None else self.shape[dim]
        return wrapped(self._value.size)

    strides = property(lambda self: wrapped(self._value.strides))
    ndim = property(lambda self: self._value.ndim)
    itemsize = property(lambda self: self._value.form.dtype.itemsize)
    nbytes = property(lambda self: wrapped(self._value.size * self.itemsize))
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    def _viewable(self) -> "Traced":
        """The value to take a view of. A scalar is copied first, since NumPy's scalars share no memory."""
        return self.copy() if issubclass(self._kind, np.generic) or self._addend else self

    def _with_view(self, view: Value) -> "Traced":
        return Traced(self._tracer, view, 0, self._kind if self._is_tensor else np.ndarray)

    def _rearranged(self, view: Callable[[Any], Any]) -> "Traced":
        return self._with_view(_views.rearranged(self._viewable()._value, view))

    @property
    def _is_constant(self) -> bool:
        return bool(self._tracer.graph.is_constant(self._value))

    def _constant_values(self, why: str = _NO_VALUES) -> Any:
        """The elements, as a read-only array or a scalar. Raises `TracingError(why)` unless they are constant."""
        if (values := self._tracer.values_of(self)) is None:
            self._refuse(why)
        return values[()] if issubclass(self._kind, np.generic) else values

    def _as_array(self) -> "Traced":
        return Traced(self._tracer, self._value, self._addend) if self._is_tensor else self

    def _refuse(self, why: str) -> NoReturn:
        self._tracer.refusal = why
        raise TracingError(why)

    def _as_scalar(self, addend: int = 0) -> "Traced":
        scalar = Traced(self._tracer, value := self._value, addend, value.form.dtype.type)
        self._tracer.scalars.setdefault(value.buffer, []).append(scalar)
        return scalar

    @property
    def _is_tensor(self) -> bool:
        return self._kind is not np.ndarray and self._kind.__module__.startswith("torch")

    def transpose(self, *axes: Any) -> "Traced":
        """Returns a view with the axes permuted, as in NumPy. For a tensor, two axes are swapped, as in PyTorch."""
        method = "swapaxes" if self._is_tensor and len(axes) == 2 else "transpose"
        return self._rearranged(operator.methodcaller(method, *_integers(axes)))

    def swapaxes(self, first: int, second: int) -> "Traced":
        """Returns a view with two axes swapped, as in NumPy."""
        return self._rearranged(operator.methodcaller("swapaxes", first, second))

    def squeeze(self, axis: Any = None) -> "Traced":
        """Returns a view without the given axes of size 1, or by default without any such axis, as in NumPy."""
        if self._is_tensor and type(axis) is int and self.shape[axis] != 1:
            return self
        return self._rearranged(operator.methodcaller("squeeze", None if axis is None else _integers((axis,))))

    def view(self, dtype: Any, *sizes: int) -> "Traced":
        """Reinterprets the bytes as another dtype. A tensor may be given a shape instead, as in PyTorch."""
        if self._is_tensor and not is_torch_dtype(dtype):
            return self.reshape(dtype, *sizes)
        return self._with_view(self._viewable()._value.view(as_dtype(dtype) if self._is_tensor else np.dtype(dtype)))

    def reshape(self, *shape: Any, **options: Any) -> "Traced":
        """Returns the elements in another shape: as a view where the strides allow one, and otherwise as a copy."""
        self._refuse_options(options)
        return self._with_view(self._viewable()._value.reshape(_integers(shape)))

    def ravel(self) -> "Traced":
        """Returns the elements along one axis: as a view if the array is contiguous, and otherwise as a copy."""
        axes = zip(self._value.shape, self._value.strides, dense_strides(self._value.shape, self.itemsize), strict=True)
        return (self if all(size == 1 or step == usual for size, step, usual in axes) else self.copy()).reshape(-1)

    def flatten(self) -> "Traced":
        """Returns a copy with one axis. For a tensor, the result is a view where possible, as in PyTorch."""
        return self.reshape(-1) if self._is_tensor else self.copy().reshape(-1)

    def _refuse_options(self, options: dict[str, Any]) -> None:
        if given := [name for name, value in options.items() if value is not None and (name, value) != ("order", "C")]:
            self._refuse(f"a traced value's methods take no {given[0]}: use fuelcpu.ops")

    def copy(self, order: str = "C") -> "Traced":
        """Returns a C-contiguous copy. Only the order "C" is supported."""
        self._refuse_options({"order": order})
        copy: Any = ops.contiguize(self)
        copy._kind = self._kind if self._is_tensor else np.ndarray
        return copy  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: Any = None) -> "Traced":
        return self.copy()

    __copy__ = __deepcopy__

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        """Converts to another dtype, as in NumPy. `copy=False` skips the copy if the dtype is unchanged."""
        return self if not copy and self.dtype == dtype else _numpy_ops.record_astype(self._as_array(), np.dtype(dtype))

    def __getitem__(self, index: Any) -> Any:
        items = unwrapped(index if type(index) is tuple else (index,))
        if not all(map(_is_basic_index, items)):
            why = "a traced value takes only integers and slices as indices: use ops.index_select"
            return self._constant_values(why)[_with_values(index)]
        part = self._with_view(self._viewable()._value[items])
        return part if part.ndim or any(x is ... for x in items) or self._is_tensor else part._as_scalar()

    def __setitem__(self, index: Any, value: Any) -> None:
        items = unwrapped(index if type(index) is tuple else (index,))
        if not all(map(_is_basic_index, items)):
            self._refuse("a traced value takes only integers and slices as indices: use ops.write_rows")
        self._tracer.assign(self._with_view(self._value[items]), value)

    def __len__(self) -> int:
        """The first size. Python needs a real `int`, so this pins a symbolic size, which `shape[0]` does not."""
        if not self.ndim:
            raise TracingError("a traced value of shape () has no length")
        return int(self._value.shape[0])

    def __iter__(self) -> Iterator["Traced"]:
        return (self[at] for at in range(len(self)))

    def _operate(self, ufunc: np.ufunc, *inputs: Any, out: Any = None) -> Any:
        """Records an operator. If all its inputs are constants and none is a tensor, NumPy computes it at once."""
        for x in inputs:
            refuse_gradient("a tensor that the function closes over", None if type(x) is Traced else x)
        if out is None and all(x._is_constant and not x._is_tensor for x in inputs if type(x) is Traced):
            return ufunc(*_with_values(inputs))
        if out is None and not self.shape and self._value.form.dtype.kind in "iu" and self.itemsize >= 4:
            first, other = inputs[0] is self, inputs[-1] if inputs[0] is self else inputs[0]
            if type(other) is int and abs(other) < 2**31 and (ufunc is np.add or (ufunc is np.subtract and first)):
                scalar = self._as_scalar(self._addend + (other if ufunc is np.add else -other))
                scalar._kind = self._kind if self._is_tensor else scalar._kind
                return scalar
        inputs = tuple(size_as_operand(unwrapped(x), self._value.dtype) if type(x) is TracedSize else x for x in inputs)
        arrays = [x._as_array() if type(x) is Traced else x for x in (*inputs, out)]
        if self._is_tensor and not _numpy_ops.means_the_same_to_torch(ufunc, arrays[:-1]):
            self._refuse(f"PyTorch has its own rules for {ufunc.__name__} of these types: use ops.cast and fuelcpu.ops")
        result = _numpy_ops.record_ufunc(ufunc, arrays[:-1], None if out is None else arrays[-1].dtype, self._is_tensor)
        if out is not None:
            self._tracer.assign(out, result)
        result = self._with_result_class(result)
        return result if out is None else out

    def _with_result_class(self, result: "Traced") -> "Traced":
        """Sets the class that a result stands in for: a tensor, an array, or a scalar if it has no axes."""
        result._kind = self._kind if self._is_tensor else np.ndarray if result.shape else result.dtype.type
        return result

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy comes here for `array + traced` and the like."""
        if ufunc not in _UFUNCS.values() or method != "__call__" or options.keys() - {"out"}:
            return getattr(ufunc, method)(*_with_values(inputs), **_with_values(options))
        return self._operate(ufunc, *inputs, out=options.get("out", [None])[0])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if args and args[0] is self:
            if function in _AS_METHODS or function in (np.shape, np.ndim):
                found = getattr(self, function.__name__)
                return found(*args[1:], **kwargs) if callable(found) else found
            if function in _views.AXIS_FUNCTIONS:
                return self._rearranged(lambda x: function(x, *args[1:], **kwargs))
            if function in _views.SIZE_FUNCTIONS:
                options = {name: unwrapped(x) for name, x in kwargs.items()}
                made = _views.SIZE_FUNCTIONS[function](self._viewable()._value, *unwrapped(args[1:]), **options)
                return [*map(self._with_view, made)] if type(made) is list else self._with_view(made)
        return function(*_with_values(args), **_with_values(kwargs))

    def __bool__(self) -> bool:
        why = (
            "cannot branch on a traced value, which has no values until the plan runs: choose with ops.where, "
            "or branch outside the compiled function"
        )
        return bool(self._constant_values(why))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._constant_values(), dtype, copy=copy)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._constant_values().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise TracingError("PyTorch cannot read a traced value: use fuelcpu.ops inside the compiled function")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        if self._is_tensor or not self._is_constant:
            raise TracingError(
                f"a traced value has no {name}: use fuelcpu.ops, or return the value and use the result's"
            )
        return getattr(self._constant_values(), name)

    def __format__(self, spec: str) -> str:
        return format(self._constant_values(_NO_NUMBER), spec) if spec else repr(self)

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
                return self._with_result_class(getattr(ops, name)(self, axis, keepdims))
            if name == "sum" and self._value.dtype.kind == "u":
                self._refuse_options(options)
                return self._with_result_class(ops.cast(ops.sum(self, axis, keepdims), np.int64))  # type: ignore[arg-type]
        self._refuse_options(options)
        return self._with_result_class(_numpy_ops.record_reduction(name, self._as_array(), axis, keepdims))

    method.__doc__ = f"NumPy's `{name}` along `axis`, or over all the elements."
    return method


def _number_method(name: str) -> Callable[..., Any]:
    def method(self: Traced, *args: Any) -> Any:
        return getattr(self._constant_values(_NO_NUMBER), name)(*args)

    method.__doc__ = "As for an array, but raises `TracingError` unless the value depends on constants alone."
    return method


for _name, _ufunc in _UFUNCS.items():
    _define_operator(_name, _ufunc)
for _name in ("sum", "mean", "max", "min", "any", "all", "argmax", "argmin"):
    setattr(Traced, _name, _reduction(_name))
for _name in ("__index__", "__int__", "__float__", "__complex__", "__round__", "__divmod__", "item", "tolist"):
    setattr(Traced, _name, _number_method(_name))
