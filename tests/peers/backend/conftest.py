import pytest


@pytest.fixture(autouse=True)
def _fresh_compiler(torch):
    """With deterministic algorithms, PyTorch poisons the results that we allocate."""
    threads = torch.get_num_threads()
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


def pytest_ignore_collect(config):
    """These modules import PyTorch, which the other runs need not have."""
    return config.getoption("markexpr") not in ("peers", "exhaustive", "") or None
