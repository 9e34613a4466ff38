"""The CUDA driver, loaded at first use, and the facts about a GPU that launches need."""

import contextlib
import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sparsetile.runtime import private
from sparsetile.runtime.backends import OtherDevice

Enqueue = Callable[[], int]
"""Starts a kernel and returns the driver's result. It holds all its arguments, the stream among them."""

_Handle = ctypes.c_size_t * 1
_LAUNCH_CONFIG = struct.Struct("7I2PI0P")  # CUlaunchConfig


@functools.cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def _library() -> ctypes.CDLL:
    """For the functions that every run calls. cuda-bindings would convert each argument and the result each time."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def has_bindings() -> bool:
    try:
        return bool(api())
    except ImportError:
        return False


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it has one."""
    if result[0]:
        kind = torch.OutOfMemoryError if result[0].name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    sm_count: int

    @property
    def sm(self) -> int:
        """The capability as one number, such as 90."""
        return 10 * self.capability[0] + self.capability[1]

    @property
    def architecture(self) -> str:
        """NVRTC's name for it. Hopper's own instructions need the suffix."""
        return "sm_90a" if self.capability == (9, 0) else f"sm_{self.sm}"


@functools.cache
def gpu(device: int) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu((properties.major, properties.minor), properties.multi_processor_count)


def off_hopper(tensor: torch.Tensor) -> str | None:
    """Why Hopper kernels cannot reach the tensor, worded to follow "does not support", or None."""
    if not tensor.is_cuda:
        return OtherDevice(f"{tensor.device.type} tensors")
    if torch.version.hip or gpu(tensor.get_device()).capability != (9, 0):
        return OtherDevice("GPUs other than Hopper (compute capability 9.0)")
    return None


@functools.cache
def handle(device: int) -> Any:
    checked(api().cuInit(0))
    return checked(api().cuDeviceGet(device))


@functools.cache
def primary_context(device: int) -> int:
    return int(checked(api().cuDevicePrimaryCtxRetain(handle(device))))


def current_context() -> int:
    """0 in a thread that has none yet."""
    context = _Handle()
    _library().cuCtxGetCurrent(context)
    return context[0]


def is_current(device: int) -> bool:
    """Whether the current context is one of this GPU's: its primary one, or a green one with some of its SMs."""
    context = current_context()
    if context == primary_context(device):
        return True
    return bool(context) and int(checked(api().cuCtxGetDevice())) == int(handle(device))


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Makes the GPU current for the driver and for PyTorch, which may each have another."""
    pushed = not is_current(device)
    if pushed:
        checked(api().cuCtxPushCurrent(api().CUcontext(primary_context(device))))
    try:
        with contextlib.nullcontext() if private.current_device() == device else torch.cuda.device(device):
            yield
    finally:
        if pushed:
            checked(api().cuCtxPopCurrent())


def is_ready(device: int) -> bool:
    """Whether a plan can run here without `on_device`. A thread that has no context yet, such as autograd's, gets that
    of its own GPU for good, as it would from the first of PyTorch's kernels."""
    if private.current_device() != device:
        return False
    if not current_context():
        checked(api().cuCtxSetCurrent(api().CUcontext(primary_context(device))))
    return is_current(device)


def load(device: int, binary: bytes, name: str, shared_bytes: int) -> Any:
    """A kernel of a cubin, as a handle that can be launched in any of the GPU's contexts."""
    cuda = api()
    library = checked(cuda.cuLibraryLoadData(binary, [], [], 0, [], [], 0))
    kernel = checked(cuda.cuLibraryGetKernel(library, name.encode()))
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cuda.cuKernelSetAttribute(limit, shared_bytes, kernel, handle(device)))
    return kernel


def launcher(
    kernel: Any, blocks: int, threads: int, shared_bytes: int, attribute: Any = None
) -> Callable[[int, Any, Any], Enqueue]:
    """Makes a launch from a stream and the two forms of arguments, each a ctypes pointer or None.

    Every grid has one axis.
    """
    launch, function = _library().cuLaunchKernelEx, ctypes.c_void_p.from_param(int(kernel))

    def prepare(stream: int, parameters: Any, extra: Any) -> Enqueue:
        attributes, count = (0, 0) if attribute is None else (attribute.getPtr(), 1)
        shape = _LAUNCH_CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, attributes, count)
        enqueue: Any = functools.partial(launch, shape, function, parameters, extra)
        enqueue.attribute = attribute  # `shape` has only its address.
        return enqueue

    return prepare


def failed(code: int) -> None:
    """Raises the error of a launch."""
    checked((api().CUresult(code),))


def early_start() -> Any:
    """Lets a kernel start before the one ahead of it ends: programmatic dependent launch."""
    attribute = api().CUlaunchAttribute()
    attribute.id = api().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def clusters_of(size: int) -> Any:
    attribute = api().CUlaunchAttribute()
    attribute.id = api().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = size, 1, 1
    return attribute


def launch_shape(blocks: int, threads: int, shared_bytes: int, attribute: Any) -> Any:
    shape = api().CUlaunchConfig()
    shape.gridDimX, shape.gridDimY, shape.gridDimZ = blocks, 1, 1
    shape.blockDimX, shape.blockDimY, shape.blockDimZ = threads, 1, 1
    shape.sharedMemBytes, shape.attrs, shape.numAttrs = shared_bytes, [attribute], 1
    return shape


def is_capturing(stream: int) -> bool:
    """Whether work sent to the stream is being recorded in a CUDA graph. Needs the stream's context to be current."""
    return bool(stream) and bool(checked(api().cuStreamIsCapturing(stream)))
