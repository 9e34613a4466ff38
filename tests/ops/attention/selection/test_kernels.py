"""The bands cover the mask within the workspace, and the kernels compile and fit the card."""

import pytest
import torch

from sparsetile.ops.attention.selection import portable
from sparsetile.ops.attention.selection.api import make_call
from sparsetile.ops.attention.selection.portable import plan
from tests.offline_triton import assert_fit, compile_in_subprocess
from tests.ops.attention.selection.scenes import both_methods

offline = pytest.mark.skipif(torch.cuda.is_available(), reason="covered by the run without a GPU")


def call_of(batch, tokens, device, **options):
    q, k = (torch.empty(batch, tokens, heads, 128, dtype=torch.bfloat16, device=device) for heads in (32, 8))
    return make_call(q, k, **options)


@both_methods
@pytest.mark.parametrize(
    ("batch", "tokens", "block", "causal"),
    [(1, 65536, 128, True), (1, 2**20, 128, True), (3, 50_001, 192, False), (2, 30_000, 16, True), (5000, 9, 64, True)],
)
def test_bands_cover_each_row_once_within_the_workspace(method, batch, tokens, block, causal):
    call = call_of(batch, tokens, "meta", method=method, block_size=block, causal=causal)
    chosen, covered = plan.make_plan(call, 90, method != "pooled"), torch.zeros(batch * 32, call.mask_shape[2])
    for band in plan.bands(call, chosen):
        covered.narrow(0, band.first_plane, band.planes).narrow(1, band.first_row, band.rows).add_(1)
        seen = min(tokens, (band.first_row + band.rows) * block) if causal else tokens
        assert band.key_tiles * chosen.tiling.step * call.groups[1] >= seen
        assert chosen.values(band) <= plan.WORKSPACE_VALUES[method]
    assert (covered == 1).all()


def launch_kernels(methods, sizes):
    for method in methods:
        for batch, tokens, top_k in sizes:
            call = call_of(batch, tokens, "cpu", method=method, causal=True, top_k=top_k, top_p=1 / top_k)
            portable.select(call, torch.empty(call.mask_shape, dtype=torch.bool))


@offline
def test_new_sizes_compile_nothing_on_hopper():
    sizes = [(1, 1, 1), (3, 1000, 16), (16, 4096, 7), (1, 65536, 77)]
    kernels = compile_in_subprocess(launch_kernels, 90, ["antidiagonal", "pooled"], sizes)
    assert_fit(kernels, 90)
    names = sorted({kernel["hash"]: kernel["name"] for kernel in kernels}.values())
    assert names == ["choose_blocks"] * 2 + ["pool_blocks"] + ["score_groups"] * 2
    # Four stages of both operands: loads that Triton did not pipeline would take a quarter of this.
    assert max(kernel["shared"] for kernel in kernels) >= 4 * (128 + 256) * 64 * 2


@offline
def test_kernels_fit_the_smallest_shared_memory():
    assert_fit(compile_in_subprocess(launch_kernels, 89, ["antidiagonal"], [(1, 4096, 7)]), 89)
