"""The public functions. docs/guides/softmax.md describes them."""

from torch import Tensor

from sparsetile.ops.softmax import operation
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.scalars import check_flag
from sparsetile.runtime.tensors import check_tensor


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
    if key_mask is not None and mask is not None:
        raise ValueError("give mask or key_mask, not both; to use both, combine them into one mask")
    by_key = key_mask is not None
    # A plain tuple of `Call`'s fields is quicker to make, and a call this small notices that.
    call = x, None, key_mask if by_key else mask, by_key, scale, causal, causal_offset, False, forced_backend()
    if inplace is not False and check_flag("inplace", inplace):
        return operation.in_place(call)
    return operation.FORWARD(call)[0]


def softmax_backward(grad: Tensor, probs: Tensor, *, scale: float = 1.0, inplace: bool = False) -> Tensor:
    """The gradient of `softmax` for x: `scale * probs * (grad - sum(grad * probs))`, summed over the last dimension.

    Args:
        grad: The gradient for `probs`. Where `probs` is zero it may hold anything, NaN too.
        probs: What `softmax` returned.
        scale: What `softmax` was given.
        inplace: Write the result into grad, and return grad.
    """
    if probs is None:
        check_tensor("probs", probs)
    call = grad, probs, None, False, scale, False, None, False, forced_backend()
    return operation.in_place(call) if check_flag("inplace", inplace) else operation.BACKWARD(call)[0]
