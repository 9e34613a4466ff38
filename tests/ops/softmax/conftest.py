import pytest
import torch

import sparsetile
from sparsetile.runtime.operation import forget_plans
from tests.ops.softmax.hopper import emulator
from tests.poison import poison_free_memory


@pytest.fixture(params=["torch", "portable", "hopper"])
def backend(request, monkeypatch, tmp_path_factory):
    """Forces each back end in turn. Without a GPU, the Hopper kernels' source runs in an emulator."""
    if request.param == "hopper":
        if not torch.cuda.is_available():
            emulator.install(monkeypatch, tmp_path_factory.getbasetemp() / "softmax-emulator")
        elif torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")
    with sparsetile.use_backend(request.param):
        yield request.param
    forget_plans()  # The emulator's must not serve a later test.


@pytest.fixture
def randn(device):
    """Makes normal tensors on the test's device, and leaves NaN where the next results will be allocated."""

    def make(*shape, dtype=torch.float16):
        tensor = torch.randn(shape).to(device, dtype)
        poison_free_memory(device)
        return tensor

    return make
