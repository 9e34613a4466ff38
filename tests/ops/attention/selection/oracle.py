"""Block selection as its definition reads, in float64, for one sequence and head at a time."""

import math

import torch

SLACK = 1e-4
"""The share of a row by which fp32 arithmetic may move a mass, or a sum of masses."""


def _cut(matrix, rows, columns):
    """`(R, C)` as `(ceil(R / rows), rows, ceil(C / columns), columns)`, filled up with zeros."""
    filled = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))
    return filled.view(-1, rows, filled.shape[1] // columns, columns)


def standing(length_q, length_k, causal, blocks):
    """Which blocks are visible, and which are always kept."""
    diagonal, keys = torch.arange(length_q)[:, None] + length_k - length_q, torch.arange(length_k)
    seen = (keys <= diagonal) | (not causal)
    always = seen & ((keys == diagonal) | (keys == 0)) & causal
    return _cut(seen, *blocks).any((1, 3)), _cut(always, *blocks).any((1, 3))


def _key_groups(k, method, size):
    """Each group's mean, or its keys, filled up with the mean of the sequence's last 128."""
    groups, filler = k.double().split(size), k[-128:].double().mean(0).to(k.dtype).double()
    if method == "pooled":
        return torch.stack([group.mean(0) for group in groups]), torch.tensor([len(group) / size for group in groups])
    filled = [torch.cat([group, filler.expand(size - len(group), -1)]) for group in groups]
    return torch.stack(filled).flatten(1), torch.ones(len(groups))


def masses(q, k, method, causal, lookahead, blocks, stride, scale):
    """`(rows, cols)`, from one group of queries at a time."""
    size_q, size_k = blocks if method == "pooled" else (stride, stride)
    keys, shares = _key_groups(k, method, size_k)
    deciding_key = torch.arange(len(keys)) * size_k + (0 if lookahead else size_k - 1)
    rows = torch.zeros(math.ceil(len(q) / blocks[0]), len(keys), dtype=torch.float64)
    for row in range(len(rows)):
        begin = row * blocks[0] - (0 if lookahead else blocks[0] - 1)
        for first in range(begin, begin + blocks[0], size_q):
            members = [i for i in range(first, first + size_q) if 0 <= i < len(q)]
            if not members:
                continue
            if method == "pooled":
                query = q[members].double().mean(0)
            else:
                slots = [members[slot * len(members) // stride] for slot in reversed(range(stride))]
                query = q[slots].double().flatten() / stride
            visible = (deciding_key <= members[-1] + len(k) - len(q)) | (not causal)
            rows[row, visible] += (scale * keys @ query + shares.log())[visible].softmax(0)
    return _cut(rows, 1, blocks[1] // size_k).sum((1, 3))


def choose(mass, visible, always, top_p, top_k):
    """The kept columns of one row, from lists."""
    kept = [column for column, flag in enumerate(always) if flag]
    others = [column for column, flag in enumerate(visible) if flag and not always[column]]
    held, total = sum(mass[column] for column in kept), sum(mass)
    for column in sorted(others, key=lambda column: (-mass[column], column)):
        if len(kept) >= top_k or (top_p < 1 and held >= top_p * total):
            break
        kept.append(column)
        held += mass[column]
    return set(kept)


def _check_row(kept, mass, visible, always, top_p, top_k, slack):
    """The row is the exact choice, or differs from it only where rounding can tip the balance."""
    if kept == choose(mass, visible, always, top_p, top_k):
        return
    assert slack, f"kept {sorted(kept)}, not {sorted(choose(mass, visible, always, top_p, top_k))}"
    margin = slack if top_p < 1 else 0
    fewest, most = (len(choose(mass, visible, always, top_p + by, top_k)) for by in (-margin, margin))
    assert fewest <= len(kept) <= most, f"kept {len(kept)} blocks, not {fewest} to {most}"
    assert all(visible[column] for column in kept) and all(column in kept for column, f in enumerate(always) if f)
    lightest = min((mass[column] for column in kept if not always[column]), default=math.inf)
    passed_over = max((mass[column] for column, f in enumerate(visible) if f and column not in kept), default=0)
    assert passed_over <= lightest * (1 + slack) + 1e-30, f"kept a mass of {lightest} but not one of {passed_over}"


def check_sequence(
    keep, q, k, *, method="antidiagonal", top_p=None, top_k=None, causal=False, block_size=128, stride=16, scale=None,
    lookahead=True, share_heads=False, scores=None, slack=SLACK,
):  # fmt: skip
    """Asserts that `keep (H, rows, cols)` is right for q `(Sq, H, D)` and k `(Sk, Hkv, D)`, and False beyond them."""
    keep, q, k = keep.cpu(), q.detach().cpu(), k.detach().cpu()
    blocks = (block_size, block_size) if isinstance(block_size, int) else block_size
    (length_q, heads, dim), length_k = q.shape, k.shape[0]
    rows, columns = math.ceil(length_q / blocks[0]), math.ceil(length_k / blocks[1])
    for result in (keep, keep if scores is None else scores):
        assert not result[:, rows:].any() and not result[:, :, columns:].any()
    if not rows or not columns:
        return
    if top_p is None:
        top_p = 0.9 if top_k is None else 1.0
    assert len(keep) == (k.shape[1] if share_heads else heads)
    shares, caps = (
        torch.as_tensor(math.inf if limit is None else limit, dtype=torch.float64).expand(len(keep)).tolist()
        for limit in (top_p, top_k)
    )
    visible, always = standing(length_q, length_k, causal, blocks)
    rule = method, causal, lookahead, blocks, stride, dim**-0.5 if scale is None else scale
    for head, members in enumerate(torch.arange(heads).view(len(keep), -1).tolist()):
        mass = sum(masses(q[:, member], k[:, member // (heads // k.shape[1])], *rule) for member in members)
        if scores is not None:
            expected = torch.nn.functional.normalize(mass, 1, 1) * visible
            torch.testing.assert_close(scores[head, :rows, :columns].cpu().double(), expected, atol=1e-30, rtol=slack)
        for row in range(rows):
            kept = set(keep[head, row].nonzero()[:, 0].tolist())
            lists = mass[row].tolist(), visible[row].tolist(), always[row].tolist()
            cap = caps[head]
            if causal and not lookahead and visible[row].any():  # The diagonal of a whole row counts.
                cap -= math.ceil(((row + 1) * blocks[0] + length_k - length_q) / blocks[1]) - int(visible[row].sum())
            try:
                _check_row(kept, *lists, shares[head], cap, slack)
            except AssertionError as error:
                raise AssertionError(f"head {head}, row {row}: {error}") from None
