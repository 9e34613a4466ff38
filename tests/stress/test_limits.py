"""One step past each stated limit is refused by name, before any work. The tensors are expanded from one element."""

import pytest
import torch

import sparsetile as st
from sparsetile import BlockMask
from tests.stress.guards import replacing_allocators

TOKENS, SIDE = 2**29, 2**30


class Huge:
    def __init__(self, device):
        self.device = device
        self.q, self.weight, self.starts = self(1, 16, 1, 8), st.compress_2_4(self(8, 8)), self.ints(2)

    def __call__(self, *shape, dtype=torch.float16):
        return torch.zeros((), dtype=dtype, device=self.device).expand(shape)

    def ints(self, *shape):
        return self(*shape, dtype=torch.int32)

    def select_packed(self, longest):
        packing = {"cu_seqlens_q": self.starts, "cu_seqlens_k": self.starts, "max_seqlen_q": 16}
        return st.select_blocks(self.q[0], self.q[0], max_seqlen_k=longest, **packing)


def streaming(queries, keys):
    return BlockMask.streaming(queries, keys, sink_blocks=1, local_blocks=1, device="meta")


def softmax_in_triton(x):
    with st.use_backend("portable"):
        return st.softmax(x)


REFUSALS = {
    "q's head dim must be from 1 to 512": lambda z: st.attention(*[z(1, 16, 1, 513)] * 3),
    "v's head dim must be from 1 to 512": lambda z: st.attention(z.q, z.q, z(1, 16, 1, 513)),
    f"q may have at most {TOKENS} tokens": lambda z: st.attention(z(1, TOKENS + 1, 1, 8), z.q, z.q),
    f"k may have at most {TOKENS} tokens": lambda z: st.attention_varlen(
        z.q[0], *[z(TOKENS + 1, 1, 8)] * 2, z.starts, z.starts, 1, 1
    ),
    f"k_cache may hold at most {TOKENS}": lambda z: st.attention_with_cache(
        z.q, z.q, z.q, z.ints(1), block_table=z.ints(1, TOKENS // 16 + 1)
    ),
    f"block_size may be at most {TOKENS}": lambda z: BlockMask.from_dense(z(1, 1, dtype=torch.bool), TOKENS + 64),
    f"seqlen_q may be at most {TOKENS}": lambda z: streaming(TOKENS + 1, 16),
    f"seqlen_k may be at most {TOKENS}": lambda z: streaming(16, TOKENS + 1),
    f"key_blocks may be at most {TOKENS // 16}": lambda z: BlockMask.from_indices(
        z.ints(1, 1), key_blocks=TOKENS // 16 + 1
    ),
    f"max_seqlen_k may be at most {TOKENS}": lambda z: z.select_packed(TOKENS + 1),
    "block_size may be at most 16384": lambda z: st.select_blocks(z.q, z.q, block_size=(128, 16384 + 64)),
    r"more than 2\*\*30 rows": lambda z: softmax_in_triton(z(SIDE + 1, 1)),
    r"more than 2\*\*30 rows or columns": lambda z: softmax_in_triton(z(SIDE + 1)),
    f"topk_ids may have at most {SIDE}": lambda z: st.moe_smoothquant(z(1, 8), z(2, 8).float(), z.ints(1, SIDE + 1)),
    r"weight may have at most 2\*\*30": lambda z: st.compress_2_4(z(4, SIDE + 1)),
    r"x may hold at most 2\*\*30": lambda z: st.sparse_linear(z(SIDE + 1, 8), z.weight),
    r"b may hold at most 2\*\*30": lambda z: st.sparse_matmul(z.weight, z(8, SIDE + 1)),
    "alpha must be finite in float32": lambda z: st.sparse_matmul(z.weight, z(8, 8), alpha=1e39),
    "beta must be finite in float32": lambda z: st.sparse_matmul(z.weight, z(8, 8), c=z(8, 8), beta=10**400),
    f"in_features may be at most {SIDE}": lambda z: st.SparseLinear(SIDE + 1, 4),
    f"out_features may be at most {SIDE}": lambda z: st.SparseLinear(4, SIDE + 1),
    "in_features must be at least 0": lambda z: st.SparseLinear(-1, 4),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_comes_before_any_allocation(device, message):
    if "rows" in message:
        pytest.importorskip("triton")
    huge = Huge(device)
    with (
        replacing_allocators(lambda _: lambda *_, **__: pytest.fail("allocated")),
        pytest.raises(ValueError, match=message),
    ):
        REFUSALS[message](huge)


def test_the_limits_themselves_are_accepted(device):
    z = Huge(device)
    mask, ones = BlockMask.from_dense(~z(1, 1, dtype=torch.bool), TOKENS), z(1, 16, 1, 256) + 1
    torch.testing.assert_close(st.attention(ones, ones, ones, block_mask=mask), ones)
    assert streaming(TOKENS, TOKENS).shape[2:] == (TOKENS // 128,) * 2
    assert st.select_blocks(z.q, z.q, block_size=16384).keep.all()
    assert st.SparseLinear(4, SIDE, device="meta").weight.shape == (SIDE, 4)
