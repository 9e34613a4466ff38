"""Collects the error that a kernel has noted for the next call."""

from contextlib import contextmanager, suppress

import pytest
import torch

import sparsetile
from sparsetile.runtime import faults


def _next_call():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    with sparsetile.use_backend("torch"):
        sparsetile.attention(*torch.zeros(3, 0, 1, 1, 1))


@contextmanager
def noting(message):
    """No call inside raises. The next one after it does, once, with this in its message."""
    try:
        with faults.postponed():
            yield
    except BaseException:
        with suppress(ValueError):
            _next_call()
        raise
    with pytest.raises(ValueError, match=message):
        _next_call()
    _next_call()


@contextmanager
def ignoring_faults():
    try:
        with faults.postponed():
            yield
    finally:
        with suppress(ValueError):
            _next_call()
