"""The ways out of the inner loop of plain_consumer.cuh, in calls with more tiles than SMs."""

import pytest
import torch

from sparsetile import BlockMask
from tests.ops.attention.oracle import check_forward, library_attention

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["hopper"], indirect=True)]

shapes = pytest.mark.parametrize(
    ("dim", "tokens", "block"), [(128, 700, None), (128, 700, 64), (64, 700, None), (64, 700, 64), (64, 1600, None)]
)


def problem(dim, tokens, block, device):
    heads = 2**15 // tokens
    q, k, v = torch.randn(3, 1, tokens, heads, dim, device=device).bfloat16()
    if not block:
        return q, k, v, {}
    keep = torch.rand(heads, -(-tokens // block), -(-tokens // block), device=device) < 0.5
    return q, k, v, {"block_mask": BlockMask.from_dense(keep, block)}


@shapes
@pytest.mark.parametrize("window", [(None, None), (300, 40)], ids=["whole", "window"])
def test_later_steps_raise_the_maxima_of_some_warps(backend, device, dim, tokens, block, window):
    q, k, v, options = problem(dim, tokens, block, device)
    q[..., 0] = torch.arange(tokens, device=device)[:, None] // 16 % 3 * 8
    k[..., 0] = torch.linspace(64, 0, tokens, device=device)[:, None]  # The walk goes down the keys.
    check_forward(*library_attention(q, k, v, window=window, **options), q, k, v, window=window, **options)


@shapes
def test_a_negative_nan_spoils_only_its_own_row(backend, device, dim, tokens, block):
    q, k, v, options = problem(dim, tokens, block, device)
    clean, clean_lse = library_attention(q, k, v, **options)
    q.view(torch.int16)[:, ::97, :, 3] = -1
    out, _ = library_attention(q, k, v, **options)
    spoiled = q.isnan().any(-1) & clean_lse.mT.isfinite()
    assert out[spoiled].isnan().all()
    torch.testing.assert_close(out[~spoiled], clean[~spoiled], rtol=0, atol=2**-6)
