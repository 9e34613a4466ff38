"""The description of a softmax call, its checks, and where the rows of its tensors lie in memory."""

import functools
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.runtime import private
from sparsetile.runtime.form import Form, broadcast_strides
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.scalars import check_finite, check_flag, check_int
from sparsetile.runtime.tensors import ALL_FLOATS, check_tensor, check_writable

MAX_SIZE = 2**30  # of the rows, and of the columns, that a kernel indexes in 32 bits

_MASKS = (torch.bool, *ALL_FLOATS)

Sizes = tuple[int, ...]


class Call(NamedTuple):
    """A forward call, or with `probs` a backward one."""

    x: Tensor  # in a backward call, the gradient
    probs: Tensor | None
    mask: Tensor | None  # broadcasts to x, once it has `mask_shape`
    by_key: bool  # the mask is (B, Sk)
    scale: Annotated[float, check_finite]
    causal: Annotated[bool, check_flag]
    causal_offset: int | None  # once checked, from -queries to the width; None exactly if not causal
    inplace: bool
    backend: str  # the forced one, or ""

    @property
    def queries(self) -> int:
        return self.x.shape[-2] if self.x.dim() > 1 else 1

    @property
    def mask_shape(self) -> Sizes:
        assert self.mask is not None
        shape = tuple(self.mask.shape)
        return (shape[0], *(1,) * (self.x.dim() - 2), shape[1]) if self.by_key else shape

    @property
    def mask_strides(self) -> Sizes:
        """Those that the mask has once it is expanded to x's shape."""
        assert self.mask is not None
        own = broadcast_strides(self.mask)
        missing = (0,) * (self.x.dim() - len(own))
        return (own[0], *missing, own[1]) if self.by_key else missing + own


def check(call: Call) -> Call:
    x, name = call.x, "x" if call.probs is None else "grad"
    check_tensor(name, x, ALL_FLOATS)
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")
    if call.probs is not None:
        check_tensor("probs", call.probs, (x.dtype,), x.device)
        if call.probs.shape != x.shape:
            raise ValueError(f"probs must have grad's shape {tuple(x.shape)}, got {tuple(call.probs.shape)}")
    if call.mask is not None:
        (_check_key_mask if call.by_key else _check_mask)(call.mask, x)
    if call.inplace and not torch.compiler.is_compiling():
        check_writable("with inplace=True the input", x)
    return call._replace(causal_offset=_diagonal(x, call.causal, call.causal_offset))


def _check_mask(mask: Tensor, x: Tensor) -> None:
    check_tensor("mask", mask, _MASKS, x.device)
    pairs = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.dim() > x.dim() or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(f"mask must broadcast to x's shape {tuple(x.shape)}, got {tuple(mask.shape)}")


def _check_key_mask(key_mask: Tensor, x: Tensor) -> None:
    check_tensor("key_mask", key_mask, _MASKS, x.device)
    if x.dim() < 2:
        raise ValueError(f"key_mask needs an x of shape (B, ..., Sk), got {tuple(x.shape)}; use mask")
    batch, width = x.shape[0], x.shape[-1]
    if key_mask.dim() != 2 or key_mask.shape[1] != width or (key_mask.shape[0] != batch and key_mask.shape[0] != 1):
        raise ValueError(f"key_mask must have shape (B, Sk) = {(batch, width)}, got {tuple(key_mask.shape)}")


def _diagonal(x: Tensor, causal: bool, offset: int | None) -> int | None:
    if not causal:
        if offset is not None:
            raise ValueError("causal_offset needs causal=True")
        return None
    queries, width = x.shape[-2] if x.dim() > 1 else 1, x.shape[-1]
    return width - queries if offset is None else max(-queries, min(check_int("causal_offset", offset), width))


def unsupported_size(x: Tensor) -> str | None:
    width = x.shape[-1]
    return "more than 2**30 rows or columns" if width > MAX_SIZE or x.numel() > MAX_SIZE * width else None


class Rows(NamedTuple):
    """The leading dimensions of several tensors, merged as far as all allow. The innermost comes first."""

    sizes: Sizes
    strides: tuple[Sizes, ...]  # for each tensor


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


def apart_from(x: Tensor, tensor: Tensor) -> Tensor:
    """The tensor, or a copy with the same strides if writing to x could change it. No spec says which."""
    if not private.is_alias_of(x, tensor) or not tensor.numel():
        return tensor
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def safe_inputs(steps: Steps, spec: Call) -> Call:
    """The spec, with inputs that a kernel can read while it writes to x."""
    name = "mask" if spec.probs is None else "probs"
    other = getattr(spec, name)
    if not spec.inplace or other is None:
        return spec
    made = steps.make(other.shape, other.dtype, apart_from, spec.x, other)
    # A copy is aligned, but the tensor itself need not be.
    safe: Any = Form(made.slot, other.shape, other.stride(), other.dtype, other.device, other.data_ptr())
    return spec._replace(**{name: safe})
