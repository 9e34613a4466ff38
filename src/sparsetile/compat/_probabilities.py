"""S_dmask, the originals' debugging aid: unnormalised probabilities whose signs show what dropout did.

The kernels never store probabilities, so these are computed again here, a sequence at a time, in plain PyTorch.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sparsetile import BlockMask, dropout_mask
from sparsetile.ops.attention.call import SINKS_ONLY
from sparsetile.ops.attention.mask_parts import of_sequence

TILE = (128, 64)
"""Rows and columns of the tiles in which Block-Sparse-Attention's S_dmask is shuffled."""

ROUNDING = 128
"""The originals round lengths up to a multiple of this in the arrays that they return."""

_LEAST = 2.0**-24  # The smallest fp16 number. Scripts read the mask as `S_dmask >= 0`, so no weight may round to 0.


def _sequence(x: Tensor, cu_seqlens: Tensor | None, b: int, longest: int) -> tuple[Tensor, Tensor | int]:
    """Sequence `b` as `(H, longest, D)` in at least fp32, and its length. Tokens past the length are arbitrary."""
    length: Tensor | int = longest
    if cu_seqlens is None:
        tokens = x[b]
    else:
        positions = cu_seqlens[b] + torch.arange(longest, device=x.device)
        tokens, length = x[positions.clamp(0, x.shape[0] - 1)], cu_seqlens[b + 1] - cu_seqlens[b]
    return tokens.transpose(0, 1).to(torch.promote_types(x.dtype, torch.float32)), length


def _scores(q: Tensor, k: Tensor, ahead: Tensor, b: int, options: dict[str, Any]) -> Tensor:
    """`ahead (Sq, Sk)` is each key's distance past the query's diagonal."""
    scale, softcap, slopes = options["scale"], options.get("softcap"), options.get("alibi_slopes")
    # In float64, which neither autocast nor TF32 rounds.
    scores = (q.double() @ k.double().repeat_interleave(q.shape[0] // k.shape[0], 0).mT).to(q.dtype)
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        slopes = slopes if slopes.dim() == 1 else slopes[b % slopes.shape[0]]
        scores = scores - slopes[:, None, None] * ahead.abs()
    return scores


def _visible(ahead: Tensor, b: int, options: dict[str, Any]) -> Tensor:
    j = torch.arange(ahead.shape[1], device=ahead.device)
    left, right = options.get("window") or (-1, -1)
    right = 0 if options["causal"] else right
    visible = ahead <= right if right >= 0 else torch.ones_like(ahead, dtype=torch.bool)
    if isinstance(left, Tensor):
        left, sinks = left[:, None, None], options["sink_tokens"][:, None, None]
        local = (left != SINKS_ONLY) & ((left < 0) | (-ahead <= left))
        visible = visible & (local | (j < sinks))
    elif left >= 0:
        visible = visible & (-ahead <= left)
    if (mask := options.get("block_mask")) is not None:
        visible = visible & BlockMask.of(of_sequence(mask.parts, b)).to_tokens(*ahead.shape)[0]
    return visible


def signed_probabilities(
    q: Tensor, k: Tensor, packing: tuple[Tensor, Tensor, int, int] | None, seed_offset: Tensor, options: dict[str, Any]
) -> Tensor:
    """`exp(s - row maximum)`, 0 where hidden and negative where dropped, as `(B, H, Sq, Sk)` rounded up to 128."""
    cu_q, cu_k, queries, keys = packing or (None, None, q.shape[1], k.shape[1])
    batch, heads = q.shape[0] if cu_q is None else cu_q.shape[0] - 1, q.shape[-2]
    result = q.new_zeros(batch, heads, *((n + ROUNDING - 1) // ROUNDING * ROUNDING for n in (queries, keys)))
    if 0 in (q.numel(), k.numel(), queries, keys):
        return result
    kept = dropout_mask(seed_offset, (batch, heads, queries, keys), options["dropout"])
    i, j = torch.arange(queries, device=q.device)[:, None], torch.arange(keys, device=q.device)
    for b in range(batch):
        (q_b, length_q), (k_b, length_k) = _sequence(q, cu_q, b, queries), _sequence(k, cu_k, b, keys)
        ahead = j - (i + length_k - length_q)
        visible = _visible(ahead, b, options) & (i < length_q) & (j < length_k)
        scores = _scores(q_b, k_b, ahead, b, options).masked_fill(~visible, -math.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp().clamp_min(_LEAST)
        result[b, :, :queries, :keys] = torch.where(kept[b], weights, -weights).masked_fill(~visible, 0)
    return result


def shuffle_tiles(matrix: Tensor) -> Tensor:
    """Reorder each tile's rectangle as the registers of four warps hold it. An empty S_dmask passes through."""
    if matrix.numel() == 0:
        return matrix
    batch, heads, rows, columns = matrix.shape
    tile_rows, tile_columns = TILE
    down, across = rows // tile_rows, columns // tile_columns
    # 2 to 5: the row's group, warp, half and row. 7 to 10: the column's group, half, pair and element.
    digits = matrix.view(batch * heads, down, tile_rows // 64, 4, 2, 8, across, tile_columns // 16, 2, 4, 2)
    tiles = digits.permute(0, 1, 6, 7, 2, 3, 5, 9, 8, 4, 10).reshape(-1, down, across, tile_rows, tile_columns)
    return tiles.transpose(2, 3).reshape(matrix.shape)
