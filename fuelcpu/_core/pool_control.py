"""Registers the thread pool with threadpoolctl, without importing threadpoolctl in programs that do not use it."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fuelcpu._core import runtime


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "fuelcpu"
        filename_prefixes = ("_fuelcpu_native",)
        check_symbols = ("fc_get_num_threads", "fc_set_num_threads")

        def get_num_threads(self) -> int:
            return runtime.get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            self.dynlib.fc_set_num_threads(num_threads)

        def get_version(self) -> str:
            return str(sys.modules["fuelcpu"].__version__)

        def set_additional_attributes(self) -> None:
            self.architecture = runtime.isa()

    threadpoolctl.register(Controller)


class _ImportWatcher:
    """Lets the usual finders find threadpoolctl, and registers with it once it has loaded."""

    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "threadpoolctl" or self.searching:
            return None
        import importlib.util

        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_when_imported() -> None:
    if "threadpoolctl" in sys.modules:
        _register(sys.modules["threadpoolctl"])
    else:
        sys.meta_path.insert(0, _ImportWatcher())
