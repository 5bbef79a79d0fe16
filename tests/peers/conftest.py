import pytest


@pytest.fixture(scope="session")
def torch():
    """Imported here, so that the other tests can be collected without it."""
    import torch

    return torch
