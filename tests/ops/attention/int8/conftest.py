import pytest
import torch

from tests.ops.attention.suite.problems import Maker


@pytest.fixture
def make(request, backend, device):
    """Builds inputs for the target that `problems.on` chose. The kernels take only 16-bit ones."""
    dim, dtype = request.param
    return Maker(backend, device, dim, torch.float16 if backend != "torch" and dtype == torch.float32 else dtype)
