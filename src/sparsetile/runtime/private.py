"""Every private name of PyTorch that the library uses, so that a new release has one file to be checked against."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only as tree_map_only

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C

is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
is_transformed: Callable[[], bool] = _C._are_functorch_transforms_active
"""Whether a transform of `torch.func` is running."""

is_alias_of: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
is_zero_tensor: Callable[[Tensor], bool] = _C.TensorBase._is_zerotensor
"""Autograd may pass a gradient of zeros that has no memory."""

increment_versions: Callable[[list[Tensor]], None] = _C._increment_version
"""Tells autograd that these tensors were written to."""

without_autocast: Callable[[], AbstractContextManager[None]] = _C._DisableAutocast
profiler_range: Callable[[str], AbstractContextManager[None]] = _C._profiler._RecordFunctionFast

empty_on_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _C._dynamo.guards._empty_strided_cuda
"""`torch.empty_strided` on the current GPU. It skips the dispatcher, which takes most of that function's time."""

# Builds without CUDA have neither of these.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", None)  # type: ignore[assignment]
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]

_dispatch_modes, _is_tracing = _C._len_torch_dispatch_stack, _C._is_tracing


def is_watched() -> bool:
    """Whether a dispatch mode, the JIT tracer, a transform or forward-mode autograd must see each operator."""
    return _dispatch_modes() or _is_tracing() or is_transformed() or forward_ad._current_level >= 0


def likeness(tensors: tuple[Tensor, ...]) -> Callable[..., bool]:
    """A test of whether other tensors have the types, dispatch keys, devices, dtypes, shapes, strides and
    `requires_grad` of these. It holds no tensor. If these are distinct, the others must be so too.

    It would abort the process on a tensor that is nested or has no memory, so rule those out first.
    """
    guard = functools.partial(_C._dynamo.guards.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    if len(set(map(id, tensors))) == len(tensors):
        return guard(*tensors).check
    checks = [guard(x).check for x in tensors]
    return lambda *others: all(map(operator.call, checks, others))


def requires_grad_at_any_level(x: Tensor) -> bool:
    """Under `torch.func`, `requires_grad` speaks only for the innermost transform, and under `vmap` it is False."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(
            msg="torch.func hides whether this call needs a gradient; if not, use torch.no_grad()"
        )
    while not x.requires_grad and _C._functorch.is_functorch_wrapped_tensor(x):
        x = _C._functorch.get_unwrapped(x)
    return x.requires_grad


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_backward_pass() -> bool:
    return _C._current_graph_task_id() != -1


def may_be_checkpointed() -> bool:
    """Whether this code may be one of checkpointing's two runs, or inside any other autograd function.

    An autograd function's `forward`, which is reentrant checkpointing's first run, turns off forward-mode gradients as
    `no_grad` does not. The other kind of checkpointing hooks the saving of tensors.
    """
    if torch.is_inference_mode_enabled():
        return False
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or not _C._is_fwd_grad_enabled() or in_backward_pass()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def autograd_allows_writing(x: Tensor) -> bool:
    """Whether autograd would accept a change of x in place. An autograd function learns that only afterwards."""
    base = x if x._base is None else x._base
    if x.is_inference() or any(tensor.is_leaf and tensor.requires_grad for tensor in (x, base)):
        return False
    return base is x or _C._autograd._get_creation_meta(x) == _C._autograd.CreationMeta.DEFAULT


def version_of(x: Tensor) -> int:
    """It grows with each change in place, through any view."""
    return x._version


def mark_static(x: Tensor) -> None:
    """Promises that x keeps its address, or Inductor would not make a CUDA graph of a function that writes to it."""
    torch._dynamo.mark_static_address(x, guard=False)


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the wrapper that looks for transforms and binds keywords.

    Its nodes then call `backward` directly too, and no longer look for a `vjp`.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, which imports the compiler only at the function's first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def compile_despite_side_effects(function: Callable[[], Any]) -> Any:
    """Calls it while compiling, where a checkpoint would refuse its writes to Python's objects."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def run_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs PyTorch's own implementation in other operators, past any kernel that was registered over it."""
    return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
