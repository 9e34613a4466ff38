"""The drop-in's forms of rotary embedding. tests/ops/rotary tests the kernel."""

import pytest
import torch

import sparsetile
from sparsetile.compat.flash_attn.layers import rotary
from sparsetile.compat.flash_attn.ops.triton.rotary import apply_rotary
from tests.compat import references as ref
from tests.ops.rotary import oracle


def assert_same_with_gradient(out, expected, leaf):
    upstream = torch.randn_like(out)
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y, leaf, upstream)) for y in (out, expected)), atol=2e-3, rtol=2e-3
    )


def test_each_function_has_the_originals_order_of_arguments(device):
    x, tables = ref.random(12, 2, 24, device=device), oracle.tables(16, 16, device)
    starts, positions = ref.starts((5, 7), device), oracle.positions_of((5, 7), (4, 4), device, True)
    out = rotary.apply_rotary_emb(x, *tables, True, False, 4, starts, 7)
    assert_same_with_gradient(out, oracle.rotated(x, *tables, positions, True), x)
    back = apply_rotary(out, *tables, 4, starts, 7, True, False, True)
    torch.testing.assert_close(back, x, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_form_takes_rows_for_each_sequence(interleaved):
    x, (cos, sin) = torch.randn(2, 5, 3, 12), oracle.tables(9, 8, "cpu", torch.float32)
    for positions in (torch.arange(5), torch.randint(9, (2, 5))):
        out = rotary.apply_rotary_emb_torch(x, cos[positions], sin[positions], interleaved)
        torch.testing.assert_close(out, oracle.rotated(x, cos, sin, positions, interleaved))


@pytest.mark.parametrize("kind", ["leaf", "view of a leaf", "computed", "view", "unbound", "constant"])
def test_in_place(device, kind):
    leaf, tables = ref.random(2, 2, 5, 2, 24, device=device), oracle.tables(5, 16, device)
    if kind == "leaf":
        leaf = leaf[0].detach().requires_grad_()
    expected = rotary.apply_rotary_emb(leaf if kind == "leaf" else leaf[0], *tables)
    siblings = (leaf * 1).unbind()
    x = {"leaf": leaf, "view of a leaf": leaf[0], "computed": leaf[0] * 1, "view": (leaf * 1)[0]}
    x = (x | {"unbound": siblings[0], "constant": leaf[0].detach().clone()})[kind]
    out = rotary.apply_rotary_emb(x, *tables, inplace=True)
    assert torch.equal(out, expected) and torch.equal(x, expected)
    assert (out is x) == (kind in ("computed", "view", "constant"))
    if kind != "constant":
        assert_same_with_gradient(out + siblings[1].sum() * 0, expected, leaf)


def test_a_programs_own_autograd_function_may_rotate_in_place(device):
    """ModernBERT changes its input and its gradient like this, and tells autograd of neither."""

    class Rotate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, qkv):
            apply_rotary(qkv[:, :2].view(9, -1, 8), *tables, cu_seqlens=starts, max_seqlen=5, inplace=True)
            return qkv

        @staticmethod
        def backward(ctx, grad):
            grad = grad.clone()
            apply_rotary(grad[:, :2].view(9, -1, 8), *tables, cu_seqlens=starts, inplace=True, conjugate=True)
            return grad

    leaf, tables, starts = ref.random(9, 48, device=device), oracle.tables(5, 8, device), ref.starts((4, 5), device)
    qk = oracle.rotated(leaf.view(9, 6, 8)[:, :4], *tables, oracle.positions_of((4, 5), (0, 0), device, True), False)
    expected = torch.cat((qk, leaf.view(9, 6, 8)[:, 4:]), 1).view(9, 3, 2, 8)
    assert_same_with_gradient(Rotate.apply((leaf * 1).view(9, 3, 2, 8)), expected, leaf)


@pytest.mark.parametrize("own_tables", [False, True])
@pytest.mark.parametrize("layout", ["stacked", "heads first", "grouped"])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_stacked_q_and_k(device, layout, own_tables, is_leaf):
    leaf = ref.random(2, 5, *{"stacked": (3, 2), "heads first": (2, 3), "grouped": (6,)}[layout], 16, device=device)
    arrange = (lambda x: x.transpose(2, 3)) if layout == "heads first" else (lambda x: x)
    tables, heads_q = [oracle.tables(9, 8, device) for _ in "qk"], 4 if layout == "grouped" else 2
    q, k, v = arrange(leaf).reshape(2, 5, 6, 16).split((heads_q, *[3 - heads_q // 2] * 2), 2)
    positions = torch.arange(3, 8, device=device)
    q, k = oracle.rotated(q, *tables[0], positions, True), oracle.rotated(k, *tables[own_tables], positions, True)
    qkv = arrange(leaf if is_leaf else leaf * 1)
    expected = torch.cat((q, k, v), 2).view(qkv.shape)
    with sparsetile.trace() as calls:
        out = rotary.apply_rotary_emb_qkv_(
            qkv, *tables[0], *(tables[1] if own_tables else [None] * 2), True, 3, heads_q
        )
    assert len(calls) == (2 if own_tables or layout == "heads first" else 1) and torch.equal(qkv, out)
    assert_same_with_gradient(out, expected, leaf)


def exact_tables(length, dim, device, base=10000.0):
    angles = torch.arange(length, device=device)[:, None] * base ** (-torch.arange(0, dim, 2).double() / dim).to(device)
    return angles.cos(), angles.sin()


def test_the_module_grows_its_tables_and_saves_nothing(device):
    module = rotary.RotaryEmbedding(8, 500, device=device).to(torch.bfloat16)  # Late positions need fp32 frequencies.
    assert not module.state_dict()
    offsets = torch.tensor([2, 1000], device=device)
    with torch.inference_mode():
        module(torch.ones(1, 20, 3, 1, 8, device=device, dtype=torch.float16))
    for offset, max_seqlen in ((0, None), (900, None), (offsets, 1005), (offsets, None)):
        leaf = ref.random(2, 5, 4, 12, device=device)
        q, kv = (leaf * 1).split(2, 2)
        q, kv = module(q, kv.unsqueeze(3), offset, max_seqlen)
        positions = torch.arange(5, device=device) + (offset if isinstance(offset, int) else offset[:, None])
        expected = oracle.rotated(leaf[:, :, :3], *exact_tables(1005, 8, device, 500), positions, False)
        assert_same_with_gradient(torch.cat((q, kv[:, :, :, 0]), 2), torch.cat((expected, leaf[:, :, 3:]), 2), leaf)


def test_xpos_scores_depend_only_on_distance_while_the_tables_grow():
    module, qkv = rotary.RotaryEmbedding(8, scale_base=16), torch.randn(1, 12, 3, 1, 8)
    pieces = [module(piece, seqlen_offset=at) for piece, at in zip(qkv.clone().split(4, 1), (0, 4, 8), strict=True)]
    q, k, _ = torch.cat(pieces, 1)[0, :, :, 0].unbind(1)
    positions, (cos, sin) = torch.arange(12), exact_tables(12, 8, "cpu")
    decay = ((torch.arange(0, 8, 2) + 3.2) / 11.2) ** (positions[:, None] / 16)
    exact_q, exact_k = (
        oracle.rotated(qkv[0, :, at], cos * factor, sin * factor, positions, False)[:, 0]
        for at, factor in enumerate((decay, 1 / decay))
    )
    torch.testing.assert_close(q @ k.T, exact_q @ exact_k.T, atol=1e-4, rtol=1e-4)


def test_the_module_compiles_whole(device):
    module, leaf = rotary.RotaryEmbedding(8, device=device), ref.random(2, 5, 3, 2, 8, device=device)
    out = torch.compile(lambda x: module(x * 1), fullgraph=True, backend="aot_eager")(leaf)
    assert_same_with_gradient(out, module(leaf * 1), leaf)


def test_bad_arguments_change_nothing():
    x, tables = torch.ones(1, 4, 5, 8), oracle.tables(4, 8, "cpu")
    for call, message in (
        (lambda: rotary.apply_rotary_emb_qkv_(x, *tables), "with num_heads_q"),
        (lambda: rotary.apply_rotary_emb_qkv_(x, *tables, num_heads_q=2), "equal shares of qkv's 5 heads"),
        (lambda: rotary.apply_rotary_emb_qkv_(x, *tables, tables[0][:2], num_heads_q=3), "cos_k must have the shape"),
        (lambda: rotary.apply_rotary_emb_kv_(x, *tables), "kv must have shape"),
        (lambda: rotary.RotaryEmbedding(8)(x, None, torch.tensor([0]), None, 3), "needs max_seqlen"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert (x == 1).all()
