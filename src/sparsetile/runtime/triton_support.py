"""Where the Triton kernels can run."""

import functools

import torch
from torch import Tensor

from sparsetile.runtime import driver
from sparsetile.runtime.backends import OtherDevice

_INTERPRETER = driver.Gpu((9, 0), 4)


def gpu_of(device: torch.device) -> driver.Gpu:
    return driver.gpu(device.index) if device.type == "cuda" else _INTERPRETER


@functools.cache
def triton_mode() -> str:
    """`"missing"`, `"interpreted"` or `"compiled"`. Triton fixes the mode when it is first imported."""
    try:
        import triton
    except ImportError:
        return "missing"
    return "interpreted" if triton.knobs.runtime.interpret else "compiled"


def unsupported_tensor(q: Tensor, forced: str) -> str | None:
    """Why the kernels cannot take tensors of q's type and device, or None. The slow interpreter runs only if forced."""
    if not q.is_cuda and not (q.is_cpu and forced == "portable"):
        return OtherDevice(f"{q.device.type} tensors")
    if q.dtype == torch.float64:
        return "float64"
    mode = triton_mode()
    if mode == "missing":
        return "running without Triton (pip install triton)"
    if mode == "interpreted":
        return "bfloat16 under Triton's interpreter" if q.dtype == torch.bfloat16 else None
    if q.is_cpu:
        return "cpu tensors without Triton's interpreter (TRITON_INTERPRET=1)"
    if torch.version.hip or gpu_of(q.device).sm < 80:
        return OtherDevice("GPUs other than NVIDIA's sm80 and later")
    return None if driver.has_bindings() else "running without cuda-bindings (pip install cuda-bindings)"
