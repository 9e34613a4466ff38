import pytest

import sparsetile


@pytest.fixture(params=["torch", "portable"])
def backend(request):
    """The back ends that summaries have."""
    with sparsetile.use_backend(request.param):
        yield request.param
