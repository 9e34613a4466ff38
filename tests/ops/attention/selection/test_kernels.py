"""The bands cover the mask within the workspace, and the kernels compile and fit the GPU."""

import pytest
import torch

import sparsetile
from sparsetile.ops.attention.selection.call import Call
from sparsetile.ops.attention.selection.portable import tiling
from tests.offline_triton import assert_fit, compile_in_subprocess
from tests.ops.attention.selection.scenes import both_methods

offline = pytest.mark.skipif(torch.cuda.is_available(), reason="covered by the run without a GPU")


def inputs(batch, tokens, device, dim=128):
    return [torch.empty(batch, tokens, heads, dim, dtype=torch.bfloat16, device=device) for heads in (32, 8)]


@both_methods
@pytest.mark.parametrize(
    ("batch", "tokens", "block", "causal"),
    [(1, 65536, 128, True), (1, 2**20, 128, True), (3, 50_001, 192, False), (2, 30_000, 16, True), (5000, 9, 64, True)],
)
@pytest.mark.parametrize("shared", [False, True])
def test_bands_cover_each_row_once_within_the_workspace(method, batch, tokens, block, causal, shared):
    options = 1, 1.0, method, causal, True, shared, False, block, block, 16, 1.0, 1.0, "bf16", ""
    call = Call(*inputs(batch, tokens, "meta"), *[None] * 7, tokens, tokens, *options)
    chosen, covered = tiling.choose_layout(call, 90, method != "pooled"), torch.zeros(batch * 32, call.mask_shape[2])
    for band in tiling.bands(call, chosen):
        covered.narrow(0, band.first_plane, band.planes).narrow(1, band.first_row, band.rows).add_(1)
        seen = min(tokens, (band.first_row + band.rows) * block) if causal else tokens
        assert band.key_tiles * chosen.tiling.step * call.groups[1] >= seen
        assert band.planes % call.sharing == 0
        assert chosen.values(band) <= tiling.workspace_values(call) <= max(2**23, call.q.nbytes // 16)
    assert (covered == 1).all()


def launch_kernels(methods, sizes):
    for method in methods:
        for batch, tokens, top_k in sizes:
            with sparsetile.use_backend("portable"):
                q, k = inputs(batch, tokens, "cpu")
                sparsetile.select_blocks(q, k, method=method, causal=True, top_k=top_k, top_p=1 / top_k)


def launch_with_every_option(method):
    (q, k), starts = inputs(1, 300, "cpu", dim=512), torch.tensor([0, 100, 300])
    packing = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": 200, "max_seqlen_k": 200}
    with sparsetile.use_backend("portable"):
        sparsetile.select_blocks(q[0], k[0], method=method, causal=True, lookahead=False, top_p=[0.5] * 32, **packing)
        packing["max_seqlen_k"] = 2**20  # That makes lists.
        more = {"share_heads": True, "return_scores": True}
        sparsetile.select_blocks(
            q[0], k[0], method=method, causal=True, lookahead=False, top_k=[8] * 8, **packing, **more
        )


@offline
def test_new_sizes_compile_nothing_on_hopper():
    """But for the second antidiagonal score kernel, which takes short groups."""
    sizes = [(1, 1, 1), (3, 1000, 16), (16, 4096, 7), (1, 65536, 77)]
    kernels = compile_in_subprocess(launch_kernels, 90, ["antidiagonal", "pooled"], sizes)
    assert_fit(kernels, 90)
    names = sorted({kernel["hash"]: kernel["name"] for kernel in kernels}.values())
    assert names == [f"sparsetile_{name}" for name in ["choose_blocks"] * 2 + ["pool_blocks"] + ["score_groups"] * 3]
    # Four stages of both operands: loads that Triton did not pipeline would take a quarter of this.
    assert max(kernel["shared"] for kernel in kernels) >= 4 * (128 + 256) * 64 * 2


@offline
def test_kernels_fit_the_smallest_shared_memory():
    assert_fit(compile_in_subprocess(launch_with_every_option, 89, "antidiagonal"), 89)


@offline
@pytest.mark.exhaustive
@both_methods
def test_every_option_compiles_for_hopper(method):
    assert_fit(compile_in_subprocess(launch_with_every_option, 90, method), 90)
