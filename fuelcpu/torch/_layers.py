"""Runs layers on packed weights outside any graph.

A function here may return NotImplemented, and PyTorch then runs the layer on the unpacked weight. Autograd and autocast
sit above ATen's ops, so they work as usual. We intercept functions above them, such as `functional.linear`, only for
calls in which they need not see the ATen ops.
"""

from collections.abc import Callable
from functools import wraps
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from fuelcpu import PackedWeight, ops
from fuelcpu._compiler import packing
from fuelcpu._core.errors import FuelError
from fuelcpu._core.interop import as_array, to_torch
from fuelcpu.torch import _recurrent
from fuelcpu.torch._aten.indexing import bag_options
from fuelcpu.torch._nodes import aten, flattened
from fuelcpu.torch._observers import is_profiling, layer_observer, profiled
from fuelcpu.torch._packed_tensor import LAYERS, PackedTensor
from fuelcpu.torch._threads import on_pytorchs_threads

_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def _implements(*functions: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Returns a decorator that registers a layer in `LAYERS` for these PyTorch functions.

    If one of our ops refuses the arguments, PyTorch gets the call, and raises its own error.
    """

    def register(layer: Callable[..., Any]) -> None:
        def run(*args: Any, **kwargs: Any) -> Any:
            if torch._C._len_torch_dispatch_stack():  # A mode, such as that of `make_fx`, would not see our kernel.
                return NotImplemented
            try:
                with on_pytorchs_threads():
                    return layer(*args, **kwargs)
            except MemoryError:
                raise
            except FuelError:
                return NotImplemented

        @wraps(layer)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if not (observe := layer_observer.get()) and not is_profiling():
                return run(*args, **kwargs)
            with profiled(name), torch.utils._python_dispatch._disable_current_modes():
                start, result = perf_counter(), run(*args, **kwargs)
            if observe and result is not NotImplemented:
                observe(name, perf_counter() - start)
            return result

        LAYERS.update(dict.fromkeys(functions, observed))

    return register


def _is_recorded() -> bool:
    """Whether `torch.jit.trace` or forward-mode autograd needs to see ATen's ops."""
    return bool(torch._C._is_tracing() or forward_ad._current_level >= 0)


def _is_in_order(w: PackedTensor) -> bool:
    """Whether the view's rows are in the same order as those of the packed weight."""
    return bool(w.ndim > 1 and w.mT.is_contiguous() if w.is_transposed else w.is_contiguous())


def _whole_weight(w: Any) -> Any:
    """Returns the packed weight if `w` views all of it, in order. Otherwise returns None."""
    is_whole = type(w) is PackedTensor and _is_in_order(w) and w.numel() == w.handle.numel()
    return w.weight if is_whole and (*filter((1).__ne__, w.shape),) == (*filter((1).__ne__, w.handle.shape),) else None


def _matrix_rows(w: Any) -> tuple[Any, slice] | None:
    """If `w` views whole rows of a matrix or of one expert, returns that packed weight and the slice of rows."""
    if type(w) is not PackedTensor or w.ndim != 2 or not _is_in_order(w) or w.choice.use in ("filters", "recurrent"):
        return None
    (*experts, n, k), (first, rest) = w.handle.shape, divmod(w.storage_offset(), w.shape[1])
    if rest or w.shape[1] != k or first % n + len(w) > n or (w.is_transposed and len(w) < n):
        return None
    return w.weight._expert(first // n) if experts else w.weight, slice(first % n, first % n + len(w))


def _product(x: Tensor, w: Any, bias: Tensor | None) -> Any:
    is_usual = type(w) is PackedTensor and w.is_parameter and not w.is_transposed and w.choice.use == "layer"
    if not (found := (w.weight, None) if is_usual else _matrix_rows(w)):
        return NotImplemented
    if type(x) is not Tensor or x.dtype != w.dtype or (bias is not None and bias.dtype != x.dtype):
        return NotImplemented
    (weight, rows), takes_bias = found, bias is None or bias.ndim == 1
    y = x.new_empty((*x.shape[:-1], weight.shape[0]))
    if takes_bias and (is_usual or len(w) == weight.shape[0]):
        ops.linear(x, weight, bias, out=y)
        return y
    ops.linear(x, weight, out=y)
    return y[..., rows].contiguous().add_(0 if bias is None else bias)


@_implements(functional.linear, aten.linear.default, name="linear")
def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    wants_gradient = torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad))
    if wants_gradient or _is_recorded():
        return NotImplemented
    if not torch.is_autocast_enabled("cpu"):
        return _product(input, weight, bias)
    if not all(x is None or x.dtype in _AUTOCAST for x in (input, weight, bias)):
        return NotImplemented
    # Autocast would unpack the weight to narrow it.
    y = _product(input.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype))
    return y if y is NotImplemented else y.to(torch.get_autocast_dtype("cpu"))


@_implements(aten.mm.default, aten.addmm.default, name="linear")
def _matrix_product(*given: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    *bias, x, w = given
    return _product(x, w.t(), *bias or [None]) if beta == alpha == 1 else NotImplemented


@_implements(aten.bmm.default, name="linear")
def _batch_of_products(x: Tensor, w: Tensor) -> Any:
    """Catches `matmul` of an input that is not contiguous, for which PyTorch repeats the weight along the batch."""
    is_repeated = x.ndim == w.ndim == 3 and len(x) == len(w) > 0 and (len(w) == 1 or not w.stride(0))
    return _product(x, w[0].t(), None) if is_repeated else NotImplemented


@_implements(aten._grouped_mm.default, name="grouped_linear")
def _experts(x: Tensor, w: Tensor, ends: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Any:
    weight = _whole_weight(w.mT) if w.ndim == 3 and x.ndim == 2 and x.dtype == w.dtype else None
    if weight is None or ends is None or bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    groups = np.searchsorted(as_array("offs", ends), np.arange(len(x)), "right")
    used, out = int(np.count_nonzero(groups < len(w))), x.new_zeros((len(x), 1, w.shape[2]))
    ops.grouped_linear(x[:used], weight, groups[:used, None], out=out[:used])
    return out[:, 0]


def _lookup_table(w: Any) -> Any:
    """Returns the packed weight if `w` is all of it and its rows can be looked up. Otherwise returns None."""
    weight = _whole_weight(w) if type(w) is PackedTensor and w.shape == w.handle.shape else None
    return (
        None if weight is None or (isinstance(weight, PackedWeight) and packing.is_rotated(weight._coding)) else weight
    )


@_implements(aten.embedding.default, aten.index.Tensor, name="index_select")
def _embedding(table: Tensor, given: Tensor | list[Tensor], *_: Any) -> Any:
    """Looks up rows. This also takes `weight[positions]`, which is how some models read their position embeddings."""
    indices, *others = given if isinstance(given, list | tuple) else [given]
    if others or table.ndim != 2:
        return NotImplemented
    if (weight := _lookup_table(table)) is None or indices.dtype not in (torch.int64, torch.int32):
        return NotImplemented
    return to_torch(ops.index_select(weight, indices)).to(table.dtype)


@_implements(aten._embedding_bag_forward_only.default, name="embedding_bag")
def _bags(table: Tensor, indices: Tensor, offsets: Tensor, *given: Any) -> Any:
    defaults: tuple[Any, ...] = False, 0, False, None, False, -1
    _, mode, _, *options = given + defaults[len(given) :]
    if (weight := _lookup_table(table)) is None:
        return NotImplemented
    y = to_torch(ops.embedding_bag(weight, indices, offsets, *bag_options(mode, *options))).to(table.dtype)
    return y, *(indices.new_empty(0) for _ in range(3))


@_implements(aten.convolution.default, name="convolution")
def _convolution(x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Any:
    *sliding, transposed, _, groups = options
    if (weight := _whole_weight(w)) is None or transposed or w.shape != weight.shape:
        return NotImplemented
    stride, padding, dilation = (given[0] if len(given) == 1 else (*given,) for given in sliding)
    convolve: Any = (ops.conv1d, ops.conv2d, ops.conv3d)[w.ndim - 3]
    if w.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous():
        y = convolve(x.permute(0, 2, 3, 1), weight, bias, stride, padding, dilation, groups, layout="b01f_oi01_b01f")
        return to_torch(y).permute(0, 3, 1, 2)
    return to_torch(convolve(x, weight, bias, stride, padding, dilation, groups))


def _recurrent_layers(cell: str, x: Tensor, *given: Any) -> Any:
    """Runs `torch.lstm` or `torch.gru`. A `PackedSequence` arrives as its rows and the batch size at each time."""
    counts, (states, weights, has_biases, *options) = (None, given) if type(given[2]) is bool else (given[0], given[1:])
    if _is_recorded() or not _recurrent.is_supported(x, states, weights, has_biases, *options):
        return NotImplemented
    groups, step, directions = [], 2 + 2 * has_biases, 1 + options[3]
    for at in range(0, len(weights), step):
        w_ih, w_hh = weights[at : at + 2]
        b_ih, b_hh = weights[at + 2 : at + 4] if has_biases else (None, None)
        if _whole_weight(w_ih) is None or _whole_weight(w_hh) is None:
            return NotImplemented
        groups.append((w_ih.weight, w_hh.weight, b_ih, None if b_hh is None else b_hh[None]))
    time, lengths = int(counts is None and options[4]), None
    if counts is not None:
        x, lengths = torch._pad_packed_sequence(x, counts, False, 0, -1)
    layers = [groups[at : at + directions] for at in range(0, len(groups), directions)]
    x, *states = (as_array("an input", each) for each in (x.transpose(0, time), *flattened(states)))
    y, *last = map(to_torch, _recurrent.run_layers(cell, x, states, layers, lengths))
    return y.transpose(0, time) if lengths is None else torch._pack_padded_sequence(y, lengths, False)[0], *last


for _function, _cell in _recurrent.CELLS.items():
    _implements(_function, name=_cell)(lambda *given, cell=_cell: _recurrent_layers(cell, *given))
