"""`PackedWeight`: a weight laid out once for this CPU's micro-kernels."""

from typing import Any

from fuelcpu import _scalars
from fuelcpu._dtypes import Array, Dtype, short_name
from fuelcpu._errors import FuelValueError, blaming
from fuelcpu._geometry import Shape
from fuelcpu._native import lib
from fuelcpu._storage import CpuStorageBytes
from fuelcpu.ops._runner import Call, Plan, intake, run
from fuelcpu.ops._spec import Spec

_PICKLE_VERSION = 1


def _panel_items(w: Spec) -> int:
    w.expect_rank(2)
    width = int(lib.fc_panel_width(getattr(lib, f"FC_{w.tag().upper()}")))
    return -(-w.shape[0] // width) * width * w.shape[1]


@Plan("w")
def _pack(op: str, w: Spec, items: int) -> Call:
    return Call("pack", {"dtype": w.tag(), "n": w.shape[0], "k": w.shape[1]}, (items,), w.dtype)


@Plan("w")
def _unpack(op: str, panels: Spec, shape: Shape) -> Call:
    return Call("pack", {"dtype": panels.tag(), "n": shape[0], "k": shape[1], "unpack": True}, shape, panels.dtype)


class PackedWeight:
    """An `[n, k]` weight in its own storage type, laid out for this CPU. `ops.pack` makes one.

    Its pickle holds the plain weight, so it loads on a machine with another instruction set.
    """

    __module__ = "fuelcpu"
    __slots__ = ("_panels", "_shape")

    def __init__(self, w: Any) -> None:
        w = intake("pack", "w", w)
        with blaming("pack"):
            items = _panel_items(Spec("w", w.shape, w.dtype))
        self._shape: Shape = w.shape
        self._panels = CpuStorageBytes.alloc(items * w.itemsize).as_slice_mut(w.dtype)
        run(_pack, "pack", (items,), self._panels, w)

    @property
    def shape(self) -> Shape:
        """`(n, k)`."""
        return self._shape

    @property
    def dtype(self) -> Dtype:
        """The type that the weight is stored in."""
        return self._panels.dtype

    @property
    def nbytes(self) -> int:
        """The memory held, padding included."""
        return self._panels.nbytes

    def unpack(self) -> Array:
        """The weight as a new `[n, k]` array, bit for bit."""
        return run(_unpack, "unpack", (self.shape,), None, self._panels)

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_VERSION, short_name(self.dtype), self.shape, CpuStorageBytes.borrow(self.unpack())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with blaming("PackedWeight"):
            _scalars.one_of("the pickle's format version", state[0], [_PICKLE_VERSION])
            _, dtype, (n, k), storage = state
            if (values := storage.as_slice(dtype)).size != n * k:
                raise FuelValueError(f"the pickle holds {values.size} elements, expected {n * k}")
        PackedWeight.__init__(self, values.reshape(n, k))

    def __repr__(self) -> str:
        return f"<PackedWeight {short_name(self.dtype)}{list(self.shape)}>"


def pack(w: Any) -> PackedWeight:
    """Lays an `[n, k]` weight out for `linear`. Do it once, when the model loads."""
    return w if isinstance(w, PackedWeight) else PackedWeight(w)
