"""What the commands share. Each exits 0 for success, 1 for a failed check, and 2 for a wrong call or a bad file."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import fuelcpu
from fuelcpu._core.errors import FuelError


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        super().__init__(prog, description=description, **options)
        self.add_argument("--version", action="version", version=f"{prog.split()[0]} {fuelcpu.__version__}")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.splitlines())}\n")

    def run(self, command: Callable[[argparse.Namespace], int], arguments: Sequence[str] | None) -> int:
        self.add_argument("--json", action="store_true", help="print the result as JSON")
        args = self.parse_intermixed_args(arguments)
        try:
            status = command(args)
            sys.stdout.flush()
            return status
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
            return 141
        except (FuelError, OSError, MemoryError) as error:
            self.error(str(error) or type(error).__name__)
        except KeyboardInterrupt:
            return 130
