"""How calls behave on a GPU: graphs, waiting, memory, and sizes that are too large for the interpreter."""

import pytest
import torch

from sparsetile import select_blocks
from tests.ops.attention.selection import oracle
from tests.ops.attention.selection.scenes import both_methods, check, draw, draw_packed
from tests.ops.attention.suite.problems import capture
from tests.poison import poison_free_memory

pytestmark = pytest.mark.gpu


@both_methods
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_many_tiles(backend, device, method, causal, shared):
    q, k = draw(device, 4500, 8800, heads=(4, 2), dim=128, dtype=torch.bfloat16)
    check(q, k, method=method, causal=causal, top_p=0.7, share_heads=shared, return_scores=shared)


@both_methods
def test_graph_replays_read_new_inputs_and_lengths(backend, device, method):
    q, k, packing = draw_packed(device, [450, 33], [70, 530], heads=(2, 1))
    packing |= {"max_seqlen_q": 483, "max_seqlen_k": 600}
    options = {"method": method, "causal": True, "block_size": 32, "top_p": [0.5, 0.9]}
    graph, mask = capture(lambda: select_blocks(q, k, **packing, **options))
    for split in (40, 449):
        q.normal_(std=3)
        packing["cu_seqlens_q"][1], packing["cu_seqlens_k"][1] = split, split + 70
        graph.replay()
        check(q, k, packing, select=lambda *tensors, **keywords: mask, **options)


@both_methods
@pytest.mark.parametrize("keys", [530, 17_000], ids=["bytes", "lists"])
def test_never_waits_for_the_gpu(backend, device, method, keys):
    q, k, packing = draw_packed(device, [450, 33], [70, keys], heads=(2, 1))
    options = {"method": method, "causal": True, "block_size": 32, "top_p": [0.5, 0.9], "top_k": [9, 4], **packing}
    expected = select_blocks(q, k, **options).keep
    torch.cuda.set_sync_debug_mode("error")
    try:
        keep = select_blocks(q, k, **options).keep
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(keep, expected)


@both_methods
def test_many_short_sequences(device, method):
    q, k, packing = draw_packed(device, [2] * 70_000, [2] * 70_000)
    keep = select_blocks(q, k, **packing, method=method).to_dense()
    assert keep.shape == (70_000, 1, 1, 1) and keep.all()


@pytest.mark.large
@both_methods
def test_65536_tokens_repeat_and_stay_within_their_workspace(device, method):
    q, k = (torch.randn(1, 65536, heads, 128, dtype=torch.bfloat16, device=device) for heads in (32, 8))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    keep = select_blocks(q, k, method=method, causal=True).keep
    workspace = 4 * keep.numel() if method == "pooled" else q.nbytes // 4
    assert torch.cuda.max_memory_allocated() - before <= keep.nbytes + workspace + 2**21  # The allocator rounds up.
    for _ in range(20):
        poison_free_memory(device)
        assert torch.equal(select_blocks(q, k, method=method, causal=True).keep, keep)
    oracle.check_sequence(keep[0, -1:, -2:], q[0, -256:, -1:], k[0, :, -1:], method=method, causal=True)


@pytest.mark.large
@both_methods
def test_a_million_tokens(device, method):
    """q has 2**32 values, and the mask 2**31."""
    q, k = (torch.randn(1, 2**20, heads, 128, dtype=torch.bfloat16, device=device) for heads in (32, 8))
    keep = select_blocks(q, k, method=method, causal=True).keep
    oracle.check_sequence(keep[0, -1:, -1:], q[0, -128:, -1:], k[0, :, -1:], method=method, causal=True)
