import pytest

from sparsetile.ops.attention.hopper import configuration, passes
from tests.ops.attention.suite.problems import Maker


@pytest.fixture
def make(request, backend, device):
    """Builds inputs for the target that `problems.on` chose."""
    return Maker(backend, device, *request.param)


@pytest.fixture
def always_fused(monkeypatch):
    """Problems small enough for the oracle would otherwise take the two separate backward kernels."""
    for module in (configuration, passes):
        monkeypatch.setattr(module, "fusing_keys", lambda variant: 0)
