import pytest
import torch

from sparsetile.compat.block_sparse_attn import bert_padding as early
from sparsetile.compat.flash_attn import bert_padding

MASK = [[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]]


@pytest.mark.parametrize(("module", "count"), [(early, 4), (bert_padding, 5)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_round_trip(device, module, count, dtype):
    x, mask = torch.randn(3, 4, 2, 5, device=device, requires_grad=True), torch.tensor(MASK, device=device).to(dtype)
    tokens, indices, starts, longest, *rest = results = module.unpad_input(x, mask)
    assert len(results) == count and torch.equal(tokens, x[mask.bool()])
    assert (indices.tolist(), starts.tolist(), starts.dtype) == ([0, 1, 9, 10, 11], [0, 2, 2, 5], torch.int32)
    assert type(longest) is int and longest == 3
    assert all(lengths.tolist() == [2, 0, 3] and lengths.dtype == torch.int32 for lengths in rest)
    restored = module.pad_input(tokens, indices, 3, 4)
    assert torch.equal(restored, x * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(restored, x, x.detach())[0], restored)
    assert torch.equal(module.index_first_axis(x.flatten(0, 1), indices), tokens)


def test_unused_slots_are_packed_but_not_counted_as_used():
    unused = torch.tensor([[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    tokens, _, starts, _, used = bert_padding.unpad_input(torch.arange(12).view(3, 4), torch.tensor(MASK), unused)
    assert (tokens.tolist(), starts.tolist(), used.tolist()) == ([0, 1, 2, 4, 9, 10, 11], [0, 3, 4, 7], [2, 0, 3])


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"attention_mask must have .* \(3, 5\)"):
        bert_padding.unpad_input(torch.zeros(3, 5, 2), torch.tensor(MASK))


def test_einops_functions_are_there_on_demand():
    einops = pytest.importorskip("einops")
    assert (bert_padding.rearrange, bert_padding.repeat) == (einops.rearrange, einops.repeat)
    assert not hasattr(bert_padding, "reduce")
