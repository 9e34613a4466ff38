"""The function behind the drop-in's forms of rotary embedding."""

import torch
from torch import Tensor

from sparsetile.ops.rotary.call import Call
from sparsetile.ops.rotary.operation import ROTARY, ROTARY_IN_PLACE, InPlace
from sparsetile.runtime import private
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.checks import is_plain


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    *,
    interleaved: bool = False,
    conjugate: bool = False,
    inplace: bool = False,
) -> Tensor:
    """Rotate x as `Call` describes, in at least fp32. Only x gets a gradient."""
    offsets, offset = (seqlen_offsets, 0) if isinstance(seqlen_offsets, Tensor) else (None, seqlen_offsets)
    cos, sin = (t.detach() if isinstance(t, Tensor) and t.requires_grad else t for t in (cos, sin))
    call = Call(x, cos, sin, offsets, cu_seqlens, offset, bool(interleaved), bool(conjugate), forced_backend())
    if not inplace:
        return ROTARY(call)[0]
    differentiated = isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()
    if not (differentiated or private.is_transformed() or private.in_forward_mode()):
        ROTARY_IN_PLACE(call)
        return x
    if is_plain(x) and private.autograd_allows_writing(x):
        return InPlace.apply(x, call)
    return x.copy_(ROTARY(call)[0])  # A registered operator that writes cannot be differentiated.
