"""Run by the build: derives the C lists, the cffi binding and the stub of byte_kernels from the package's tables."""

import contextlib
import io
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from unittest.mock import MagicMock

import cffi

ROOT = Path(__file__).resolve().parent.parent
HEADERS = [
    "native/types.h",
    "native/cpu.h",
    "native/threads.h",
    "kernels/params.h",
    "dispatch/call.h",
    "dispatch/digest.h",
]

# The extension is yet to be built, and the package's own __init__ would call it.
sys.modules["_fuelcpu_native"] = MagicMock()
sys.modules["fuelcpu"] = types.ModuleType("fuelcpu")
sys.modules["fuelcpu"].__path__ = [str(ROOT / "fuelcpu")]

from fuelcpu._core.routines import ROUTINES  # noqa: E402
from fuelcpu.dispatch._kernels import named_kernels  # noqa: E402
from fuelcpu.ops._formulas import FORMULAS  # noqa: E402


def c_list(macro: str, rows: Iterable[str]) -> str:
    return f"#define {macro}(X) {' '.join(f'X({row})' for row in rows)}\n"


def c_enum(prefix: str, names: Iterable[str]) -> str:
    return f"enum {{ {''.join(f'{prefix}_{name}, ' for name in names)}{prefix}_COUNT }};\n"


def kernel_list_header() -> str:
    routines = {routine.name: routine.works_in for routine in ROUTINES}
    return (
        "#pragma once\n"
        + c_enum("FC_ROUTINE", routines)
        + c_enum("FC_FORMULA", map(str.upper, FORMULAS))
        + c_list("FC_ROUTINES", routines)
        + c_list("FC_VIEW_NEEDS", (f'{routine.name}, "{routine.view_needs()}"' for routine in ROUTINES))
        + c_list("FC_F32_ROUTINES", (name for name, working in routines.items() if working != "f64"))
        + c_list("FC_F64_ROUTINES", (name for name, working in routines.items() if working != "f32"))
        + c_list("FC_FORMULAS", (f"{f.name}, {f.inputs}, {f.cycles}, {int(f.predicate)}" for f in FORMULAS.values()))
    )


def binding(kernel_list: str) -> str:
    lines = "".join([kernel_list, *((ROOT / header).read_text("utf-8") for header in HEADERS)]).splitlines()
    ffi, source = cffi.FFI(), io.StringIO()
    ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))
    ffi.set_source("_fuelcpu_native", "".join(f'#include "{header}"\n' for header in HEADERS))
    with contextlib.redirect_stdout(io.StringIO()):
        ffi.emit_c_code(source)  # type: ignore[arg-type]
    # cffi 1.17 expects Python.h to include these two, which it does not in the limited API.
    code = source.getvalue().replace(
        "#include <Python.h>", "#include <Python.h>\n#include <stdlib.h>\n#include <string.h>"
    )
    # dispatch/module.c provides the real entry point, and calls this one.
    return "#define PyInit__fuelcpu_native fc_init_cffi_module\n" + code


def stub() -> str:
    lines = [
        "from collections.abc import Sequence\n",
        "from fuelcpu import CpuStorageBytes",
        "from fuelcpu.dispatch import Layout\n",
    ]
    for name, (kernel, _) in named_kernels().items():
        arguments = ", ".join(f"{argument}: {kind}" for argument, kind in kernel.public_signature().items())
        lines.append(f"def {name}({arguments}) -> {'CpuStorageBytes' if kernel.allocates else 'None'}: ...")
    return "\n".join(lines) + "\n"


def main() -> None:
    folder, depfile = map(Path, sys.argv[1:])
    header = kernel_list_header()
    for name, text in {"kernel_list.h": header, "binding.c": binding(header), "byte_kernels.pyi": stub()}.items():
        # An untouched file spares recompiling every kernel.
        if not (folder / name).exists() or (folder / name).read_text("utf-8") != text:
            (folder / name).write_text(text)
    inputs = [*(ROOT / header for header in HEADERS), *(ROOT / "fuelcpu").rglob("*.py")]
    depfile.write_text("kernel_list.h: " + " ".join(str(path).replace(" ", "\\ ") for path in inputs) + "\n")


if __name__ == "__main__":
    main()
