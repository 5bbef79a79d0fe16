"""The ggml in llama-cpp-python as a peer of `fuelcpu-bench`, for products with weights. It repacks those it can."""

import ctypes
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_bool, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from fuelcpu._core.weight_formats import GGML_FORMATS
from fuelcpu.bench._case import Case, Job

# Its symbols include those of the base library, which it links to.
_LIBRARY = ctypes.CDLL(str(next((Path(llama_cpp.__file__).parent / "lib").glob("libggml-cpu.*"))))


class _ContextParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def _ggml(name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
    """Plain integers go as 64 bits, which suits pointers and sizes alike."""
    function = _LIBRARY[f"ggml_{name}"]
    function.restype = returns
    return function(*(c_void_p(x) if isinstance(x, int) else x for x in arguments))


_BACKEND = _ggml("backend_cpu_init")


def _buffer_types() -> list[int]:
    """Those that repack a weight, and then the plain one."""
    address = _ggml("backend_reg_get_proc_address", _ggml("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
    listed = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(_ggml("backend_get_device", _BACKEND))
    return [*iter(iter(listed).__next__, None), _ggml("backend_cpu_buffer_type")]


def _product(x: Any, w: Any, format: str, buffer_type: int) -> Callable[[], Any] | None:
    (m, k), n, memory = x.shape, len(w), ExitStack()
    contexts = weights, others = [_ggml("init", _ContextParams(1 << 20, None, True)) for _ in range(2)]
    weight = _ggml("new_tensor_2d", weights, c_int(GGMLQuantizationType[format.upper()]), k, n)
    rows = _ggml("new_tensor_2d", others, c_int(GGMLQuantizationType.F32), k, m)
    result, graph = _ggml("mul_mat", others, weight, rows), _ggml("new_graph", others)
    _ggml("build_forward_expand", graph, result)
    for context, kind in zip(contexts, (buffer_type, _ggml("backend_cpu_buffer_type")), strict=True):
        memory.callback(_ggml, "free", context)
        memory.callback(_ggml, "backend_buffer_free", _ggml("backend_alloc_ctx_tensors_from_buft", context, kind))
    if not _ggml("backend_supports_op", _BACKEND, result, returns=c_bool):
        memory.close()
        return None
    for tensor, array in (weight, w), (rows, x):
        _ggml("backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)
    out = np.ctypeslib.as_array(_ggml("get_data", result, returns=ctypes.POINTER(ctypes.c_float)), (m, n))

    def call() -> Any:
        _ggml("backend_graph_compute", _BACKEND, graph)
        return out

    weakref.finalize(call, memory.close)
    return call


def start(threads: int) -> str:
    _ggml("backend_cpu_set_n_threads", _BACKEND, c_int(threads))
    return f"of llama-cpp-python {llama_cpp.__version__}"


def prepare(case: Case, job: Job, dtype: str) -> Callable[[], Any] | None:
    if dtype != "f32" or case.op not in ("linear", "qmatmul"):
        return None
    x, w = job.operands
    data, format = (w, "f32") if case.op == "linear" else (w.data, w.format)
    if format not in ("f32", *GGML_FORMATS) or format == "q8_1":  # ggml has q8_1 only for activations.
        return None
    calls = (_product(x, data, format, kind) for kind in _buffer_types())
    return next(filter(None, calls), None)
