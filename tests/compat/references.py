"""Attention from an explicit token mask, and the checks that the original libraries' scripts make."""

import math

import torch
import torch.nn.functional as F


def random(*shape, device, dtype=torch.float16):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def starts(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0).int()


def padded(tokens, lengths):
    """Packed tokens as `(B, longest, ...)`."""
    return torch.nn.utils.rnn.pad_sequence(list(tokens.split(list(lengths))), batch_first=True)


def distances(lengths_q, lengths_k, device):
    """How far each key lies past each query's diagonal, `(B, 1, Sq, Sk)`, and which pairs exist."""
    i, j = torch.arange(max(lengths_q), device=device)[:, None], torch.arange(max(lengths_k), device=device)
    sq, sk = (torch.tensor(lengths, device=device).view(-1, 1, 1, 1) for lengths in (lengths_q, lengths_k))
    return j - i - sk + sq, (i < sq) & (j < sk)


def product(equation, a, b):
    """Sums 16-bit operands in fp32 and rounds once, as a GPU does. A CPU's own fp16 product takes seconds."""
    if a.is_cpu and a.itemsize == 2:
        return torch.einsum(equation, a.float(), b.float()).to(a.dtype)
    return torch.einsum(equation, a, b)


def scores_of(q, k, seen, scale=None, softcap=0.0, bias=None):
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    scores = product("bihd,bjhd->bhij", q, k * (scale or q.shape[-1] ** -0.5))
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    return scores.masked_fill(~seen, -math.inf)


def reference(q, k, v, seen, kept=None, p=0.0, **score_options):
    """Padded `(B, S, H, D)` in and out, in the inputs' dtype."""
    empty = ~seen.any(-1, keepdim=True)
    weights = scores_of(q, k, seen, **score_options).masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    if kept is not None:
        weights = weights * kept / (1 - p)
    return product("bhij,bjhd->bihd", weights, v.repeat_interleave(q.shape[2] // v.shape[2], 2))


def check_like_the_originals(out, leaves, formula, backward=True):
    """At most twice the error of `formula` in the leaves' dtype, three times for gradients, with no absolute term."""
    exact_leaves = [x.detach().double().requires_grad_() for x in leaves]
    runs = [(out, leaves), (formula(*leaves), leaves), (formula(*exact_leaves), exact_leaves)]
    upstream = torch.randn_like(out)
    columns = [(y, *(torch.autograd.grad(y, xs, upstream.to(y.dtype)) if backward else ())) for y, xs in runs]
    for n, (ours, plain, exact) in enumerate(zip(*columns, strict=True)):
        assert ours.shape == exact.shape and ours.dtype == plain.dtype
        assert (ours - exact).abs().max() <= (3 if n else 2) * (plain - exact).abs().max(), f"result {n}"


def check_lse(lse, scores):
    """Both are padded. An empty row is +inf."""
    expected = scores.logsumexp(-1)
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse, expected.masked_fill(expected.isneginf(), math.inf).float(), atol=2e-3, rtol=1e-3)


def kept_by(s_dmask, scores, p):
    """Check a row-major S_dmask against the float64 scores, and return the dropout mask that it shows."""
    queries, keys = scores.shape[2:]
    margins = (0, -keys % 128, 0, -queries % 128)
    seen = scores > -math.inf
    expected = (scores - scores.amax(-1, keepdim=True)).exp().masked_fill(~seen, 0)
    torch.testing.assert_close(s_dmask.abs(), F.pad(expected, margins).to(s_dmask.dtype), atol=1e-5, rtol=1e-2)
    assert torch.equal(s_dmask != 0, F.pad(seen, margins))
    kept = s_dmask[..., :queries, :keys] >= 0
    assert abs((~kept).sum() / seen.sum() - p) < 4 * math.sqrt(p * (1 - p) / seen.sum())
    return kept


def unshuffle(s_dmask, tile):
    """Read Block-Sparse-Attention's S_dmask by working out where each stored entry belongs."""
    tile_rows, tile_columns = tile
    i, j = torch.meshgrid(*(torch.arange(n, device=s_dmask.device) for n in s_dmask.shape[2:]), indexing="ij")
    rest, digits = i % tile_rows * tile_columns + j % tile_columns, []
    for radix in (2, 2, 2, 4, 8, 4, tile_rows // 64):
        rest, digits = rest // radix, [*digits, rest % radix]
    element, row_half, column_half, pair, row, warp, row_group = digits
    rows = i - i % tile_rows + 64 * row_group + 16 * warp + 8 * row_half + row
    columns = j - j % tile_columns + 16 * rest + 8 * column_half + 2 * pair + element
    matrix = torch.full_like(s_dmask, math.nan)
    matrix[:, :, rows, columns] = s_dmask
    return matrix
