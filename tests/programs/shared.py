"""What the programs share."""

import contextlib
import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

import sparsetile


@contextlib.contextmanager
def on_sparsetile(*operations):
    with sparsetile.trace() as calls:
        yield
    missing = set(operations or ["attention"]) - {call.operation for call in calls}
    assert not missing, f"{missing} did not run on sparsetile:\n{calls}"


def assert_near(found, expected, tolerance=0.02):
    """The error's norm, as a share of the expected norm. Both sides may be 16-bit results."""
    for at, (a, b) in enumerate(zip(found, expected, strict=True)):
        error = (a.double() - b.double()).norm() / b.double().norm()
        assert a.shape == b.shape and error < tolerance, f"result {at} is {error:.3g} off"


def _join(rank, size, store, function):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=300), size, rank)
    torch.manual_seed(0)
    function(rank, size)
    dist.destroy_process_group()
    # A thread of gloo's may still be freeing a tensor, which aborts the process if Python is shutting down by then.
    sys.stdout.flush()
    os._exit(0)


def on_two_ranks(function):
    """Runs `function(rank, size)` in two spawned processes, which talk over loopback."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_join, (2, os.path.join(folder, "store"), function), nprocs=2)
