"""Forces Hopper's fused backward pass wherever it can run."""

from sparsetile.ops.attention.hopper import plans
from tests.planning import planning_with


def always_fusing():
    """Problems small enough for the oracle would otherwise take the two separate kernels."""
    return planning_with(plans, "_fusing_keys", lambda configuration: 0)
