"""Small models from ONNX's text syntax, and comparisons with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import fuelcpu.onnx


def model_of(text, opset=20, functions="", **constants):
    """`text` is a graph without its name. `constants` become its initializers."""
    head = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
    model = onnx.parser.parse_model(f"{head} test {text} {functions}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def session_of(*args, precision=None, **kwargs):
    return fuelcpu.onnx.InferenceSession(model_of(*args, **kwargs).SerializeToString(), precision=precision)


def peer_of(source, optimises=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options)


def distance(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return np.linalg.norm(ours.astype(float) - theirs) / max(np.linalg.norm(theirs.astype(float)), 1e-30)


def plans_of(session):
    return sum(len(stage._plans._entries) for stage in session._engine._stages.values())


def assert_agrees(model, feeds, tolerance=1e-5):
    """Gives our session."""
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    ours, theirs = fuelcpu.onnx.InferenceSession(source), peer_of(source)
    for feed in feeds:
        for got, expected in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert distance(got, expected) <= tolerance, {name: np.shape(x) for name, x in feed.items()}
    return ours


def steps_of(session, feed):
    return [step["op"] for step in session.explain(feed).steps]


def floats(*shape, scale=1.0):
    return np.asarray(np.random.default_rng([len(shape), *shape]).standard_normal(shape) * scale, np.float32)


def codes(dtype, *shape, low=None, high=None):
    limits, rng = np.iinfo(dtype), np.random.default_rng([len(shape), *shape])
    return rng.integers(limits.min if low is None else low, limits.max if high is None else high, shape, dtype, True)
