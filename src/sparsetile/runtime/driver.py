"""The CUDA driver, loaded at first use, and the facts about a card that launches need."""

import functools
from dataclasses import dataclass
from typing import Any

import torch


@functools.cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it has one."""
    if result[0]:
        kind = torch.OutOfMemoryError if result[0].name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def sm(self) -> int:
        """The capability as one number, such as 90."""
        return 10 * self.capability[0] + self.capability[1]

    @property
    def architecture(self) -> str:
        """NVRTC's name for it. Hopper's own instructions need the suffix."""
        return "sm_90a" if self.capability == (9, 0) else f"sm_{self.sm}"


@functools.cache
def card(device: int) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card((properties.major, properties.minor), properties.multi_processor_count)


def off_hopper(tensor: torch.Tensor) -> str | None:
    """Why Hopper kernels cannot reach the tensor, worded to follow "does not support", or None."""
    if not tensor.is_cuda:
        return f"{tensor.device.type} tensors"
    if torch.version.hip or card(tensor.get_device()).capability != (9, 0):
        return "cards other than Hopper (compute capability 9.0)"
    return None


@functools.cache
def _primary_context(device: int) -> int:
    cuda = api()
    checked(cuda.cuInit(0))
    return int(checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(device)))))


class on_device:
    """Makes a card's context current. A new thread, such as autograd's, has none; others may have another card's."""

    __slots__ = ("context", "pushed")

    def __init__(self, device: int) -> None:
        self.context = _primary_context(device)

    def __enter__(self) -> None:
        self.pushed = int(checked(api().cuCtxGetCurrent())) != self.context
        if self.pushed:
            checked(api().cuCtxPushCurrent(api().CUcontext(self.context)))

    def __exit__(self, *exception: object) -> None:
        if self.pushed:
            checked(api().cuCtxPopCurrent())


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def is_capturing(stream: int) -> bool:
    """Whether work sent to the stream is being recorded in a CUDA graph. Needs the stream's context to be current."""
    return bool(stream) and bool(checked(api().cuStreamIsCapturing(stream)))
