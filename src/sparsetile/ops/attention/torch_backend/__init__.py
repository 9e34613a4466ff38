"""Attention in PyTorch operations, for the CPU and for devices that the kernels do not serve.

It works tile by tile and skips the tiles that a mask or window hides, so its temporaries have a fixed size. It reads
lengths and masks on the host to plan that work: on an accelerator it waits for the device and cannot be captured in
a graph.
"""

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.torch_backend.passes import backward, forward

__all__ = ["backward", "forward", "unsupported"]


def unsupported(call: Call) -> str | None:
    """Every valid call is supported."""
    return None
