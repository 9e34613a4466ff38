"""The naive formulas, and the rule by which a result is compared with them."""

import torch


def forward(x, dtype=torch.float64, *, scale=1.0, mask=None, key_mask=None, causal=False, causal_offset=None):
    scores = x.to(dtype) * scale
    if key_mask is not None:
        mask = key_mask.reshape(len(key_mask), *[1] * (x.dim() - 2), x.shape[-1])
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(dtype)
    if causal:
        queries, keys = (1, *x.shape)[-2:]
        diagonal = keys - queries if causal_offset is None else causal_offset
        i, j = torch.arange(queries, device=x.device)[:, None], torch.arange(keys, device=x.device)
        scores = scores.masked_fill((j > i + diagonal).reshape(x.shape[-2:]), -torch.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def backward(grad, probs, scale=1.0):
    grad, probs = grad.double().masked_fill(probs == 0, 0), probs.double()
    return scale * probs * (grad - (grad * probs).sum(-1, keepdim=True))


def _assert_within(got, want, slack):
    """Every element is within one rounding step, plus `slack` for the fp32 arithmetic before it."""
    info = torch.finfo(got.dtype)
    assert got.shape == want.shape
    allowed = info.eps * (want.abs() + info.smallest_normal) + slack + 1e-36
    wrong = ~((got.double() - want).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} wrong, first at {wrong.nonzero()[0].tolist()}"


def assert_forward(got, x, **options):
    want = forward(x, **options)
    assert got.dtype == x.dtype
    _assert_within(got, want, 2e-5 * want)
    assert not got[want == 0].any()


def assert_backward(got, grad, probs, scale=1.0):
    assert got.dtype == grad.dtype
    largest = grad.double().masked_fill(probs == 0, 0).abs().amax(-1, keepdim=True)
    _assert_within(got, backward(grad, probs, scale), 2e-6 * abs(scale) * probs.double() * largest)
