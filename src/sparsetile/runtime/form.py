"""What a plan may know of a tensor."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

ALIGNMENT = 16
"""Bytes. Vector loads and TMA need addresses that are multiples of it, and a new tensor's address always is."""

# Checks are written once, for tensors under torch.compile and for forms in eager code, so the two share a static type.
if TYPE_CHECKING:
    _Base = torch.Tensor
else:
    _Base = object


@functools.lru_cache(1024)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def broadcast_strides(x: torch.Tensor) -> tuple[int, ...]:
    """With 0 for each dimension of size 1, whose own stride may be anything."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))


class Form(_Base):
    """A tensor without its memory. It answers the questions about layout that a tensor does.

    `slot` says which of a run's tensors it stands for: a field of the call, or one that the plan makes.
    """

    __slots__ = ("_remainder", "_strides", "device", "dtype", "shape", "slot")

    layout = torch.strided
    is_nested = False
    shape: Any

    def __init__(
        self,
        slot: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        remainder: int = 0,
    ) -> None:
        self.slot = slot
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self._strides = strides
        self._remainder = remainder

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return _device_type(self.device) == "cuda"

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return _device_type(self.device) == "cpu"

    def get_device(self) -> int:
        return -1 if self.device.index is None else self.device.index

    def data_ptr(self) -> int:
        """The address modulo `ALIGNMENT`."""
        return self._remainder

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def is_contiguous(self) -> bool:  # type: ignore[override]
        dense = contiguous_strides(self.shape)
        if self._strides == dense or 0 in self.shape:
            return True
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self._strides, dense, strict=True))

    def seen_as(
        self,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Form":
        """The same memory as a kernel may see it: in another shape, contiguous by default, or a type of equal size."""
        if shape is None:
            shape, strides = self.shape, self._strides
        strides = contiguous_strides(tuple(shape)) if strides is None else tuple(strides)
        return Form(self.slot, tuple(shape), strides, dtype or self.dtype, self.device, self._remainder)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Form({tuple(self.shape)}, strides={self._strides}, {self.dtype}, {self.device})"


class Number(Form):
    """An integer that `Steps.numbers` leaves open, so that one plan can be resized for other lengths."""

    __slots__ = ()


@functools.cache
def _device_type(device: torch.device) -> str:
    """PyTorch builds the string anew each time, which takes longer than this lookup."""
    return device.type
