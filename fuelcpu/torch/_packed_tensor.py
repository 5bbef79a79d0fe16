"""`PackedTensor`: the parameter that `optimize` leaves in place of a weight.

It has the weight's shape and dtype, and no memory of PyTorch's. Layers run on the packed weight. Any other op that
reads it gets its values, and one that would write to it raises. Dynamo sees an ordinary object, and traces its methods.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.builtin import BuiltinVariable
from torch.utils._pytree import tree_leaves, tree_map_only

from fuelcpu._compiler import packing
from fuelcpu._compiler.passes.precision import Choice, packed_constant
from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._core.interop import as_array
from fuelcpu.torch import _handles
from fuelcpu.torch._nodes import aten

_PICKLE_VERSION = 1

LAYERS: dict[Any, Callable[..., Any]] = {}
"""Our implementation of each PyTorch function or ATen op that can use a packed weight. It may return NotImplemented."""

_METHODS = """
    __getitem__ __matmul__ __rmatmul__ __add__ __radd__ __sub__ __mul__ __rmul__ __truediv__ abs bfloat16 chunk clamp
    clone contiguous detach double expand expand_as flatten float half index_select matmul mean mm narrow new_empty
    new_ones new_zeros norm permute pow repeat reshape split squeeze sum t to transpose type_as unbind unsqueeze view
"""
_READING_MEMORY = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)


def refuse_write() -> None:
    raise FuelValueError(
        "fuelcpu: this weight is packed, and cannot be changed. Make the change before optimize, "
        "or use load_state_dict to replace its values"
    )


class PackedTensor(Tensor):  # type: ignore[misc]
    """A read-only tensor whose values are stored in one of fuelcpu's packed formats.

    It behaves as a view, with any strides, of the dense values that `handle` stands for, laid out as the original
    parameter was.
    """

    __module__ = "fuelcpu.torch"

    weight: Any
    """The packed data, a `packing.Held`."""
    handle: Tensor
    choice: Choice
    is_transposed: bool
    """Whether the parameter has the last two axes of the weight swapped."""
    is_parameter: bool
    value_dtype: torch.dtype

    @classmethod
    def of(cls, values: Tensor, choice: Choice, is_transposed: bool = False) -> Self:
        """Packs a parameter's values, for the use and in one of the formats that `choice` gives."""
        rows = values.mT if is_transposed else values
        return cls._from_packed(_packed(rows, choice), (*rows.shape,), values.dtype, choice, is_transposed)

    @classmethod
    def _from_packed(cls, weight: Any, shape: Any, dtype: torch.dtype, choice: Choice, is_transposed: bool) -> Self:
        form = torch.empty(shape, dtype=dtype, device="meta")
        made = cls._shaped_like(form.mT.contiguous() if is_transposed else form)
        made.weight, made.handle, made.choice = weight, _handles.new_handle(weight, shape), choice
        made.is_transposed, made.is_parameter, made._is_param = is_transposed, True, True
        return made

    @classmethod
    def _shaped_like(cls, form: Tensor) -> Self:
        with torch.inference_mode(False):
            made: Self = Tensor._make_wrapper_subclass(
                cls, form.shape, form.stride(), form.storage_offset(), dtype=form.dtype, device="cpu"
            )
        made.value_dtype = form.dtype
        return made

    def _viewed(self, form: Tensor) -> Self:
        view = self._shaped_like(form)
        view.weight, view.handle, view.choice = self.weight, self.handle, self.choice
        view.is_transposed, view.is_parameter = self.is_transposed, False
        return view

    def load(self, values: Tensor) -> None:
        """Packs new values in place of the old. Graphs see the new handle, but earlier views keep the old values."""
        rows = values.detach().to("cpu", self.dtype)
        self.weight = _packed(rows.mT if self.is_transposed else rows, self.choice)
        self.handle = _handles.new_handle(self.weight, (*self.handle.shape,))

    def unpacked(self) -> Tensor:
        """Returns the values as a new, plain tensor."""
        whole: Tensor = _handles.values(self.handle, self.value_dtype)
        whole = whole.mT if self.is_transposed else whole
        if self.is_parameter:  # A graph must see the weight itself, and no copy.
            return whole if torch.compiler.is_dynamo_compiling() else whole.contiguous()
        return whole.contiguous().as_strided(self.shape, self.stride(), self.storage_offset())

    def share_memory_(self) -> Self:
        """Does nothing: a packed weight never changes, so processes have no writes to share."""
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*_unpacked(args), **{name: _unpacked(x) for name, x in kwargs.items()})
        with torch._C.DisableTorchFunctionSubclass():
            if (layer := LAYERS.get(func)) and (result := layer(*args, **kwargs)) is not NotImplemented:
                return result
            if func not in _READING_MEMORY:
                return func(*args, **kwargs)
            result = func(args[0].unpacked(), *args[1:], **kwargs)
        if func is Tensor.numpy:  # A write to it would be lost.
            result.flags.writeable = False
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (layer := LAYERS.get(func)) and (result := layer(*args, **kwargs)) is not NotImplemented:
            return result
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference_mode has not decomposed it.
            return result
        if func is aten.copy_.default and args[0] is args[1]:
            return args[0]
        given = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in func._schema.arguments if x.is_write]
        if any(isinstance(x, cls) for x in tree_leaves(written)):
            refuse_write()
        if (func.is_view or func._opname.startswith("unsafe_split")) and isinstance(source := args[0], cls):
            whole = torch.empty(source.handle.shape, dtype=source.dtype, device="meta")
            forms = func(whole.as_strided(source.shape, source.stride(), source.storage_offset()), *args[1:], **kwargs)
            if any(form.dtype != source.dtype for form in tree_leaves(forms)):  # A write to a copy would be lost.
                raise FuelValueError(
                    "fuelcpu: this weight is packed. Clone it to view its bits, or use load_state_dict"
                )
            return tree_map_only(Tensor, source._viewed, forms)
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        format = getattr(self.weight, "format", None) or self.weight.dtype
        return f"PackedTensor({format}, shape={(*self.shape,)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Shares the packed data with the copy, since that data never changes."""
        if not self.is_parameter:
            return self.clone()
        return self._from_packed(self.weight, (*self.handle.shape,), self.dtype, self.choice, self.is_transposed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_parameter:
            return self.clone().__reduce_ex__(protocol)
        form = (*self.handle.shape,), self.dtype, (*self.choice,), self.is_transposed
        return restore_weight, (_PICKLE_VERSION, packing.stored(self.weight), *form)

    # Dynamo cannot trace attributes that are implemented in C, so those that models use are redefined in Python.
    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value_dtype

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:  # `Module.to` sets it even if nothing changes.
            refuse_write()


def _never_compile_alone(*functions: Any) -> None:
    """Stops Dynamo from starting a graph in these functions, or in any that they call.

    Dynamo may still trace one of them as part of its caller.
    """
    for function in functions:
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


_never_compile_alone(PackedTensor.__torch_function__, PackedTensor.__torch_dispatch__, vars(PackedTensor)["data"].fget)


def _traceable_member(name: str) -> Any:
    """Returns an override of a `Tensor` method or property that acts on the unpacked values while Dynamo traces."""
    inherited = getattr(Tensor, name)

    def method(self: PackedTensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return getattr(self.unpacked(), name)(*_unpacked(args), **kwargs)
        return inherited(self, *args, **kwargs)

    def attribute(self: PackedTensor) -> Any:
        return getattr(self.unpacked(), name) if torch.compiler.is_dynamo_compiling() else inherited.__get__(self)

    _never_compile_alone(method, attribute)
    return method if callable(inherited) else property(attribute, inherited.__set__)


for _name in (
    *_METHODS.split(),
    "T",
    "mT",
    "device",
    "dim",
    "is_cuda",
    "ndim",
    "numel",
    "requires_grad",
    "shape",
    "size",
):
    setattr(PackedTensor, _name, _traceable_member(_name))


def _mark_unless_packed(builder: Any, value: Any, guard: bool, mark: Any = VariableBuilder.mark_static_input) -> None:
    """Patches Dynamo, which takes every parameter for a graph input, and fails on a tied `PackedTensor`."""
    if not isinstance(value, PackedTensor):
        mark(builder, value, guard)


def _operate_on_values(
    operator: Any, tracer: Any, args: Any, kwargs: Any, operate: Any = BuiltinVariable._handle_insert_op_in_graph
) -> Any:
    """Patches Dynamo, which swaps operands if the first is an object, and would take `weight @ x` for `x @ weight`."""
    if args and isinstance(vars(args[0].realize()).get("value"), PackedTensor):
        args = [args[0].call_method(tracer, "unpacked", [], {}), *args[1:]]
    return operate(operator, tracer, args, kwargs)


VariableBuilder.mark_static_input = _mark_unless_packed  # type: ignore[assignment]
BuiltinVariable._handle_insert_op_in_graph = _operate_on_values  # type: ignore[assignment]


def _unpacked(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)([_unpacked(item) for item in x])
    return x.unpacked() if isinstance(x, PackedTensor) else x


def _packed(rows: Tensor, choice: Choice) -> packing.StoredWeight:
    values = as_array("a weight", rows.detach().contiguous())
    return packed_constant(values[None] if choice.use == "recurrent" else values, choice)


def restore_weight(version: int, stored: Any, shape: Any, dtype: Any, choice: Any, is_transposed: bool) -> PackedTensor:
    """Rebuilds a `PackedTensor`. Pickles of optimised models call this."""
    with error_prefix("PackedTensor"):
        scalars.one_of("the pickle's format version", version, [_PICKLE_VERSION])
    return PackedTensor._from_packed(packing.restored(*stored), shape, dtype, Choice(*choice), is_transposed)


restore_weight.__module__ = "fuelcpu.torch"
