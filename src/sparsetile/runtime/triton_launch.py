"""Passing sizes to a Triton kernel, and starting it.

Arguments travel in named tuples, where None switches an option off at compile time. Under Triton 3.6, a tuple that
holds None cannot be returned or compared with None, and a plain 1 in a nested tuple gets lost. The field names `values`
and `type` are reserved.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl


@functools.lru_cache(1024)
def conceal(*sizes: int) -> tuple[int, ...]:
    """Encode sizes for `reveal`, so that their values select no new kernel.

    Triton specialises on integers that are 1 or multiples of 16, and `do_not_specialize` does not reach into tuples.
    An odd negative number is neither.
    """
    return tuple([-2 * size - 1 for size in sizes])


@triton.jit
def reveal(sizes: tl.tuple) -> tl.tuple:
    return [~size >> 1 for size in sizes]


def launch(kernel: Any, device: torch.device, programs: int, *arguments: Any, warps: int = 4, stages: int = 1) -> None:
    """Every grid has one axis, because the other two stop at 65,535."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages)
    else:
        kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages)
