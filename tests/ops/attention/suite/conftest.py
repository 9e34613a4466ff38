import pytest

from tests.ops.attention.fusing import always_fusing
from tests.ops.attention.suite.problems import Maker


@pytest.fixture
def make(request, backend, device):
    """Builds inputs for the target that `problems.on` chose."""
    return Maker(backend, device, *request.param)


@pytest.fixture
def always_fused():
    with always_fusing():
        yield
