"""Changes what planning decides, for a while."""

from contextlib import contextmanager
from unittest import mock

from sparsetile.runtime.operation import forget_plans


@contextmanager
def planning_with(module, name, value):
    """Replaces a name of the module. No earlier plan is used inside the context, and none of its own after it."""
    forget_plans()
    try:
        with mock.patch.object(module, name, value):
            yield
    finally:
        forget_plans()
