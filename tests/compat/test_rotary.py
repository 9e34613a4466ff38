import pytest
import torch

from sparsetile.compat.flash_attn.layers.rotary import apply_rotary_emb
from tests.compat import references as ref


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [16, 24])
@pytest.mark.parametrize("offsets", [0, 4, (3, 0, 9)])
@pytest.mark.parametrize("packed", [False, True])
def test_rotation_and_its_gradient(device, interleaved, width, offsets, packed):
    lengths = (5, 0, 7) if packed else (7, 7, 7)
    firsts = offsets if isinstance(offsets, tuple) else (offsets,) * 3
    positions = torch.cat([first + torch.arange(n, device=device) for first, n in zip(firsts, lengths, strict=True)])
    positions = positions if packed else positions.view(3, 7)
    x, tables = ref.random(*positions.shape, 2, 24, device=device), ref.rotary_tables(16, width, device)
    offsets = torch.tensor(offsets, dtype=torch.int32, device=device) if isinstance(offsets, tuple) else offsets
    packing = (ref.starts(lengths, device), 7) if packed else ()
    runs = (
        apply_rotary_emb(x, *tables, interleaved, False, offsets, *packing),
        ref.rotated(x, *tables, positions, interleaved),
    )
    upstream = torch.randn_like(x)
    ours, expected = ((y, *torch.autograd.grad(y, x, upstream)) for y in runs)
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=2e-3)
    assert torch.equal(runs[0][..., width:], x[..., width:])


@pytest.mark.parametrize("kind", ["leaf", "computed", "constant"])
def test_in_place(device, kind):
    leaf, tables = ref.random(2, 5, 2, 24, device=device), ref.rotary_tables(5, 16, device)
    expected = apply_rotary_emb(leaf, *tables)
    x = {"leaf": leaf, "computed": leaf * 1, "constant": leaf.detach().clone()}[kind]
    out = apply_rotary_emb(x, *tables, inplace=True)
    assert torch.equal(out, expected) and torch.equal(x, expected) and (out is x or kind == "leaf")
    if kind != "constant":
        torch.testing.assert_close(*(torch.autograd.grad(y, leaf, expected.detach()) for y in (out, expected)))


@pytest.mark.parametrize(
    ("width", "keywords", "message"),
    [
        (8, {"seqlen_offsets": 3}, "positions 0 to 5, but the tokens are at 3 to 6"),
        (8, {"seqlen_offsets": torch.tensor([0, -1])}, "tokens are at -1 to 3"),
        (8, {"seqlen_offsets": torch.tensor([0])}, r"tensor of shape \(2,\)"),
        (8, {"cu_seqlens": torch.tensor([0, 2])}, "x must have shape"),
        (10, {}, "up to the head dim of 8"),
    ],
)
def test_bad_arguments(width, keywords, message):
    with pytest.raises(ValueError, match=message):
        apply_rotary_emb(torch.zeros(2, 4, 1, 8), *ref.rotary_tables(6, width, "cpu"), **keywords)
