"""The attention processor for Wan's self-attention."""

from typing import Any

import torch
from torch import Tensor

import sparsetile
from sparsetile.integrations._precision import Precision
from sparsetile.integrations._setting import Tally

Layout = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
"""What a forward pass hands its layers in place of the rotary pair, so that checkpointing and offloading carry it too.

The cosines and sines in tile order, one for each pair of channels; that order and its inverse; the blocks that are kept
whatever selection finds, bool `(1, 1, blocks, blocks)`; and whether this step is sparse, bool `()`.
"""

EARLY_STEP = "the timestep is above dense_above"


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack(((even * cos - odd * sin).to(x.dtype), (odd * cos + even * sin).to(x.dtype)), -1).flatten(-2)


class WanProcessor:
    """Attends in tile order, and returns the tokens in the model's. It is dense unless `sparse`."""

    def __init__(
        self,
        sparse: bool,
        block_size: int,
        selection: dict[str, Any] | None,
        precision: str | None,
        device: torch.device,
    ) -> None:
        self.sparse, self.block_size, self.selection = sparse, block_size, selection
        self.tally = Tally((EARLY_STEP,), device)
        self.precision = Precision(precision, device)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Layout | None = None,
    ) -> Tensor:
        if encoder_hidden_states is not None or attention_mask is not None:
            raise ValueError("sparsetile's Wan processor does self-attention only, without an attention_mask")
        if rotary_emb is None or len(rotary_emb) != 6:
            raise ValueError("rotary_emb must come from the `rope` of the transformer that sparse_attention was given")
        cos, sin, order, inverse, always, is_sparse = rotary_emb
        x = hidden_states.index_select(1, order)
        q, k, v = attn.to_qkv(x).chunk(3, -1) if attn.fused_projections else (attn.to_q(x), attn.to_k(x), attn.to_v(x))
        q, k, v = (part.unflatten(-1, (attn.heads, -1)) for part in (attn.norm_q(q), attn.norm_k(k), v))
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        mask = self._mask(q, k, always, is_sparse) if self.sparse else None
        out = sparsetile.attention(q, k, v, **self.precision.apply(attn, q, k, v, {"block_mask": mask}))
        out = out.flatten(2).index_select(1, inverse)
        for layer in attn.to_out:
            out = layer(out)
        return out

    def _mask(self, q: Tensor, k: Tensor, keep: Tensor, is_sparse: Tensor) -> sparsetile.BlockMask:
        keep = keep | ~is_sparse
        if self.selection is not None:
            keep = keep | sparsetile.select_blocks(q, k, **self.selection).to_dense()
        kept = keep.sum()
        self.tally.add_sparse(kept, torch.full_like(kept, keep.numel()), is_sparse, EARLY_STEP)
        return sparsetile.BlockMask.from_dense(keep, self.block_size)
