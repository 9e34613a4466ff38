import pytest
import torch

import sparsetile
from tests.ops.attention.cache.caches import in_tiles


@pytest.fixture(params=["torch", "portable", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("hopper", "tiles"))])
def backend(request):
    """The last is the Hopper back end without its kernel for short steps."""
    name = "hopper" if request.param == "tiles" else request.param
    if name == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    with sparsetile.use_backend(name), in_tiles(request.param == "tiles"):
        yield name
