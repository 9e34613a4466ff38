import pytest
import torch

import sparsetile


@pytest.fixture(params=["torch", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("portable", "hopper"))])
def backend(request):
    """The portable back end of this operation is CUDA C++, which has no interpreter."""
    needed = {"portable": lambda found: found >= (8, 9), "hopper": lambda found: found == (9, 0)}.get(request.param)
    if needed and not needed(torch.cuda.get_device_capability()):
        pytest.skip(f"this GPU cannot run every type on the {request.param} back end")
    with sparsetile.use_backend(request.param):
        yield request.param
