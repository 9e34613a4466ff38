"""Forces Hopper's fused backward pass wherever it can run."""

from contextlib import contextmanager
from unittest import mock

from sparsetile.ops.attention.hopper import plans
from sparsetile.runtime.operation import forget_plans


@contextmanager
def always_fusing():
    """Problems small enough for the oracle would otherwise take the two separate kernels."""
    forget_plans()
    try:
        with mock.patch.object(plans, "_fusing_keys", lambda configuration: 0):
            yield
    finally:
        forget_plans()
