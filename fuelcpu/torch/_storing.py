"""Lets PyTorch store our graphs: in AOTAutograd's cache, and in the files of `aot_compile`.

What is stored is the graph of ATen ops, which takes PyTorch seconds to trace. Our plans are compiled again.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._inductor.output_code import OutputCode
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fuelcpu._core import scalars
from fuelcpu._core.collector import collector_paused
from fuelcpu._core.errors import error_prefix
from fuelcpu.torch import _options
from fuelcpu.torch._graph import CompiledGraph
from fuelcpu.torch._nodes import example, is_plain, why_unsupported

_FORMAT_VERSION = 1
_PICKLER_OPTIONS = Options(ops_filter=None, node_metadata_key_filter={"val", "is_buffer"}.__contains__)


def _pickled(graph: Any) -> bytes:
    """Pickles a graph. Nodes with equal dtypes and layouts share one fake tensor, since each is slow to rebuild."""
    first: dict[Any, Any] = {}
    examples = {node: example(node) for node in graph.module.graph.nodes if is_plain(node)}
    try:
        for node, x in examples.items():
            numbers = (*x.shape, *x.stride(), x.storage_offset())
            form = x.dtype, *(number.node.expr if isinstance(number, torch.SymInt) else number for number in numbers)
            node.meta["val"] = first.setdefault(form, x)
        return GraphPickler.dumps(graph.module, _PICKLER_OPTIONS)  # type: ignore[no-any-return]
    finally:
        for node, x in examples.items():
            node.meta["val"] = x


class StoredGraph(OutputCode):  # type: ignore[misc]
    """A `CompiledGraph` in the picklable form that AOTAutograd's cache takes."""

    __module__ = "fuelcpu.torch"

    def __init__(self, module: GraphModule, fixed: frozenset[int], options: Any, role: str, graph_break: str) -> None:
        super().__init__()
        self._boxed_call, self._pickled = True, b""
        self._settings = fixed, options._asdict(), role, graph_break
        self._graph: CompiledGraph | None = CompiledGraph(module, fixed, options, role, graph_break)

    def __call__(self, inputs: Any) -> Any:
        return (self._graph or self._load())(inputs)

    @collector_paused()
    def _load(self) -> CompiledGraph:
        fixed, options, role, graph_break = self._settings
        with torch.inference_mode(False), torch.utils._python_dispatch._disable_current_modes():
            module: Any = GraphPickler.loads(self._pickled, FakeTensorMode(shape_env=ShapeEnv()))
        module.recompile()
        self._graph = CompiledGraph(module, fixed, _options.parse(options), role, graph_break)
        return self._graph

    def prepare_for_serialization(self) -> None:
        try:
            self._pickled = self._pickled or _pickled(self._graph)
        except Exception as error:  # The graph still runs, as under any other reason not to cache it.
            raise BypassAOTAutogradCache(f"fuelcpu cannot store the graph: {error}") from error

    def post_compile(self, *_: Any) -> None:
        """Does nothing. The graph is loaded at its first call, which may never come for a backward graph."""

    def set_triton_bundle(self, _: Any) -> None:
        """Does nothing, since we have no Triton kernels."""

    def __copy__(self) -> "StoredGraph":
        """Returns self. PyTorch copies a graph to prepare it for storing, but our preparing leaves it fit to call."""
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        self.prepare_for_serialization()
        return _FORMAT_VERSION, self._pickled, self._settings

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with error_prefix("fuelcpu"):
            scalars.one_of("the stored graph's format version", state[0], [_FORMAT_VERSION])
        OutputCode.__init__(self)
        self._boxed_call, self._graph, (_, self._pickled, self._settings) = True, None, state


@cache
def _digest_of_source() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _share_memory(inputs: Sequence[Any]) -> bool:
    storages = [
        x.untyped_storage() for x in inputs if type(x) in (torch.Tensor, torch.nn.Parameter) and not why_unsupported(x)
    ]
    return len({*map(id, storages)}) < len(storages)


@contextmanager
def caching(inputs: Sequence[Any], *settings: Any) -> Iterator[None]:
    """Sets up AOTAutograd's cache for one compile.

    PyTorch's cache key names no backend, so we add a digest of this package's source, and the settings. Nor does the
    key tell which inputs share memory, though a graph that writes to one depends on that. So a graph whose inputs share
    memory is not cached.
    """
    tag = repr((torch.compiler.config.cache_key_tag, _digest_of_source(), *settings))
    whole = torch._functorch.config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True)
    alone = torch._functorch.config.patch({"enable_autograd_cache": False} if _share_memory(inputs) else {})
    with whole, alone, torch.compiler.config.patch(cache_key_tag=tag):
        yield
