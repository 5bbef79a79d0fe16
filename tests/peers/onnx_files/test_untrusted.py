"""A file that is damaged, or that asks for too much, gets a clear refusal."""

import numpy as np
import onnx
import pytest

import fuelcpu.onnx as ort
from fuelcpu import FuelError
from tests.harness import posix
from tests.peers.onnx_files.harness import floats, model_of, session_of

pytestmark = pytest.mark.peers

LAYER = "(float[n, 9] x) => (float[n, 9] y) { a = MatMul (x, w) b = Reshape (a, shape) y = Softmax <axis = 1> (b) }"


def layer():
    return model_of(LAYER, w=floats(9, 9), shape=np.array([-1, 9]))


def test_all_that_is_lacking_is_listed_at_load():
    text = """(float[2] x, string[2] s) => (float[2] y) {
        a = Col2Im (x, x, x)
        b = local.Mine (a)
        c = Cast <to = 14> (b)
        y = If (c) <then_branch = t () => (float[2] d) { d = Relu <slope = 1> (x) },
                    else_branch = e () => (float[2] x) {}>
    }"""
    with pytest.raises(ort.Unsupported) as raised:
        session_of(text)
    for name in ("string", "Col2Im", "local:Mine", "complex64", "Relu with slope"):
        assert name in str(raised.value)


def test_files_that_are_no_models(tmp_path):
    with pytest.raises(ort.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    for content, message in [(b"", "no graph"), (b"version https://git-lfs.github.com", "Git LFS pointer")]:
        with pytest.raises(ort.InvalidProtobuf, match=message):
            ort.InferenceSession(content)
    with pytest.raises(ort.InvalidProtobuf, match="cut short"):
        ort.InferenceSession(layer().SerializeToString()[:300])


def test_changed_bytes_give_a_result_or_a_fuel_error():
    whole, rng, refused = layer().SerializeToString(), np.random.default_rng(0), 0
    for _ in range(1500):
        content = np.frombuffer(whole, np.uint8).copy()
        content[rng.integers(len(whole), size=2)] = rng.integers(rng.choice([12, 256]), size=2)
        try:
            ort.InferenceSession(content.tobytes()).run(None, {"x": floats(3, 9)})
        except FuelError:
            refused += 1
    assert 300 < refused < 1500


def test_nodes_may_come_in_any_order_but_not_in_a_cycle():
    session = session_of("(float x) => (float y) { y = Neg (a) a = Abs (x) }")
    assert session.run(None, {"x": np.array(-2, np.float32)})[0] == -2
    with pytest.raises(ort.InvalidGraph, match="cycle"):
        session_of("(float x) => (float y) { y = Add (a, x) a = Abs (y) }")
    with pytest.raises(ort.InvalidGraph, match="'a' is used, but"):
        session_of("(float x) => (float y) { y = Add (a, x) }")


def test_nesting_and_expansion_have_limits():
    def nested(depth):
        inner = "y0 = Neg (x)"
        for at in range(depth):
            branches = f"then_branch = t () => (float y{at}) {{ {inner} }}, else_branch = e () => (float x) {{}}"
            inner = f"y{at + 1} = If (c) <{branches}>"
        return session_of(f"(float x, bool c) => (float y{depth}) {{ {inner} }}")

    def calling(callees):
        head = '<domain: "local", opset_import: ["" : 20, "local" : 1]>'
        bodies = (
            f"{head} F{at} (x) => (y) {{ a = {op} (x) b = {op} (a) y = {op} (b) }}" for at, op in enumerate(callees)
        )
        return session_of("(float x) => (float y) { y = local.F0 (x) }", 20, " ".join(bodies))

    assert nested(24).run(None, {"x": 2.0, "c": True})[0] == -2
    with pytest.raises(ort.InvalidGraph, match="over 24 deep"):
        nested(25)
    with pytest.raises(ort.InvalidGraph, match="in a circle"):
        calling(["local.F1", "local.F0"])
    with pytest.raises(ort.InvalidGraph, match="expand to over"):
        calling([*(f"local.F{at}" for at in range(1, 20)), "Neg"])


def test_a_tensor_must_hold_what_its_shape_says():
    (model := layer()).graph.initializer[0].dims[0] = 2**40
    with pytest.raises(ort.InvalidGraph, match="'w': it holds 324 bytes"):
        ort.InferenceSession(model.SerializeToString())
    with pytest.raises(FuelError, match="too large"):
        session_of("() => (float[] y) { y = ConstantOfShape (s) }", s=np.array([2**40, 2**40])).run(None, {})


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(layer(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=100)
    (tmp_path / "outside").write_bytes((folder / "m.data").read_bytes())
    return folder


def answer(source):
    return ort.InferenceSession(source).run(None, {"x": floats(3, 9)})[0].tolist()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../outside", "outside the model's folder"),
        ("location", "{root}/outside", "outside the model's folder"),
        ("location", "absent", "no file"),
        ("offset", "4", "ends at byte 328 of m.data, which has 324"),
        ("offset", "-4", "offset '-4'"),
        ("length", "8", "expected 324 bytes"),
    ],
)
def test_external_data_must_lie_within_the_folder_and_the_file(folder, key, value, message):
    assert answer(folder / "m.onnx") == answer(layer().SerializeToString())
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    next(x for x in model.graph.initializer[0].external_data if x.key == key).value = value.format(root=folder.parent)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(FuelError, match=message):
        answer(folder / "m.onnx")


@posix
def test_links_may_lead_only_to_where_the_model_lies(folder):
    (snapshot := folder.parent / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to(folder / name)
    assert answer(snapshot / "m.onnx") == answer(folder / "m.onnx")
    with pytest.raises(ort.InvalidGraph, match="opened by its path"):
        answer((folder / "m.onnx").read_bytes())
    (folder / "m.data").unlink()
    (folder / "m.data").symlink_to(folder.parent / "outside")
    with pytest.raises(ort.InvalidGraph, match="outside the model's folder"):
        answer(folder / "m.onnx")
