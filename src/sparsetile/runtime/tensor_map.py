"""TMA descriptors: tiles with 128-byte swizzle, zero outside the tensor."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from sparsetile.runtime import driver
from sparsetile.runtime.form import ALIGNMENT

_BYTES = 128


def byte_strides(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """For the outer dimensions of a 16-bit tensor, or None if TMA cannot take them."""
    # The stride of a dimension of size 1 means nothing, and may be anything.
    steps = tuple(2 * stride if size > 1 else ALIGNMENT for size, stride in zip(sizes, strides, strict=True))
    return None if any(step % ALIGNMENT or not 0 < step < 2**40 for step in steps) else steps


class TensorMapLayout:
    """A descriptor without its address. Encoding one costs far more than moving it to another address.

    `sizes` and `box` run from the innermost dimension outwards. `strides` are in bytes, and leave out the innermost.
    They and the address are multiples of 16.
    TMA only moves elements, so their size (1, 2 or 4 bytes) is all that it needs to know of their type.
    """

    def __init__(
        self, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], element_bytes: int = 2
    ) -> None:
        self._shape = sizes, strides, box
        self._data_type = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"
        self._map = None
        self._lock = threading.Lock()

    def at(self, address: int) -> bytes:
        """The value of a TensorMap field. Needs a current context."""
        return _descriptor(self, address)

    def _moved(self, address: int) -> bytes:
        with self._lock:
            if self._map is None:
                self._encode(address)
            elif address != self._address:
                driver.checked(driver.api().cuTensorMapReplaceAddress(self._map, address))
            self._address = address
            return self._bytes.raw

    def _encode(self, address: int) -> None:
        cuda = driver.api()
        sizes, strides, box = self._shape
        encoded = driver.checked(
            cuda.cuTensorMapEncodeTiled(
                getattr(cuda.CUtensorMapDataType, self._data_type),
                len(sizes),
                address,
                [cuda.cuuint64_t(size) for size in sizes],
                [cuda.cuuint64_t(stride) for stride in strides],
                [cuda.cuuint32_t(size) for size in box],
                [cuda.cuuint32_t(1)] * len(sizes),
                cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        # The driver wants a descriptor aligned to 64 bytes, which cuda-bindings does not promise of its own.
        room = bytearray(_BYTES + 64)
        padding = -ctypes.addressof(ctypes.c_char.from_buffer(room)) % 64
        self._bytes = (ctypes.c_char * _BYTES).from_buffer(room, padding)
        ctypes.memmove(self._bytes, encoded.getPtr(), _BYTES)
        self._map, self._address = cuda.CUtensorMap(_ptr=ctypes.addressof(self._bytes)), address


_descriptor = functools.lru_cache(4096)(TensorMapLayout._moved)
"""One tensor's address recurs far more often than the addresses of a whole launch do."""


class TensorMap(NamedTuple):
    """The value of a `TensorMap` field of a kernel's `Params`."""

    form: Any
    layout: TensorMapLayout
