"""`optimize`: packs a model's weights in place, and compiles what libraries call."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import nn

from fuelcpu._compiler import packing
from fuelcpu._compiler.passes.precision import DEEP_MODEL_LAYERS, Choice
from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelTypeError, error_prefix
from fuelcpu.torch import _layers  # noqa: F401  Importing it registers the layers.
from fuelcpu.torch._entry_points import CompiledForward, entry_points
from fuelcpu.torch._nodes import why_unsupported
from fuelcpu.torch._options import parse
from fuelcpu.torch._packed_tensor import PackedTensor
from fuelcpu.torch._threads import on_pytorchs_threads

_Model = TypeVar("_Model", bound=nn.Module)

_unpacked_in_states = WeakValueDictionary[tuple[int, int], torch.Tensor]()
"""The tensors that `unpack_state` has made, by the ids of the state dict and of the weight's handle."""


class _WeightLocation(NamedTuple):
    module: nn.Module
    name: str
    use: packing.Use
    is_transposed: bool = False


def _packable_locations(module: nn.Module) -> Iterator[_WeightLocation]:
    """Yields the packable weights that the module itself holds, not counting those of its children."""
    if isinstance(module, nn.Linear):
        yield _WeightLocation(module, "weight", "layer")
    elif type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # GPT-2's linear layer
        yield _WeightLocation(module, "weight", "layer", is_transposed=True)
    elif isinstance(module, nn.MultiheadAttention):
        yield from (_WeightLocation(module, f"{name}_proj_weight", "layer") for name in ("in", "q", "k", "v"))
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        yield _WeightLocation(module, "weight", "filters")
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is None:
        yield _WeightLocation(module, "weight", "table")
    elif isinstance(module, nn.LSTM | nn.GRU) and not module.proj_size:
        uses: dict[str, packing.Use] = {"weight_ih": "layer", "weight_hh": "recurrent"}
        yield from (_WeightLocation(module, name, uses[name[:9]]) for name in module._parameters if name[:9] in uses)
    elif hasattr(module, "num_experts"):
        for name, x in module.named_parameters(recurse=False):
            if x.ndim == 3 and len(x) == module.num_experts and min(x.shape[1:]) >= 8:
                yield _WeightLocation(module, name, "experts", getattr(module, "is_transposed", False))


def _packable_weights(model: nn.Module) -> list[list[_WeightLocation]]:
    """Lists the locations of each weight. A tied weight has several, and a computed one, as under weight norm, none."""
    found: dict[int, list[_WeightLocation]] = {}
    for place in (place for module in model.modules() for place in _packable_locations(module)):
        x = place.module._parameters.get(place.name)
        if type(x) is nn.Parameter and x.is_floating_point() and x.numel() and not why_unsupported(x):
            found.setdefault(id(x), []).append(place)
    return [*found.values()]


def _pack(model: nn.Module, precision: str | None, trace: bool) -> None:
    """Replaces the model's packable weights by `PackedTensor`s.

    A layer's role decides its format. There is no graph to show the role, so it is guessed from the order of the
    modules and from their siblings.
    """
    weights = _packable_weights(model)
    products = [place.module for places in weights for place in places if place.use != "table"]
    products = (
        [module for module in model.modules() if module in {*products}] if len(products) >= DEEP_MODEL_LAYERS else []
    )
    routers = {x for parent in model.modules() if hasattr(parent, "experts") for x in parent.children()}
    holders: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, x in module._parameters.items():
            holders.setdefault(id(x), []).append((module, name))
    for places in weights:
        module, name, use, is_transposed = min(places, key=lambda place: place.use == "table")
        x = getattr(module, name)
        is_first, is_tied_table = module in products[:1], any(place.use == "table" for place in places)
        role = {"decides_choice": use == "layer" and module in routers, "is_looked_up": is_tied_table}
        role["is_outer"] = is_first or module in products[-1:]
        formats = packing.formats_for(precision, use, (x.mT if is_transposed else x).shape, **role)
        if use == "filters" and (trace or x.ndim == 5):  # The compiler packs them, once it has folded batch norms in.
            use, formats = "table", ()
        elif use == "filters" and (is_first or x.ndim == 3):
            formats = ()
        packed = PackedTensor.of(x, Choice(use, formats), is_transposed)
        for holder, key in holders[id(x)]:
            holder._parameters[key] = packed  # type: ignore[assignment]
            if isinstance(holder, nn.RNNBase):
                holder._init_flat_weights()
            if unpack_state not in holder._state_dict_hooks.values():
                holder.register_state_dict_post_hook(unpack_state)
                holder.register_load_state_dict_pre_hook(pack_loaded)


def pack_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` hook that packs the new values of packed weights.

    It puts the parameter itself in the state dict, so PyTorch has nothing to copy.
    """
    for name, weight in module._parameters.items():
        given = state.get(prefix + name)
        if isinstance(weight, PackedTensor) and isinstance(given, torch.Tensor) and given.shape == weight.shape:
            weight.load(given.clone() if isinstance(given, PackedTensor) else given)
            state[prefix + name] = weight


def unpack_state(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A `state_dict` hook that replaces packed weights by plain tensors.

    Tied weights get the same tensor, which is how libraries that save models recognise them.
    """
    for name, x in state.items():
        if name.startswith(prefix) and isinstance(x, PackedTensor):
            values = _unpacked_in_states.get(key := (id(state), id(x.handle)))
            if values is None or not any(values is each for each in state.values()):  # An id may be used again.
                values = _unpacked_in_states[key] = x.unpacked()
            state[name] = values


def optimize(model: _Model, precision: str | None = None, *, trace: bool = True, strict: bool = False) -> _Model:
    """Prepares a model for inference, in place, and returns it.

    The weights of its layers are replaced by packed ones, which only `load_state_dict` can change, and its parameters
    stop requiring gradients. `precision`, such as "int16", "int8" or "q4_k", also narrows the weights.

    With `trace`, the model and each transformers model inside it are compiled too, each at its first call. Without it,
    PyTorch runs the ops between the layers. `strict` needs `trace`, and makes it an error to leave an op of a graph to
    PyTorch.
    """
    options = parse({"freeze": True, "precision": precision, "strict": strict})
    with error_prefix("optimize"):
        if not isinstance(model, nn.Module):
            raise FuelTypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
        if isinstance(model, torch.jit.ScriptModule):
            raise FuelTypeError("model is TorchScript, expected the module that it was made from")
        if any(isinstance(x, PackedTensor) for x in model.parameters()) and precision:
            raise FuelTypeError("model has packed weights already. To try another precision, load the model again")
        scalars.one_of("trace, under strict,", scalars.flag("trace", trace), [True, strict is not False])
        with torch.no_grad(), on_pytorchs_threads():
            _pack(model, options.precision, trace)
    for x in (*model.parameters(), *model.buffers()):
        if type(x) is not PackedTensor and not why_unsupported(x):
            x.requires_grad_(False)
            if not x.untyped_storage().resizable():  # It would keep the whole of a checkpoint's file mapped.
                x.data = x.clone()
    for part in entry_points(model):
        CompiledForward.install(part, options._asdict()) if trace else CompiledForward.remove(part)
    return model


pack_loaded.__module__ = unpack_state.__module__ = "fuelcpu.torch"  # Pickles of models name them.
