"""Bands of NaN around inputs and around all that the library allocates. A stray read spoils a result, and a stray write
changes a band."""

import contextlib
from unittest import mock

import torch

from sparsetile.runtime import plan, private
from tests.planning import planning_with

BAND = 4096  # bytes on each side; a multiple of every alignment that a kernel relies on
ALIGNED = ("dense", "gaps between rows", "leading dimensions swapped")
UNALIGNED = ("shifted by one", "every other element")


def _strides(shape, layout):
    order = list(range(len(shape)))
    if layout == "leading dimensions swapped" and len(shape) > 2:
        order[-3], order[-2] = order[-2], order[-3]
    if layout == "transposed":
        order.reverse()
    strides, step = [0] * len(shape), 2 if layout == "every other element" else 1
    for place, axis in enumerate(reversed(order)):
        strides[axis] = step
        step = step * max(shape[axis], 1) + 16 * (place == 0 and layout == "gaps between rows")
    return strides


@contextlib.contextmanager
def replacing_allocators(wrap):
    """Wraps the functions that the library allocates with. A dispatch mode would turn off its eager paths."""
    methods = "new_empty", "new_empty_strided", "new_zeros", "new_full"
    makers = [(torch.Tensor, name) for name in methods] + [(torch, "empty_like"), (private, "empty_on_gpu")]
    with contextlib.ExitStack() as stack:
        for owner, name in makers:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield


def separate_workspaces():
    """A context in which each workspace is a tensor of its own."""
    return planning_with(plan, "_LARGEST_SHARED", 0)


def poisoning_allocations():
    """A context in which results and workspaces start as NaN, in every thread and in each replay of a graph."""

    def poisoning(function):
        def allocate(*arguments, **keywords):
            tensor = function(*arguments, **keywords)
            torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(0xFF)
            return tensor

        return allocate if "empty" in function.__name__ else function

    return replacing_allocators(poisoning)


class Guards:
    def __init__(self):
        self._buffers = []  # the name, the bytes, the tensor in them, and the bytes as they must stay or None

    def _allocate(self, shape, strides, dtype, device, shift=0):
        """0xFF is NaN in every float type, and -1 as an index."""
        span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) if all(shape) else 0
        buffer = torch.full((2 * BAND + (span + shift) * dtype.itemsize,), 0xFF, dtype=torch.uint8, device=device)
        tensor = torch.empty(0, dtype=dtype, device=device)
        return buffer, tensor.set_(buffer.untyped_storage(), BAND // dtype.itemsize + shift, shape, strides)

    def place(self, name, values, layout="dense", written=False):
        """A guarded copy. It must stay as it is, unless it is to be `written`."""
        strides = _strides(values.shape, layout)
        buffer, tensor = self._allocate(values.shape, strides, values.dtype, values.device, layout == "shifted by one")
        tensor.copy_(values)
        self._buffers.append((name, buffer, tensor.detach(), None if written else buffer.clone()))
        return tensor

    @contextlib.contextmanager
    def allocating(self):
        """A context in which results and workspaces get bands too."""

        def guarded(function):
            def allocate(*arguments, **keywords):
                like = function(*arguments, **keywords)
                if type(like) is not torch.Tensor or like.is_meta or like.requires_grad:
                    return like
                buffer, tensor = self._allocate(like.shape, like.stride(), like.dtype, like.device)
                name = f"{function.__name__}{tuple(like.shape)} in {like.dtype}"
                self._buffers.append((name, buffer, tensor.detach(), None))
                return tensor if "empty" in function.__name__ else tensor.copy_(like)

            return allocate

        with separate_workspaces(), replacing_allocators(guarded):
            yield

    def check(self):
        for name, buffer, tensor, before in self._buffers:
            if before is not None:
                assert torch.equal(buffer, before), f"the input {name}, or the memory around it, was written to"
                continue
            around, size = buffer.clone(), tensor.element_size()
            strides = [step * size for step in tensor.stride()]
            around.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size).fill_(0xFF)
            assert (around == 0xFF).all(), f"memory around {name} was written to"
