"""Each of ring-flash-attn's six schemes on two ranks, forward and backward, against SDPA on whole sequences."""

import torch
import torch.nn.functional as F
from shared import assert_near, on_sparsetile, on_two_ranks

LENGTHS = (24, 40)


def whole(q, k, v, lengths):
    parts = zip(*(x.float().transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
    outs = [F.scaled_dot_product_attention(*part, is_causal=True, enable_gqa=True) for part in parts]
    return torch.cat(outs, 1).transpose(0, 1)


def check(rank, size):
    import ring_flash_attn as ring

    tokens, starts = torch.arange(sum(LENGTHS)), torch.tensor([0, *LENGTHS]).cumsum(0).int()

    def block(sequence):
        return sequence.chunk(size)[rank]

    def zigzag(sequence):
        return torch.cat([sequence.chunk(2 * size)[at] for at in (rank, -1 - rank)])

    def batched(function):
        return lambda *qkv: function(*(x[None] for x in qkv), causal=True)[0]

    def packed(function):
        return lambda *qkv: function(*qkv, starts // size, max(LENGTHS) // size, causal=True)

    def llama3(*qkv):
        *packing, key_slice = ring.llama3_flash_attn_prepare_cu_seqlens(starts, True, rank, size)
        return ring.llama3_flash_attn_varlen_func(*qkv, *packing, 1, key_slice, causal=True)

    sequences = tokens.split(LENGTHS)
    for attend, lengths, own in (
        (batched(ring.ring_flash_attn_func), len(tokens), block(tokens)),
        (batched(ring.zigzag_ring_flash_attn_func), len(tokens), zigzag(tokens)),
        (batched(ring.stripe_flash_attn_func), len(tokens), tokens[rank::size]),
        (packed(ring.ring_flash_attn_varlen_func), LENGTHS, torch.cat([*map(block, sequences)])),
        (packed(ring.zigzag_ring_flash_attn_varlen_func), LENGTHS, torch.cat([*map(zigzag, sequences)])),
        (llama3, LENGTHS, block(tokens)),
    ):
        qkv = [torch.randn(len(tokens), heads, 32, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)]
        local, upstream = [x.detach()[own].requires_grad_() for x in qkv], torch.randn_like(qkv[0])
        expected = whole(*qkv, lengths)
        expected = expected, *torch.autograd.grad(expected, qkv, upstream.float())
        with on_sparsetile("attention", "attention_backward"):
            out = attend(*local)
            assert_near((out, *torch.autograd.grad(out, local, upstream[own])), [x[own] for x in expected])


if __name__ == "__main__":
    on_two_ranks(check)
