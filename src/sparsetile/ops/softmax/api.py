"""The public functions. docs/softmax.md describes them."""

import torch
from torch import Tensor

from sparsetile.ops.softmax import operators
from sparsetile.ops.softmax.call import Call
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.scalars import check_finite, check_int

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MASKS = (torch.bool, *_FLOATS)


def softmax(
    x: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    inplace: bool = False,
) -> Tensor:
    """The softmax of `scale * x + mask` over the last dimension, computed in fp32 and returned in x's dtype.

    A row with nothing visible gives zeros. Entries hidden by `causal` or a bool mask may hold anything, NaN too.

    Args:
        x: `(..., Sq, Sk)` or `(Sk,)`, of any width.
        scale: Multiplies x, but not the mask.
        mask: Broadcasts to x. A float mask is added; a bool mask keeps where it is True.
        key_mask: `(B, Sk)`: a mask for each entry of x's first dimension, in place of `mask`.
        causal: Row `i` keeps the columns `j <= i + causal_offset`.
        causal_offset: By default `Sk - Sq`, which puts the last query on the last key. 0 puts the first on the first.
        inplace: Write the result into x, and return x.
    """
    call = _forward_call(x, scale, mask, key_mask, causal, causal_offset)
    return operators.apply(call, _check_flag("inplace", inplace))


def softmax_backward(grad: Tensor, probs: Tensor, *, scale: float = 1.0, inplace: bool = False) -> Tensor:
    """The gradient of `softmax` for x: `scale * probs * (grad - sum(grad * probs))`, summed over the last dimension.

    Args:
        grad: The gradient for `probs`. Where `probs` is zero it may hold anything, NaN too.
        probs: What `softmax` returned.
        scale: What `softmax` was given.
        inplace: Write the result into grad, and return grad.
    """
    return operators.apply(_backward_call(grad, probs, scale), _check_flag("inplace", inplace))


def backend_of(x: Tensor, *, mask: Tensor | None = None, key_mask: Tensor | None = None) -> str:
    """The name of the back end that would run `softmax`."""
    return operators.backend_name(_forward_call(x, 1.0, mask, key_mask, False, None))


def _forward_call(
    x: Tensor, scale: float, mask: Tensor | None, key_mask: Tensor | None, causal: bool, causal_offset: int | None
) -> Call:
    _check_rows("x", x)
    if key_mask is not None:
        if mask is not None:
            raise ValueError("give mask or key_mask, not both; to use both, combine them into one mask")
        mask = _key_mask_as_mask(key_mask, x)
    elif mask is not None:
        _check_mask(mask, x)
    offset = _diagonal(x, _check_flag("causal", causal), causal_offset)
    return Call(x, None, mask, check_finite("scale", scale), offset, forced_backend())


def _backward_call(grad: Tensor, probs: Tensor, scale: float) -> Call:
    _check_rows("grad", grad)
    _check_tensor("probs", probs, (grad.dtype,), grad.device)
    if probs.shape != grad.shape:
        raise ValueError(f"probs must have grad's shape {tuple(grad.shape)}, got {tuple(probs.shape)}")
    return Call(grad, probs, None, check_finite("scale", scale), None, forced_backend())


def _check_flag(name: str, value: bool) -> bool:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return value


def _check_tensor(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join([str(dtype) for dtype in dtypes])}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")


def _check_rows(name: str, tensor: Tensor) -> None:
    _check_tensor(name, tensor, _FLOATS, None)
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def _check_mask(mask: Tensor, x: Tensor) -> None:
    _check_tensor("mask", mask, _MASKS, x.device)
    pairs = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.dim() > x.dim() or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(f"mask must broadcast to x's shape {tuple(x.shape)}, got {tuple(mask.shape)}")


def _key_mask_as_mask(key_mask: Tensor, x: Tensor) -> Tensor:
    _check_tensor("key_mask", key_mask, _MASKS, x.device)
    if x.dim() < 2:
        raise ValueError(f"key_mask needs an x of shape (B, ..., Sk), got {tuple(x.shape)}; use mask")
    batch, width = x.shape[0], x.shape[-1]
    if key_mask.dim() != 2 or key_mask.shape[1] != width or (key_mask.shape[0] != batch and key_mask.shape[0] != 1):
        raise ValueError(f"key_mask must have shape (B, Sk) = {(batch, width)}, got {tuple(key_mask.shape)}")
    return key_mask.view(key_mask.shape[0], *(1,) * (x.dim() - 2), width)


def _diagonal(x: Tensor, causal: bool, offset: int | None) -> int | None:
    if not causal:
        if offset is not None:
            raise ValueError("causal_offset needs causal=True")
        return None
    queries, width = x.shape[-2] if x.dim() > 1 else 1, x.shape[-1]
    return width - queries if offset is None else max(-queries, min(check_int("causal_offset", offset), width))
