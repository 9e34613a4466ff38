"""`select_blocks` in Triton. This module imports without Triton; the kernels load at their first use."""

from torch import Tensor

from sparsetile.ops.attention.portable.tiling import unsupported_tiles
from sparsetile.ops.attention.selection.call import SelectionCall
from sparsetile.runtime.triton_support import unsupported_tensor


def unsupported(call: SelectionCall) -> str | None:
    planes, longest = call.batch * call.q.shape[-2], max(call.longest_q, call.longest_k)
    return unsupported_tensor(call.q, call.backend) or unsupported_tiles(planes, longest)


def select(call: SelectionCall, keep: Tensor) -> None:
    """Sets the chosen entries of `keep`, which is contiguous and holds zeros."""
    from sparsetile.ops.attention.selection.portable import passes

    passes.select(call, keep)
