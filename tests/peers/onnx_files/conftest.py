def pytest_ignore_collect(config):
    """These modules import onnx and ONNX Runtime, which the other runs need not have."""
    return config.getoption("markexpr") not in ("peers", "exhaustive", "") or None
