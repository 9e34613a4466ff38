"""Rotary embedding as one kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsetile.compat._attend import as_int
from sparsetile.ops.rotary.api import rotary
from sparsetile.runtime import private
from sparsetile.runtime.checks import needs_gradient
from sparsetile.runtime.tensors import check_tensor


def _overwrite(name: str, x: Tensor, rotate: Callable[[Tensor], object]) -> Tensor:
    """Apply `rotate`, which works in place, to x.

    The original hides its writes from autograd, so programs also pass it leaves, and the views that `split`
    and `unbind` give. Their memory changes too, and the gradient flows through a returned copy.
    """
    check_tensor(name, x)
    base, compiling = x if x._base is None else x._base, torch.compiler.is_compiling()
    if not x.requires_grad or (not base.is_leaf if compiling else private.autograd_allows_writing(x)):
        rotate(x)
        return x
    # `data` has its own version counter, so that a view's siblings stay usable.
    memory = x.detach() if base is x or compiling else x.data
    if not needs_gradient(x):
        rotate(memory)
        return x
    result = x.clone()
    rotate(result)
    memory.copy_(result.detach())
    return result


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotate token `t` of each sequence at position `t + seqlen_offsets`, in fp32 arithmetic.

    x is `(B, S, H, D)`, or `(tokens, H, D)` with `cu_seqlens`; cos and sin are `(positions, rotary_dim / 2)`.
    Interleaved pairs are channels (0, 1), (2, 3) and so on; otherwise `d` pairs with `d + rotary_dim / 2`. Channels
    past `rotary_dim` pass through. `conjugate` rotates the other way. `max_seqlen` is not needed.
    """
    if not isinstance(seqlen_offsets, Tensor) or seqlen_offsets.dim() == 0:
        seqlen_offsets = as_int("seqlen_offsets", seqlen_offsets)

    def rotate(tensor: Tensor) -> Tensor:
        options = {"interleaved": bool(interleaved), "conjugate": bool(conjugate), "inplace": bool(inplace)}
        return rotary(tensor, cos, sin, seqlen_offsets, cu_seqlens, **options)

    return _overwrite("x", x, rotate) if inplace else rotate(x)
