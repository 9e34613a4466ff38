"""Where Block-Sparse-Attention's arguments and results differ from FlashAttention-2's."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetile.compat._attend import as_int
from sparsetile.compat._probabilities import shuffle_tiles

_LATER = ("softcap", "cache_leftpad", "block_table")
"""Arguments that FlashAttention-2 gained after this library copied its functions. They take no position here."""


def _padded_lse(lse: Tensor, cu_seqlens: Tensor, longest: int) -> Tensor:
    """`(H, tokens)` as `(B, H, longest)`. Rows past a sequence's end count as empty."""
    tokens = lse.shape[1]
    positions = cu_seqlens[:-1, None] + torch.arange(longest, device=lse.device)
    positions = positions.masked_fill(positions >= cu_seqlens[1:, None], tokens).clamp(0, tokens)
    return F.pad(lse, (0, 1), value=math.inf)[:, positions].transpose(0, 1).contiguous()


def convert_results(
    results: tuple[Tensor, Tensor, Tensor], cu_seqlens_q: Tensor | None, max_seqlen_q: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """FlashAttention-2's `(out, lse, S_dmask)`, with lse padded for each sequence and S_dmask shuffled."""
    out, lse, s_dmask = results
    if cu_seqlens_q is not None:
        lse = _padded_lse(lse, cu_seqlens_q, as_int("max_seqlen_q", max_seqlen_q))
    return out, lse, shuffle_tiles(s_dmask)


def early_version(function: Callable[..., Any]) -> Callable[..., Any]:
    """A FlashAttention-2 function as this library exports it, with the early positions and with results converted."""
    name, signature = function.__name__, inspect.signature(function)
    parameters = dict(signature.parameters)
    later = [parameters.pop(n).replace(kind=inspect.Parameter.KEYWORD_ONLY) for n in _LATER if n in parameters]
    positions = tuple(parameters)

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(positions):
            raise TypeError(f"{name}() takes at most {len(positions)} positional arguments, got {len(args)}")
        named = dict(zip(positions, args, strict=False))
        results = function(**named, **kwargs)
        named.update(kwargs)
        if not named.get("return_attn_probs"):
            return results
        cu_seqlens = named.get("cu_seqlens_q", named.get("cu_seqlens"))
        return convert_results(results, cu_seqlens, named.get("max_seqlen_q", named.get("max_seqlen")))

    call.__name__ = call.__qualname__ = name
    call.__module__, call.__doc__ = __package__, function.__doc__
    vars(call)["__signature__"] = signature.replace(parameters=[*parameters.values(), *later])
    return call
