"""Ops against ONNX Runtime, on constant weights and over a sweep of sizes, which the node tests have neither of."""

import numpy as np
import pytest

import fuelcpu.onnx
from fuelcpu import FuelError
from tests.peers.onnx_files.harness import (
    assert_agrees,
    codes,
    floats,
    model_of,
    peer_of,
    plans_of,
    session_of,
    steps_of,
)

pytestmark = pytest.mark.peers

IMAGES = [{"x": floats(*shape)} for shape in [(2, 16, 13, 19), (3, 16, 20, 27), (5, 16, 31, 14), (4, 16, 9, 40)]]
LINES = [{"x": floats(*shape)} for shape in [(2, 16, 13), (3, 16, 40), (5, 16, 31), (4, 16, 9)]]
ROWS = [{"x": floats(*shape)} for shape in [(2, 13, 32), (3, 20, 32), (5, 7, 32), (4, 41, 32)]]
ON = {4: "(float[n, 16, h, w] x)", 3: "(float[n, 16, w] x)"}
F32 = np.float32


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ('y = Conv <auto_pad = "SAME_UPPER", strides = [2, 3]> (x, w, b)',
         {"w": floats(40, 16, 3, 4), "b": floats(40)}),
        ('y = Conv <auto_pad = "SAME_LOWER", group = 16> (x, w)', {"w": floats(16, 1, 2, 2)}),
        ("y = ConvTranspose <strides = [2, 2]> (x, w, b)", {"w": floats(16, 24, 2, 2), "b": floats(24)}),
        ("y = ConvTranspose <strides = [2, 3], pads = [1, 4, 2, 0]> (x, w)", {"w": floats(16, 5, 4, 6)}),
        ("y = ConvTranspose <strides = [2, 2], output_padding = [1, 1]> (x, w)", {"w": floats(16, 5, 4, 4)}),
        ("y = ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1], group = 2> (x, w)", {"w": floats(16, 5, 3, 3)}),
        ("y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)", {}),
        ("y = AveragePool <kernel_shape = [3, 2], pads = [1, 0, 0, 1]> (x)", {}),
        ("y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (x)", {}),
        ('y = Resize <mode = "nearest"> (x, , s)', {"s": F32([1, 1, 2, 3])}),
        ('y = Resize <mode = "nearest", nearest_mode = "floor"> (x, , s)', {"s": F32([1, 1, 0.5, 1.5])}),
        ('y = Resize <mode = "linear"> (x, , s)', {"s": F32([1, 1, 2, 2])}),
        ('y = Resize <mode = "linear", coordinate_transformation_mode = "asymmetric"> (x, , s)',
         {"s": F32([1, 1, 0.75, 2])}),
        ('y = Resize <mode = "cubic", axes = [2, 3]> (x, , , s)', {"s": ints(24, 11)}),
        ('y = Pad <mode = "reflect"> (x, p)', {"p": ints(0, 0, 2, -1, 0, 0, 0, 3)}),
        ("y = InstanceNormalization (x, w, w)", {"w": floats(16)}),
        ("y = Softmax <axis = 1> (x)", {}),
        ("y = Gather <axis = 3> (x, i)", {"i": ints(-1, 2, -5)}),
        ("y = Slice (x, b, e, a, s)",
         {"b": ints(-1, 1), "e": ints(-(2**63), 2**63 - 1), "a": ints(2, 3), "s": ints(-2, 3)}),
        ('y = Einsum <equation = "nchw,dc->ndwh"> (x, w)', {"w": floats(7, 16)}),
        ('y = com.microsoft.FusedConv <activation = "Clip", activation_params = [0.0, 6.0]> (x, w)',
         {"w": floats(8, 16, 1, 1)}),
    ],
)  # fmt: skip
def test_images(body, constants):
    session = assert_agrees(model_of(f"{ON[4]} => (float[] y) {{ {body} }}", **constants), IMAGES)
    assert plans_of(session) <= (4 if "ceil_mode" in body else 2)


def test_a_vocoders_block_keeps_one_layout_and_one_plan():
    body = """
        a = LeakyRelu <alpha = 0.1> (x)
        b = ConvTranspose <strides = [4], pads = [2, 2]> (a, up, bias)
        c = Conv <dilations = [3], pads = [3, 3]> (b, w, bias)
        d = Add (b, c)
        e = Conv <pads = [1, 1]> (d, w)
        y = Tanh (e)
    """
    constants = {"up": floats(16, 32, 8, scale=0.1), "w": floats(32, 32, 3, scale=0.1), "bias": floats(32)}
    session = assert_agrees(model_of(f"{ON[3]} => (float[] y) {{ {body} }}", **constants), LINES)
    assert plans_of(session) == 1


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "gates"), [("LSTM <", 4), ("GRU <", 3), ("GRU <linear_before_reset = 1,", 3)])
def test_recurrent_layers_on_ragged_rows(op, gates, direction):
    sides = 1 + (direction == "bidirectional")
    node = f'y, h = {op} hidden_size = 20, direction = "{direction}"> (x, w, r, b, lengths, first)'
    weights = {"w": floats(sides, gates * 20, 32, scale=0.2), "r": floats(sides, gates * 20, 20, scale=0.2)}
    text = f"(float[t, n, 32] x, int32[n] lengths, float[{sides}, n, 20] first) => (float[] y, float[] h) {{ {node} }}"
    feeds = [
        feed | {"lengths": codes(np.int32, n, low=1, high=t), "first": floats(sides, n, 20)}
        for feed in ROWS
        for t, n, _ in [feed["x"].shape]
    ]
    assert plans_of(assert_agrees(model_of(text, b=floats(sides, gates * 40), **weights), feeds)) == 1


NBITS = {"w": codes(np.uint8, 24, 2, 8), "s": floats(48), "z": codes(np.uint8, 24)}
INT8 = {"w": codes(np.int8, 32, 24, low=-64, high=63), "s": floats(24, scale=0.01), "b": floats(24)}


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("y = com.microsoft.BiasGelu (x, b)", {"b": floats(32)}),
        ("y = com.microsoft.FastGelu (x, b)", {"b": floats(32)}),
        ("y = com.microsoft.QuickGelu (x)", {}),
        ("y = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (x, x)", {}),
        ("y = com.microsoft.SkipLayerNormalization <epsilon = 0.1> (x, x, b, b, b)", {"b": floats(32)}),
        ("y = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.1> (x, x, b)", {"b": floats(32)}),
        ("y = SimplifiedLayerNormalization (x, b)", {"b": floats(32)}),
        ("y = com.microsoft.MultiHeadAttention <num_heads = 4, unidirectional = 1> (x, x, x, b)", {"b": floats(96)}),
        ("y = com.microsoft.Attention <num_heads = 2> (x, w, b)", {"w": floats(32, 48, scale=0.2), "b": floats(48)}),
        ("y = com.microsoft.RotaryEmbedding (x, p, c, c)", {"p": ints(3), "c": floats(50, 4)}),
        ("y = com.microsoft.MatMulNBits <K = 32, N = 24, bits = 4, block_size = 16> (x, w, s, z)", NBITS),
        ("y = com.microsoft.DynamicQuantizeMatMul (x, w, s, , b)", INT8),
        ("a = Mish (x) y = MeanVarianceNormalization <axes = [1]> (a)", {}),
        ("y, i = TopK <axis = 1, largest = 0> (x, k)", {"k": ints(3)}),
    ],
)
def test_rows(body, constants):
    session = assert_agrees(model_of(f"(float[n, t, 32] x) => (float[] y) {{ {body} }}", **constants), ROWS)
    assert plans_of(session) == 1


@pytest.mark.parametrize("options", ["", ", do_rotary = 1", ", local_window_size = 3, softcap = 2.0"])
def test_group_query_attention_reads_a_prompt_and_then_decodes(options):
    text = f"""
    (float[n, t, 64] q, float[n, t, 32] k, float[n, t, 32] v, float[n, 2, p, 16] pk, float[n, 2, p, 16] pv,
     int32[n] lasts, int32 total) => (float[] y, float[] nk, float[] nv) {{
        y, nk, nv = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2 {options}>
            (q, k, v, pk, pv, lasts, total {", c, s" * ("rotary" in options)})
    }}"""
    feeds = []
    for past, tokens in [(0, 6), (6, 1), (7, 1), (8, 1), (9, 1)]:
        new = {"q": floats(2, tokens, 64), "k": floats(2, tokens, 32), "v": -floats(2, tokens, 32)}
        lengths = {"lasts": np.full(2, past + tokens - 1, np.int32), "total": np.array(past + tokens, np.int32)}
        feeds.append(new | lengths | {"pk": floats(2, 2, past, 16), "pv": -floats(2, 2, past, 16)})
    assert plans_of(assert_agrees(model_of(text, c=floats(20, 8), s=-floats(20, 8)), feeds)) <= 3


@pytest.mark.parametrize("weight_type", [np.int8, np.uint8])
def test_dynamic_quantisation_is_exact_and_fused(weight_type):
    body = """
        q, scale, zero = DynamicQuantizeLinear (x)
        sums = MatMulInteger (q, w, zero, z)
        both = Mul (scale, s)
        wide = Cast <to = 1> (sums)
        scaled = Mul (wide, both)
        y = Add (b, scaled)
    """
    # Without a byte dot instruction, ONNX Runtime's sums saturate on wider codes.
    weights = {"w": codes(weight_type, 32, 24, low=0, high=63), "z": codes(weight_type, 24, low=20, high=40)}
    session = assert_agrees(model_of(f"(float[n, t, 32] x) => (float[] y) {{ {body} }}", **INT8 | weights), ROWS, 0)
    assert steps_of(session, ROWS[0])[-1] == "integer_linear"


@pytest.mark.parametrize("attributes", ["pads = [1, 2, 0, 1], strides = [2, 1], dilations = [1, 2]", "group = 2"])
def test_integer_convolutions_are_exact(attributes):
    body = f"q, scale, zero = DynamicQuantizeLinear (x) y = ConvInteger <{attributes}> (q, w, zero, z)"
    constants = {"w": codes(np.uint8, 10, 8 if "group" in attributes else 16, 3, 3), "z": np.uint8(77)}
    assert plans_of(assert_agrees(model_of(f"{ON[4]} => (int32[] y) {{ {body} }}", **constants), IMAGES, 0)) == 1


@pytest.mark.parametrize(("kernel", "pads"), [(1, 0), (3, 1)])
def test_pairs_of_quantise_and_dequantise_become_integer_products(kernel, pads):
    body = f"""
        q = QuantizeLinear (x, scale, zero)
        values = DequantizeLinear (q, scale, zero)
        filters = DequantizeLinear <axis = 0> (w, s)
        sums = Conv <pads = [{pads}, {pads}, {pads}, {pads}]> (values, filters, b)
        y = Relu (sums)
    """
    constants = INT8 | {"w": codes(np.int8, 24, 16, kernel, kernel), "scale": F32(0.02), "zero": np.uint8(120)}
    session = assert_agrees(model_of(f"{ON[4]} => (float[] y) {{ {body} }}", **constants), IMAGES)
    assert "integer_linear" in (steps := steps_of(session, IMAGES[0]))
    assert "conv2d" not in steps


def test_sizes_that_depend_on_data_share_plans():
    text = """(float[n] x) => (float[] y, int64[] steps) {
        positive = Greater (x, zero)
        places = NonZero (positive)
        rows = Transpose (places)
        y = GatherND (x, rows)
        total = ReduceSum <keepdims = 0> (y)
        count = Cast <to = 7> (total)
        steps = Range (one, count, one)
    }"""
    feeds = [{"x": floats(size)} for size in range(40, 100, 3)]
    session = assert_agrees(model_of(text, zero=F32(0), one=np.int64(1)), feeds)
    assert plans_of(session) <= 5
    assert_agrees(model_of(text, zero=F32(0), one=np.int64(1)), [{"x": -abs(floats(size))} for size in (0, 1, 5)])


LOOP = """(float[n, 8] x, int64 limit) => (float[] y, float[] same, float[] all) {
    y, same, all = Loop (limit, , x, w) <body = turn (int64 i, bool go, float[n, 8] state, float[8, 8] weight)
        => (bool more, float[n, 8] next, float[8, 8] kept, float size) {
        product = MatMul (state, weight)
        even = Mod (i, two)
        is_odd = Cast <to = 9> (even)
        next = If (is_odd) <
            then_branch = odd () => (float[n, 8] a) { a = Add (product, x) },
            else_branch = other () => (float[n, 8] b) { b = Tanh (product) }>
        kept = Identity (weight)
        size = ReduceMax <keepdims = 0> (next)
        more = Less (size, most)
    }>
}"""


def test_a_loop_with_a_branch_a_condition_and_a_carried_weight():
    feeds = [{"x": floats(rows, 8), "limit": np.array(limit)} for rows, limit in [(2, 5), (3, 0), (4, 1), (5, 40)]]
    assert_agrees(model_of(LOOP, w=floats(8, 8, scale=0.5), two=np.int64(2), most=F32(5)), feeds, 1e-4)


def test_local_functions_take_attributes_and_call_each_other():
    functions = """
    <domain: "local", opset_import: ["" : 20, "local" : 1]>
    Twice <slope: float = 0.5> (x) => (y) { a = local.Once <rate: float = @slope> (x) y = local.Once <rate = 0.1> (a) }
    <domain: "local", opset_import: ["" : 20]>
    Once <rate> (x) => (y) { y = LeakyRelu <alpha: float = @rate> (x) }
    """
    text = "(float[2] x) => (float[2] y, float[2] z) { y = local.Twice (x) z = local.Twice <slope = 2.0> (x) }"
    session = session_of(text, 20, functions)
    np.testing.assert_allclose(session.run(None, {"x": F32([3, -10])}), [[3, -0.5], [3, -2]])


def test_64_bit_integers_are_ranked_exactly():
    x = 2**62 + ints(1, 3, -(2**63), 2, 3)
    session = session_of("(int64[n] x) => (int64[] y, int64[] i) { y, i = TopK (x, k) }", k=ints(5))
    assert session.run(["i"], {"x": x})[0].tolist() == [1, 4, 3, 0, 2]


def test_random_numbers_are_fresh_and_can_be_seeded():
    session = session_of("(float[n] x) => (float[n] y) { y = RandomNormalLike <mean = 3.0, scale = 2.0> (x) }")

    def draw():
        return session.run(None, {"x": floats(100_000)})[0]

    fuelcpu.onnx.set_seed(1)
    first, second = draw(), draw()
    fuelcpu.onnx.set_seed(1)
    assert (draw() == first).all()
    assert (first != second).any()
    np.testing.assert_allclose([first.mean(), first.std()], [3, 2], atol=0.03)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "node",
    [
        "QLinearSigmoid(x, s, z, fine, low)",
        "QLinearLeakyRelu<alpha=0.1>(x, s, z, t, z)",
        "QLinearSoftmax<opset=13, axis=1>(x, s, z, fine, low)",
        "QLinearSoftmax<opset=11, axis=2>(x, s, z, fine, low)",
        "QLinearAveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 1]>(x, s, z, t, z)",
        "QLinearConcat<axis=1>(t, z, x, s, z, x, fine, low)",
        "QLinearWhere(flags, x, s, z, x, fine, low, t, z)",
    ],
)
def test_qlinear_ops_are_within_one_step(node, dtype):
    kind, least = np.dtype(dtype).name, np.iinfo(dtype).min
    model = model_of(
        f"({kind}[n, 4, h, w] x) => ({kind}[?, ?, ?, ?] y) {{ y = com.microsoft.{node} }}",
        s=F32(0.03), t=F32(0.021), fine=F32(1 / 256), z=dtype(least + 120), low=dtype(least),
        flags=floats(4, 1, 1) > 0,
    ).SerializeToString()  # fmt: skip
    ours, theirs = fuelcpu.onnx.InferenceSession(model), peer_of(model)
    for shape in [(2, 4, 5, 7), (3, 4, 9, 6)]:
        feed = {"x": codes(dtype, *shape)}
        np.testing.assert_allclose(ours.run(None, feed)[0].astype(int), theirs.run(None, feed)[0], atol=1, rtol=0)


def test_a_backward_slice_from_before_the_front_takes_the_first_element():
    model = model_of(
        "(float[n] x) => (float[?] y) { y = Slice(x, start, end, axis, step) }",
        start=ints(-5), end=ints(-(2**63)), axis=ints(0), step=ints(-1),
    )  # fmt: skip
    assert_agrees(model, [{"x": floats(size)} for size in (8, 5, 4, 2, 1, 0, 9)])


@pytest.mark.parametrize("columns", [(), (96,)])
@pytest.mark.parametrize("causal", [0, 1])
def test_quantised_attention(columns, causal):
    model = model_of(
        f"""(uint8[n, t, 32] x, int32[n] lengths) => (float[n, t, 32] y) {{
            y = com.microsoft.QAttention<num_heads=2, unidirectional={causal}>(x, w, bias, s, ws, lengths, z, wz)
        }}""",
        w=codes(np.int8, 32, 96, low=-60, high=60), bias=floats(96), s=F32(0.01), z=np.uint8(120),
        ws=np.asarray(abs(floats(*columns, scale=0.005)), F32), wz=np.zeros(columns, np.int8),
    )  # fmt: skip
    feeds = [
        {"x": codes(np.uint8, batch, tokens, 32), "lengths": tokens - np.arange(batch, dtype=np.int32)}
        for batch, tokens in [(2, 7), (3, 20), (1, 5)]
    ]
    assert_agrees(model, feeds)


def test_quantised_embeddings():
    model = model_of(
        """(int32[n, t] ids, int32[n, t] segments, int32[n, t] mask) => (float[n, t, 32] y, int32[n] lengths) {
            y, lengths = com.microsoft.QEmbedLayerNormalization(
                ids, segments, words, places, kinds, weight, shift, mask, s0, s1, s2, s3, s4, z0, z1, z2, z3, z4
            )
        }""",
        words=codes(np.uint8, 50, 32), places=codes(np.uint8, 40, 32), kinds=codes(np.uint8, 2, 32),
        weight=codes(np.uint8, 32), shift=codes(np.uint8, 32)[::-1],
        **{f"s{at}": F32(0.01 * (at + 1)) for at in range(5)}, **{f"z{at}": np.uint8(90 + 9 * at) for at in range(5)},
    )  # fmt: skip
    feeds = [
        {"ids": (ids := codes(np.int32, *shape, low=0, high=49)), "segments": ids % 2, "mask": np.ones_like(ids)}
        for shape in [(2, 7), (3, 20), (1, 5)]
    ]
    assert_agrees(model, feeds)


def test_causal_attention_needs_a_key_for_each_query():
    text = """(float[n, s, 32] q, float[n, t, 32] k) => (float[] y) {
        y = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1> (q, k, k)
    }"""
    feeds = [{"q": floats(2, s, 32), "k": -floats(2, t, 32)} for s, t in [(5, 5), (1, 4), (3, 6)]]
    with pytest.raises(FuelError, match="not defined"):
        assert_agrees(model_of(text), feeds[:2]).run(None, feeds[2])


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_a_table_that_onnx_runtime_quantised(is_symmetric):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = model_of("(int64[n] ids) => (float[n, 80] y) { y = Gather (w, ids) }", 21, w=floats(9, 80))
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=is_symmetric, op_types_to_quantize=("Gather",))
    quantizer.process()
    assert [node.op_type for node in quantizer.model.model.graph.node] == ["GatherBlockQuantized"]
    assert_agrees(quantizer.model.model, [{"ids": ints(8, 0, -2)}])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", ["", ", z"])
def test_a_table_of_packed_blocks(bits, zeros):
    text = f"""(int64[n, t] ids) => (float[] y) {{
        y = com.microsoft.GatherBlockQuantized <bits = {bits}, block_size = 16> (w, ids, s {zeros})
    }}"""
    parts = {"w": codes(np.uint8, 9, 6 * bits), "s": floats(9, 3), "z": codes(np.uint8, 9, 2 if bits == 4 else 3)}
    assert_agrees(model_of(text, **parts), [{"ids": ints(8, 0, -2, 3).reshape(2, 2)}, {"ids": ints(1)[None]}])
