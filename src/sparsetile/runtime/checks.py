"""When the values held in tensors can be read, and when they are checked."""

import torch
from torch import Tensor

from sparsetile.runtime import environment

_ORDINARY = frozenset((Tensor, torch.nn.Parameter, type(None)))


def checks_values(tensor: Tensor) -> bool:
    """True on the CPU. Reading a GPU's values means waiting for it, so there it takes SPARSETILE_CHECK=1."""
    return tensor.is_cpu or environment.SPARSETILE_CHECK not in ("", "0")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors in eager code: no compiler, tracer, transform or subclass is watching."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    return _ORDINARY.issuperset(map(type, tensors))
