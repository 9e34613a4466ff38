"""Where the rows of tensors lie in memory."""

import functools
from typing import NamedTuple

from torch import Tensor

Sizes = tuple[int, ...]


class Rows(NamedTuple):
    """The leading dimensions of several tensors, merged as far as all allow. The innermost comes first."""

    sizes: Sizes
    strides: tuple[Sizes, ...]  # for each tensor


def broadcast_strides(tensor: Tensor, dims: int) -> Sizes:
    """The strides of the tensor once it is expanded to `dims` dimensions."""
    return _broadcast_strides(tensor.shape, tensor.stride(), dims)


@functools.lru_cache(1024)
def _broadcast_strides(shape: Sizes, strides: Sizes, dims: int) -> Sizes:
    own = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return (0,) * (dims - len(own)) + own


@functools.lru_cache(1024)
def merge_rows(shape: Sizes, *tensors: Sizes) -> Rows:
    """`tensors` are the strides of tensors of this shape. The result has at least one dimension."""
    sizes: list[int] = []
    steps: list[Sizes] = []
    for dim in reversed(range(len(shape) - 1)):
        step = tuple(strides[dim] for strides in tensors)
        if shape[dim] == 1:
            continue
        if steps and step == tuple(stride * sizes[-1] for stride in steps[-1]):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            steps.append(step)
    return Rows(tuple(sizes), tuple(zip(*steps, strict=True))) if sizes else Rows((1,), ((0,),) * len(tensors))


def power_of_two(count: int) -> int:
    """The least that is no smaller than `count`."""
    return 1 << max(count - 1, 0).bit_length()
