import pytest
import torch


@pytest.fixture
def device():
    """Here the torch back end runs on the GPU too."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
