"""Forces Hopper's fused backward pass wherever it can run."""

from contextlib import contextmanager
from unittest import mock

from sparsetile.ops.attention.hopper import configuration, passes


@contextmanager
def always_fusing():
    """Problems small enough for the oracle would otherwise take the two separate kernels."""
    no_threshold = {"fusing_keys": lambda variant: 0}
    with mock.patch.multiple(configuration, **no_threshold), mock.patch.multiple(passes, **no_threshold):
        yield
