"""What surrounds a call: whether it is traced, cast or differentiated, and whether its values are checked."""

import torch
from torch import Tensor

from sparsetile.runtime import environment, private
from sparsetile.runtime.tensors import FLOATS

_ORDINARY = frozenset((Tensor, torch.nn.Parameter, type(None)))


def checks_values(tensor: Tensor) -> bool:
    """True on the CPU. Reading a GPU's values means waiting for it, so there it takes SPARSETILE_CHECK=1."""
    return tensor.is_cpu or environment.read("SPARSETILE_CHECK") not in ("", "0")


def is_eager_transform() -> bool:
    """Whether a transform of `torch.func` is running, and no compiler is tracing it."""
    return private.is_transformed() and not torch.compiler.is_compiling()


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
        if private.is_transformed():
            return any(tensor is not None and private.requires_grad_at_any_level(tensor) for tensor in tensors)
    return False


def is_recording(tensor: Tensor) -> bool:
    """Whether work on `tensor` goes into a compiled function or a CUDA graph, to be run later."""
    return torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors in eager code: no compiler, tracer, transform or subclass is watching."""
    if torch.compiler.is_compiling() or private.is_watched():
        return False
    return _ORDINARY.issuperset(map(type, tensors))


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Casts as autocast casts the inputs of a GEMM."""
    first = tensors[0]
    if not private.is_any_autocast_enabled() or not isinstance(first, Tensor) or first.is_meta:
        return tensors
    if not torch.is_autocast_enabled(first.device.type):
        return tensors
    dtype = torch.get_autocast_dtype(first.device.type)
    return tuple(t.to(dtype) if isinstance(t, Tensor) and t.dtype in FLOATS else t for t in tensors)
