"""The interface that callers of ONNX Runtime rely on."""

import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import fuelcpu
import fuelcpu.onnx as ort
from fuelcpu.bench import main as bench
from tests.harness import posix, run_python
from tests.peers.onnx_files.harness import floats, model_of, peer_of, session_of

pytestmark = pytest.mark.peers

TEXT = """(float[batch, 4] x, int64[?] ids) => (float[batch, 3] y, float[?, 3] rows, float[batch, 4] same) {
    y = MatMul (x, w)
    rows = Gather (w, ids)
    same = Identity (x)
}"""
FEED = {"x": floats(2, 4), "ids": np.array([3, -1])}
ENDLESS = """(float x) => (float y) {
    y = Loop (, , x) <body = turn (int64 i, bool go, float a) => (bool go, float b) { b = Neg (a) }>
}"""


@pytest.fixture
def path(tmp_path):
    model = model_of(TEXT, w=floats(4, 3))
    model.metadata_props.add(key="character", value="a\n<b>")
    onnx.save(model, tmp_path / "small.onnx")
    return tmp_path / "small.onnx"


def test_it_describes_a_model_as_onnx_runtime_does(path):
    def described(session):
        values = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
        providers = session.get_providers(), session.get_provider_options()
        return values, providers, session.get_modelmeta().custom_metadata_map, session._model_path

    for source in (path, str(path), path.read_bytes()):
        assert described(ort.InferenceSession(source)) == described(peer_of(source))


def test_outputs_are_new_dense_arrays_in_the_order_asked_for(path):
    session = ort.InferenceSession(path)
    y, _, same = session.run([], FEED)
    assert [x.tolist() for x in session.run(["same", "y"], FEED)] == [FEED["x"].tolist(), y.tolist()]
    assert not np.shares_memory(same, FEED["x"])
    assert all(x.flags.writeable and x.flags.c_contiguous for x in (y, same))
    constant = session_of("() => (float[2] a, float[2] b) { a = Identity (c) b = Identity (c) }", c=floats(2))
    a, b = constant.run(None, {})
    a[:] = 0
    assert b.tolist() == constant.run(None, {})[0].tolist() == floats(2).tolist()


def test_lists_views_and_empty_batches_are_taken(path):
    session = ort.InferenceSession(path)
    expected = session.run(None, FEED)[0].tolist()
    for x in (FEED["x"].tolist(), np.asfortranarray(FEED["x"]), np.frombuffer(FEED["x"].tobytes(), "f4").reshape(2, 4)):
        assert session.run(None, {"x": x, "ids": [0]})[0].tolist() == expected
    assert session.run(None, {"x": floats(0, 4), "ids": []})[1].shape == (0, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": floats(2, 5)}, r"'x' has shape \[2, 5\], expected \['batch', 4\]"),
        ({"x": floats(4)}, "has shape"),
        ({"ids": np.int32([1])}, "has dtype int32, expected int64"),
        ({"ids": np.array([4])}, "index"),
        ({"ids": np.array([-5])}, "index"),
        ({"x": [[1], [2, 3]]}, "no array"),
        ({"z": floats(1)}, "no such input"),
        ({"w": floats(4, 3)}, "initializer"),
    ],
)
def test_a_wrong_input_is_an_invalid_argument_and_the_session_goes_on(path, change, message):
    session = ort.InferenceSession(path)
    with pytest.raises(ort.InvalidArgument, match=message) as raised:
        session.run(None, FEED | change)
    assert not isinstance(raised.value, ValueError)
    assert session.run(None, FEED)[0].shape == (2, 3)


def test_other_mistakes(path):
    session = ort.InferenceSession(path)
    with pytest.raises(ValueError, match=r"\['ids'\] are missing"):
        session.run(None, {"x": FEED["x"]})
    with pytest.raises(ort.InvalidArgument, match="no output 'z'"):
        session.run(["z"], FEED)
    with pytest.raises(TypeError):
        pickle.dumps(session)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        ort.InferenceSession(path, providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    with pytest.raises(fuelcpu.FuelError, match="precision is 'int3'"):
        ort.InferenceSession(path, precision="int3")


def test_threads_share_a_session_and_each_session_has_its_own_count(path):
    fuelcpu.set_num_threads(2)
    session, w = ort.InferenceSession(path, ort.SessionOptions(intra_op_num_threads=3)), floats(4, 3)

    def call(batch):
        np.testing.assert_allclose(session.run(["y"], FEED | {"x": (x := floats(batch, 4))})[0], x @ w, atol=1e-5)
        return fuelcpu.get_num_threads()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(call, [*range(60)] * 3)) == {2}
    assert (session.explain(FEED).threads, ort.InferenceSession(path).explain(FEED).threads) == (3, 2)


def test_terminate_stops_an_endless_loop():
    options = ort.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ort.Fail, match="terminate"):
        session_of(ENDLESS).run(None, {"x": floats()}, options)


@posix
def test_ctrl_c_stops_an_endless_loop_and_nothing_heavy_is_imported(tmp_path):
    onnx.save(model_of(ENDLESS), tmp_path / "endless.onnx")
    printed = run_python(f"""
        import os, signal, sys, threading
        import fuelcpu.onnx
        signal.signal(signal.SIGINT, signal.default_int_handler)
        session = fuelcpu.onnx.InferenceSession({str(tmp_path / "endless.onnx")!r})
        try:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            session.run(None, {{"x": 1.0}})
        except KeyboardInterrupt:
            print(sorted({{"onnx", "onnxruntime", "torch", "numba", "ml_dtypes"}} & sys.modules.keys()))
        import onnx
        onnx.checker.check_model(onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 9]> g () => () {{}}'))
    """)
    assert printed == "[]"


def test_install_must_come_before_onnx_runtime():
    with pytest.raises(fuelcpu.FuelError, match="imported already"):
        ort.install()


def test_explain_prints_and_saves_a_page(tmp_path):
    onnx.save(model_of(TEXT, w=floats(4, 3)), path := tmp_path / "a&b.onnx")
    report = ort.InferenceSession(path).explain(FEED)
    report.save(tmp_path / "page.html")
    assert "index_select" in str(report)
    assert "a&amp;b.onnx" in (tmp_path / "page.html").read_text("utf-8")


def test_the_bench_times_a_file(path, capsys):
    assert bench([str(path), "--shape", "batch=5", "--seconds", "0", "--against", "onnxruntime", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format_version"], report["inputs"]) == (1, {"x": [5, 4], "ids": [1]})
    assert report["peers"]["onnxruntime"]["distance"] < 1e-6
    assert bench([str(path), "--seconds", "0"]) == 0
    assert "first call" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        bench([str(path), "--shape", "length=5"])


def test_inputs_that_share_a_named_axis(tmp_path, capsys):
    model = model_of("(float[batch, length] a, float[batch, length] b) => (float[batch, length] y) { y = Add (a, b) }")
    onnx.save(model, path := tmp_path / "sum.onnx")
    assert bench([str(path), "--shape", "a=2x5", "--seconds", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["inputs"] == {"a": [2, 5], "b": [2, 5]}
    with pytest.raises(ort.InvalidArgument, match=r"broadcast.*The inputs are a \[2, 5\], b \[2, 4\]"):
        ort.InferenceSession(path).run(None, {"a": floats(2, 5), "b": floats(2, 4)})
