"""Declares the C routines and packs their parameters. The build generates the C table of routines from this list."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields
from fuelcpu._core.native import ffi, lib
from fuelcpu._core.scalars import RunTime
from fuelcpu._core.sizes import Size

PACKET_HEAD = struct.Struct("qQQ")
ROUTINES: list["Routine"] = []


def _as_c_value(value: Any) -> Any:
    if isinstance(value, str):
        return getattr(lib, f"FC_{value.upper()}")
    if isinstance(value, tuple | list):
        if len(value) > lib.FC_MAX_RANK:
            raise FuelValueError(f"the rank is {len(value)}, expected at most {lib.FC_MAX_RANK}")
        return [item if type(item) is int else _as_c_value(item) for item in value]
    if isinstance(value, dict):
        return {name: item if type(item) is int else _as_c_value(item) for name, item in value.items()}
    return 0 if isinstance(value, RunTime | Size) else value


def _late_values(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], RunTime | Size]]:
    if isinstance(value, RunTime | Size):
        yield path, value
    elif isinstance(value, dict | tuple | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _late_values(item, (*path, step))


class Routine:
    """Describes one general C function, which Python calls with a packet of parameters and a list of buffers.

    In C, the function is `FC_NAME(<name>)`, its parameter struct is `fc_<name>_params`, and its argument check is
    `fc_check_<name>`.
    """

    def __init__(
        self, name: str, reads: str = "input", flops: int | Callable[[Fields], float] = 0, optional: str = "",
        writes: str = "out", works_in: str = "either", overhead_ns: int = 50, in_place: bool = False,
        key: str = "", in_table: bool = True, **views: str,
    ) -> None:  # fmt: skip
        self.name, self.overhead_ns = name, overhead_ns
        self.reads, self.writes = reads, writes
        """Buffer names, in order. `x?` is optional, `*x` is any number of buffers, and `dest` is partly updated."""
        self.flops = flops
        """The flops for each element of the largest operand, or a function from the parameters to a call's total."""
        self.optional = optional
        """The parameters that may be left out, and are then 0."""
        self.works_in = works_in
        """The working type that the routine is compiled for. A routine that only moves bytes uses "f32"."""
        self.in_place = in_place
        """Whether the result may be the same buffer as the first input."""
        self.key = key
        """The dtype pattern of its default dispatch entry (see `plain_kernel`), if not every buffer has dtype T."""
        self.in_table = in_table
        """Whether the dispatch table has an entry for the routine."""
        self.views = views
        """The buffers that may be strided views, listed under what the routine needs of their strides.

        `any_strides` needs nothing, `dense_rows` a contiguous last axis, and `dense_axis` some contiguous axis.
        """
        ROUTINES.append(self)

    def view_needs(self) -> str:
        """Encodes `views` for dispatch/views.c, with a letter for each buffer. The letter of `out` is a capital."""
        letters = {"any_strides": "a", "dense_rows": "r", "dense_axis": "d"}
        given = {name: letters[need] for need, names in self.views.items() for name in names.split()}
        needs = [given.get(name.strip("*?"), "-") for name in f"{self.reads} {self.writes}".split()]
        return "*" * self.reads.startswith("*") + "".join(
            need.upper() if name == "out" else need
            for need, name in zip(needs, f"{self.reads} {self.writes}".split(), strict=True)
        )

    @cached_property
    def required(self) -> dict[str, Any]:
        """The C type of each parameter that must be given."""
        fields = ffi.typeof(f"fc_{self.name}_params").fields
        return {name: field.type for name, field in fields if name not in self.optional.split()}

    def packet(self, fields: Fields, strided: int = 0, results: int = 1) -> bytes:
        """Packs the routine's number and parameters into `invoke`'s first argument.

        The last `results` operands of the call are the ones written to.

        A string in `fields` stands for the C constant of that name. `strided` has a bit for each operand that
        need not be contiguous, counted from the last.
        """
        if missing := self.required.keys() - fields.keys():
            raise KeyError(f"the routine {self.name} was given no {', '.join(sorted(missing))}")
        try:
            params = ffi.new(f"fc_{self.name}_params *", _as_c_value(fields))
        except OverflowError:
            raise FuelValueError("a size does not fit 64 bits, so it is too large to index") from None
        head = PACKET_HEAD.pack(getattr(lib, f"FC_ROUTINE_{self.name}"), 2**results - 1, strided)
        return head + bytes(ffi.buffer(params))

    def late_fields(self, fields: Fields) -> list[tuple[int, RunTime | Size]]:
        """Lists the int64 parameters that `packet` leaves 0 for a compiled plan to fill, as (byte offset, value)."""
        params, late = ffi.new(f"fc_{self.name}_params *"), [*_late_values(fields)]
        if wrong := [path for path, _ in late if ffi.typeof(ffi.addressof(params[0], *path)).item.cname != "int64_t"]:
            raise TypeError(f"the routine {self.name} cannot leave {wrong} until it runs")
        return [(ffi.offsetof(f"fc_{self.name}_params", *path), value) for path, value in late]

    def count_flops(self, fields: Fields, shapes: Sequence[Sequence[int]]) -> int:
        return int(self.flops(fields) if callable(self.flops) else self.flops * max(map(math.prod, shapes)))


def _times(factor: int, names: str) -> Callable[[Fields], int]:
    return lambda fields: factor * math.prod(fields[name] for name in names.split())


def _product_flops(p: Fields) -> int:
    return 2 * math.prod([p["m"], p["n"], p["k"], *p.get("batch", ())])


def _attention_flops(p: Fields, factor: int = 4) -> float:
    """Estimates attention's flops. Returns 0 if the number of keys is known only at run time."""
    if not isinstance(keys := p.get("live_keys"), int):
        return 0
    seen = max(keys - p["queries"] / 2, keys / 2) if p["window_right"] == 0 else keys
    return _times(factor, "batch heads queries head_dim")(p) * seen


def _conv_flops(p: Fields) -> int:
    return 2 * math.prod([*p["x_shape" if p.get("transposed") else "out_shape"], *p["w_shape"][1:]])


def _recurrence_flops(p: Fields) -> int:
    return _times(8 if p["cell"] == "lstm" else 6, "length batch directions hidden hidden")(p)


_bytes = partial(Routine, works_in="f32")

MAP = Routine("map", "*inputs", 1, "broadcast from_bool", any_strides="inputs out")
CHAIN = Routine(
    "chain", "*inputs", lambda p: math.prod(p["shape"]) * p["length"], in_table=False, any_strides="inputs out"
)
CAST = _bytes("cast", optional="to_bool from_bool", any_strides="input out")
ARANGE = _bytes("arange", "", 1, "start step real_start real_step")
LOGICAL = _bytes("logical", "*inputs", 1, "broadcast", any_strides="inputs out")
BITWISE = _bytes("bitwise", "*inputs", 1, "broadcast", in_table=False, any_strides="inputs out")
NONZERO = _bytes("nonzero", in_table=False)
SELECT = _bytes("select", "cond a b", 1, "broadcast", any_strides="cond a b out")

REDUCE = Routine("reduce", flops=1, optional="propagate_nan widens from_bool", dense_axis="input")
MAX_BACKWARD = Routine("max_backward", "x upstream", 1, "op propagate_nan widens from_bool")
CUMSUM = Routine("cumsum", flops=1, optional="widens from_bool", in_place=True)
VARIANCE = Routine("variance", flops=4, optional="root correction", works_in="f64")
ARG_EXTREME = Routine("arg_extreme", flops=1, optional="from_bool")

SOFTMAX = Routine("softmax", flops=5, in_place=True, dense_rows="input out")
COLUMN_SOFTMAX = Routine("column_softmax", flops=5, in_place=True, in_table=False)
SOFTMAX_BACKWARD = Routine("softmax_backward", "y grad", 5, in_place=True, dense_rows="y grad out")
CROSS_ENTROPY = Routine("cross_entropy", "logits targets", 5, dense_rows="logits")
CROSS_ENTROPY_BACKWARD = Routine("cross_entropy_backward", "logits targets", 5, dense_rows="logits out")
NORM = Routine("norm", "input residual? weight? bias?", 7, in_place=True, dense_rows="input residual out")
NORM_BACKWARD = Routine("norm_backward", "x grad", 7, "weight_dtype bias_dtype", in_place=True, dense_rows="x grad out")
HADAMARD = Routine("hadamard", "x scale?", 7, in_place=True, key="T T T")
ROPE = Routine(
    "rope", "x cos sin positions?", 4, "index_dtype positions_broadcast", in_place=True, dense_rows="x cos sin out"
)

NORM_WEIGHTS_BACKWARD = Routine("norm_weights_backward", "x grad", 7, writes="out bias_gradient?", key="T T W W")

_over_channels = partial(Routine, optional="statistics_dtype groups", in_place=True)
BATCH_NORM = _over_channels("batch_norm", "x mean var weight? bias?", 3, optional="groups", key="T T T T T T")
GROUP_NORM = _over_channels("group_norm", "x weight? bias?", 7, optional="statistics_dtype")
BATCH_NORM_TRAINING = _over_channels(
    "batch_norm_training", "x weight? bias?", 7, writes="out mean? var?", key="T T T T W W"
)
BATCH_NORM_BACKWARD = _over_channels(
    "batch_norm_backward", "x grad mean var weight?", 9, optional="groups",
    writes="out weight_gradient? bias_gradient?", key="T T T T T T W W",
)  # fmt: skip

TOP_K = Routine("top_k", flops=2, optional="of_integers", writes="out indices?", key="T T u32", dense_rows="input")
SAMPLE = Routine("sample", "logits uniform", 12, key="T f64 u32", dense_rows="logits")
ROUTE = Routine("route", "logits bias?", 12, writes="out weights?", key="T u32 f32")

CONTIGUIZE = _bytes("contiguize")
WRITE_SLICE = _bytes("write_slice", "source", optional="modulus", writes="dest", any_strides="source")
WRITE_ROWS = _bytes("write_rows", "source indices", writes="dest", any_strides="dest")
INDEX_SELECT = _bytes("index_select", "source indices", any_strides="source")
GATHER = _bytes("gather", "source indices", any_strides="source")
INDEX_ADD = Routine("index_add", "base indices src", 1, "reduction skips_base", in_place=True, any_strides="base out")
SCATTER_REDUCE = Routine("scatter_reduce", "base indices src", 1, in_place=True, key="T i64 T T")
EMBEDDING_BAG = Routine(
    "embedding_bag",
    "table indices offsets? weights? grad?",
    _times(1, "indices width"),
    "offsets offsets_dtype",
    key="T i64 T",
)
ROLL = _bytes("roll")
CONCAT = _bytes("concat", "*inputs")
TRIANGULAR = _bytes("triangular")
PAD = _bytes("pad", "input fill_bytes?", optional="dtype")
PAD_BACKWARD = Routine("pad_backward", flops=1, optional="item_bytes")

_product = partial(Routine, flops=_product_flops, overhead_ns=100)
MATMUL = _product(
    "matmul", "a b bias? residual?", optional="activation b_packed b_no_specials rounding b_scale rank batch"
)
PACK = Routine("pack", optional="unpack row column", writes="out no_specials?")
PACKED_ROWS = Routine("packed_rows", "packed indices")
PANEL_ROWS = _bytes("panel_rows", "panels indices")

GROUPED_LINEAR = Routine(
    "grouped_linear", "x w scales? bias? ids", _times(2, "tokens slots n k"),
    "product format block_size packed no_specials rounding scale", key="T T i64 T",
)  # fmt: skip

# The quantised routines below share one parameter struct, so each marks the fields that it ignores as optional.
_LAYER, _LOOKUP = "bias_dtype activation m gated", "index_dtype indices gated"
QMATMUL = _product("qmatmul", "x blocks bias?", optional=f"block_size activation {_LOOKUP}", works_in="f32")
QUANTIZE = _bytes("quantize", optional=f"block_size packed {_LAYER} {_LOOKUP}")
DEQUANTIZE = _bytes("dequantize", optional=f"{QUANTIZE.optional} dtype")
PACK_BLOCKS = _bytes("pack_blocks", optional=DEQUANTIZE.optional)
PACKED_BLOCK_ROWS = _bytes("packed_block_rows", "packed indices", optional=f"block_size packed dtype {_LAYER}")
BLOCKWISE_MATMUL = _product(
    "blockwise_matmul", "x w block_scales bias?", optional=f"format packed activation {_LOOKUP}", works_in="f32"
)
NF4_QUANTIZE = _bytes("nf4_quantize", "w absmax", optional=f"format packed {_LAYER} {_LOOKUP}")
BLOCKWISE_DEQUANTIZE = _bytes("blockwise_dequantize", "w block_scales", optional=f"{NF4_QUANTIZE.optional} dtype")
INT8_MATMUL = _product(
    "int8_matmul",
    "x w scales balance? bias? residual?",
    optional=f"{BLOCKWISE_MATMUL.optional} block_size",
    works_in="f32",
)
INTEGER_PRODUCT = _product(
    "integer_product", "x w x_zero x_scale? w_zero? offsets? scales? bias? residual?", works_in="f32", in_table=False
)
INT8_QUANTIZE = _bytes("int8_quantize", "w scales", optional=f"format {QUANTIZE.optional}")
INT8_DEQUANTIZE = _bytes("int8_dequantize", "w scales", optional=f"format {DEQUANTIZE.optional}")
INT8_PACK = _bytes("int8_pack", optional=INT8_DEQUANTIZE.optional)
INT8_ROWS = _bytes("int8_rows", "packed indices", optional=f"format {PACKED_BLOCK_ROWS.optional}")
INT16_MATMUL = _product("int16_matmul", "x w bias? residual?", optional=BLOCKWISE_MATMUL.optional, works_in="f32")
INT16_QUANTIZE = _bytes("int16_quantize", optional=NF4_QUANTIZE.optional)
INT16_DEQUANTIZE = _bytes("int16_dequantize", optional=BLOCKWISE_DEQUANTIZE.optional)

_MASK, _RAGGED = "mask_dtype mask_broadcast sinks_dtype rounding", "ragged query_lengths_dtype"
_PAGES = f"block_size blocks table_width table_dtype lengths_dtype lengths_step {_RAGGED}"
_attention = partial(Routine, flops=_attention_flops, overhead_ns=200, dense_rows="q k v mask grad out")
ATTENTION = _attention(
    "attention", "q k v alibi_slopes? mask? sinks? k_len?", optional=f"{_MASK} {_PAGES} gradients", writes="out lse?"
)
ATTENTION_BACKWARD = _attention(
    "attention_backward", "q k v alibi_slopes? mask? grad", flops=partial(_attention_flops, factor=10),
    optional=f"{_MASK} {_PAGES}", writes="*gradients",
)  # fmt: skip
PAGED_ATTENTION = _attention(
    "paged_attention", "q k v alibi_slopes? block_table sinks? context_lens query_lens?",
    optional=f"{_MASK} {_RAGGED} gradients keys live_keys alignment",
)  # fmt: skip

_scan = partial(Routine, reads="x steps a b c initial_state?", writes="out last_state?", works_in="f64")
SELECTIVE_SCAN = _scan("selective_scan", flops=_times(16, "batch length heads state_dim"))
SSD_SCAN = _scan("ssd_scan", flops=_times(4, "batch length heads head_dim state_dim"), optional="softplus")
DELTA_RULE = Routine(
    "delta_rule",
    "q k v g beta initial_state?",
    _times(7, "batch length heads key_dim value_dim"),
    writes="out last_state?",
)
RECURRENCE = Routine(
    "recurrence", "x w_hh b_hh? h0? c0? lengths?", _recurrence_flops, "index_dtype", "out h? c?", in_table=False
)
CAUSAL_CONV = Routine("causal_conv", "x weight bias? state?", _times(2, "batch channels length taps"), "padded")

_conv = partial(
    Routine,
    flops=_conv_flops,
    optional="activation transposed winograd tile_rows no_specials rounding",
    overhead_ns=100,
)
CONV = _conv("conv", "x weight bias? transformed? panels?")
CONV_WEIGHT_GRADIENT = _conv("conv_weight_gradient", "x grad")
WINOGRAD_FILTERS = Routine("winograd_filters", optional="packed")
RESAMPLE = Routine("resample", flops=4, optional="transposed align_corners kernel stride padding counts_padding")
MAX_POOL = Routine("max_pool", flops=1, optional="channels")
MAX_POOL_BACKWARD = Routine("max_pool_backward", "x grad", 2, "channels")

_one_walk = partial(_bytes, optional="transposed dy counts")
BUNDLE_LOAD = _one_walk("bundle_load")
BUNDLE_STORE = _one_walk("bundle_store", writes="dest")
BN_AGGREGATE = _one_walk("bn_aggregate", flops=6)
BN_STATS = _bytes("bn_stats", flops=7, optional="dy")
BN_GRADIENT_SUMS = _bytes("bn_gradient_sums", "x dy means_and_inverses", 7, "transposed counts")
BN_BACKPROP = _bytes("bn_backprop", "x dy latches", 6, "transposed counts")

PROBE = Routine("probe")
MATRIX_UNIT = Routine("matrix_unit", "a b c", _times(2, "matrices m n k"), works_in="f64", in_table=False)
