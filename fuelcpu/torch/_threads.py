"""Our kernels run on PyTorch's threads, and on as many as it would use."""

import ctypes
import sys

import torch

from fuelcpu._core.runtime import using_threads


def _find_openmp() -> int:
    """The address of the `GOMP_parallel` that PyTorch calls, or 0. GNU's, LLVM's and Intel's runtimes all export it.

    On Linux a preloaded runtime comes before the one that PyTorch was linked with. Windows finds none.
    """
    for library in [None] * (sys.platform == "linux") + [torch._C.__file__]:
        if entry := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            return ctypes.cast(entry, ctypes.c_void_p).value or 0
    return 0


_OPENMP = _find_openmp()


def on_pytorchs_threads() -> using_threads:
    return using_threads(torch.get_num_threads(), _OPENMP)
