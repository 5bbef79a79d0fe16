"""GGML, int8, int16 and blockwise weights."""

from functools import partial
from typing import Annotated

from fuelcpu._core import routines
from fuelcpu._core.dtypes import ITEM_BYTES, NARROW_FLOATS, QUANTIZED_INPUTS
from fuelcpu._core.geometry import Fields
from fuelcpu._core.native import lib
from fuelcpu._core.weight_formats import GGML_FORMATS, format_name
from fuelcpu.dispatch._kernels.entry import Flag, Operands, Size, kernel, keys
from fuelcpu.dispatch._kernels.matmul import product_flops

Format = Annotated[str, format_name, "str"]

_SOURCES = ("f32", *NARROW_FLOATS)

_product = partial(kernel, flops=product_flops)
_conversion = partial(kernel, name=None)
_block_product = partial(
    _product, "qmatmul", routines.QMATMUL, "activations weight_bytes out",
    notes="activations are quantised to 8 bits, which costs about 0.5% in norm",
)  # fmt: skip


@_block_product(keys("T u8 T", QUANTIZED_INPUTS) + keys("T u32 T", QUANTIZED_INPUTS), name=None)
def _qmatmul(
    call: Operands, batch_count: Size, m: Size, n: Size, k: Size, quant_type: Format, *, packed: Flag = False
) -> Fields:
    dtypes = dict.fromkeys(["dtype", "bias_dtype"], call.dtype if call.dtypes else "f32")
    return {"format": quant_type, "packed": packed, "m": batch_count * m, "n": n, "k": k, **dtypes}


for _format in (format for format in GGML_FORMATS.values() if format.spelling):
    _block_product((), name=f"qmatmul_{_format.spelling}_f32")(partial(_qmatmul, quant_type=_format.name))


@_product(
    "nf4_matmul", routines.BLOCKWISE_MATMUL, "activations w_packed absmax out", keys("T u8 f32 T", QUANTIZED_INPUTS)
)
def _nf4_matmul(call: Operands, batch: Size, m: Size, n: Size, k: Size, block_size: Size) -> Fields:
    return {"dtype": call.dtype, "bias_dtype": call.dtype, "m": batch * m, "n": n, "k": k, "block_size": block_size}


@_conversion("pack_blocks", routines.PACK_BLOCKS, "blocks out", keys("T T", ["u8"]), max_ulp=0)
@_conversion("dequantize", routines.DEQUANTIZE, "blocks out", keys("u8 T", ["f32"]), max_ulp=0.5)
@_conversion("quantize", routines.QUANTIZE, "w out", keys("T u8", _SOURCES))
def _convert_blocks(call: Operands, n: Size, k: Size, quant_type: Format) -> Fields:
    return {"format": quant_type, "dtype": call.dtypes[0], "n": n, "k": k}


@_conversion("packed_block_rows", routines.PACKED_BLOCK_ROWS, "packed indices out", keys("T u32 T", ["u8"]), max_ulp=0)
def _packed_block_rows(call: Operands, n: Size, k: Size, quant_type: Format, n_indices: Size) -> Fields:
    return {"format": quant_type, "n": n, "k": k, "index_dtype": "u32", "indices": n_indices}


@_conversion(
    "nf4_dequantize", routines.BLOCKWISE_DEQUANTIZE, "w_packed absmax out", keys("u8 T T", ["f32"]), max_ulp=0.5
)
@_conversion("nf4_quantize", routines.NF4_QUANTIZE, "w absmax out", keys("T f32 u8", _SOURCES))
def _convert_nf4(call: Operands, n: Size, k: Size, block_size: Size) -> Fields:
    return {"dtype": call.dtypes[0], "n": n, "k": k, "block_size": block_size}


@_product(
    "int8_matmul", routines.INT8_MATMUL, "activations codes scales out", keys("T i8 f32 T", QUANTIZED_INPUTS),
    name=None, notes="each row of activations is quantised to 8 bits, which costs about 1% in norm",
)  # fmt: skip
def _int8_matmul(call: Operands, m: Size, n: Size, k: Size, *, packed: Flag = False) -> Fields:
    return {"dtype": call.dtype, "bias_dtype": call.dtype, "m": m, "n": n, "k": k, "packed": packed}


@_conversion("int8_pack", routines.INT8_PACK, "codes out", keys("T T", ["i8"]), max_ulp=0)
@_conversion("int8_dequantize", routines.INT8_DEQUANTIZE, "codes scales out", keys("i8 T T", ["f32"]), max_ulp=0.5)
@_conversion("int8_quantize", routines.INT8_QUANTIZE, "w scales out", keys("T f32 i8", _SOURCES))
def _convert_int8(call: Operands, n: Size, k: Size) -> Fields:
    return {"dtype": call.dtypes[0], "n": n, "k": k}


@_conversion("int8_rows", routines.INT8_ROWS, "packed indices out", keys("T u32 T", ["i8"]), max_ulp=0)
def _int8_rows(call: Operands, n: Size, k: Size, n_indices: Size) -> Fields:
    return {"n": n, "k": k, "index_dtype": "u32", "indices": n_indices}


@_product(
    "int16_matmul", routines.INT16_MATMUL, "activations blocks out", keys("T u8 T", QUANTIZED_INPUTS), name=None,
    notes="each block of activations is quantised to 16 bits, which costs about 0.01% in norm",
)  # fmt: skip
def _int16_matmul(call: Operands, m: Size, n: Size, k: Size, *, packed: Flag = False) -> Fields:
    return _convert_int16(call, n, k) | {"bias_dtype": call.dtype, "m": m, "packed": packed}


@_conversion("int16_dequantize", routines.INT16_DEQUANTIZE, "blocks out", keys("u8 T", ["f32"]), max_ulp=0.5)
@_conversion("int16_quantize", routines.INT16_QUANTIZE, "w out", keys("T u8", _SOURCES))
def _convert_int16(call: Operands, n: Size, k: Size) -> Fields:
    return {"dtype": call.dtypes[0], "n": n, "k": k, "block_size": lib.FC_INT16_BLOCK}


@_conversion("panel_rows", routines.PANEL_ROWS, "panels indices out", keys("T u32 T", ["u8", "f32"]), max_ulp=0)
def _panel_rows(call: Operands, n: Size, k: Size, width: Size, n_indices: Size) -> Fields:
    sizes = {"n": n, "k": k, "width": width, "indices": n_indices}
    return {"item_bytes": ITEM_BYTES[call.dtype], "index_dtype": "u32", **sizes}
