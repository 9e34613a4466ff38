"""The public functions. docs/guides/softmax.md describes them."""

from torch import Tensor

from sparsetile.ops.softmax import operators
from sparsetile.ops.softmax.arguments import backward_call, check_flag, forward_call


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
    call = forward_call(x, scale, mask, key_mask, causal, causal_offset)
    return operators.apply(call, check_flag("inplace", inplace))


def softmax_backward(grad: Tensor, probs: Tensor, *, scale: float = 1.0, inplace: bool = False) -> Tensor:
    """The gradient of `softmax` for x: `scale * probs * (grad - sum(grad * probs))`, summed over the last dimension.

    Args:
        grad: The gradient for `probs`. Where `probs` is zero it may hold anything, NaN too.
        probs: What `softmax` returned.
        scale: What `softmax` was given.
        inplace: Write the result into grad, and return grad.
    """
    return operators.apply(backward_call(grad, probs, scale), check_flag("inplace", inplace))


def backend_of(x: Tensor, *, mask: Tensor | None = None, key_mask: Tensor | None = None) -> str:
    """The name of the back end that would run `softmax`."""
    return operators.backend_name(forward_call(x, 1.0, mask, key_mask, False, None))
