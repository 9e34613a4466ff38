"""Passing sizes to a Triton kernel, and starting it.

Arguments travel in named tuples, where None switches an option off at compile time. Under Triton 3.6, a tuple that
holds None cannot be returned or compared with None, and a plain 1 in a nested tuple gets lost. The field names `values`
and `type` are reserved.
"""

import functools
import traceback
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
    try:
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages)
        else:
            kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages)
    except Exception as error:
        if _failed_to_build(error):
            raise RuntimeError(
                "Triton could not build its launcher, which takes a C compiler and Python's headers; install them "
                f"(on Debian and Ubuntu: apt install gcc python3-dev), or name a compiler in CC. It said: {error}"
            ) from error
        raise


def _failed_to_build(error: Exception) -> bool:
    """Slim images have no C compiler. Each way to lack one, or its headers, raises another type of error."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any((f.f_globals.get("__name__"), f.f_code.co_name) == ("triton.runtime.build", "_build") for f in frames)
