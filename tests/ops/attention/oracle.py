"""Attention by its naive formula, and the rule for how far a back end may be from it.

    check_attention(q, k, v, causal=True)                        # out, lse and every gradient
    check_attention(q, k, v, cu_q, cu_k, max_q, max_k, **options)  # the same for packed sequences
    check_forward(out, lse, q, k, v, **options)                  # results that came from elsewhere

The rule: the largest error against the formula in float64 is at most twice that of the formula in the inputs' own
dtype (three times for gradients), plus one rounding step. dq and dk subtract `out . grad` with a rounded `out`, which
the formula does not, and that error grows with the root of the values' head dim. So past 128, their allowance does too.
"""

import math
from itertools import pairwise

import torch

import sparsetile
from sparsetile.ops.attention.call import SINKS_ONLY
from tests.poison import poison_free_memory

DIFFERENTIABLE_OPTIONS = ("bias", "sink_logits")
PRECISION_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float16}  # tf32 has fp16's mantissa


def _per_head(value, device):
    return torch.as_tensor(value, device=device).long().reshape(-1, 1, 1)


def _crop(tensor, b, queries, keys):
    """Sequence b's part `(H or 1, queries or 1, keys or 1)` of something that broadcasts to `(B, H, Sq, Sk)`."""
    tensor = tensor[(None,) * (4 - tensor.dim())]
    return tensor[b if len(tensor) > 1 else 0, :, :queries, :keys]


def _kept(mask, b, i, j):
    """A mask from `masks.py` brings its formula. Any other is taken at its word."""
    if hasattr(mask, "pairs"):
        return _crop(mask.pairs, b, len(i), len(j)).to(i.device)
    if mask.parts.cuts_blocks:
        return _crop(mask.to_tokens(len(i), len(j)), b, None, None).to(i.device)
    block_q, block_k = mask.block_size
    return _crop(mask.to_dense(), b, None, None).to(i.device)[:, i // block_q, j // block_k]


def visible(
    b, queries, keys, device, *, block_mask=None, causal=False, window=None, sink_tokens=0, bias=None, heads=1, **_
):
    """Which keys each query of sequence b sees, as bool `(H or 1, queries, keys)`. A mask may have fewer `heads`."""
    i, j = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    c = i + keys - queries
    seen = torch.ones(1, queries, keys, dtype=torch.bool, device=device)
    left, right = window or (None, None)
    if causal:
        seen = seen & (j <= c)
    if right is not None and right >= 0:
        seen = seen & (j <= c + right)
    if left is not None:
        left = _per_head(left, device)
        near = torch.where(left == SINKS_ONLY, j > c, (left < 0) | (j >= c - left))
        seen = seen & (near | (j < _per_head(sink_tokens, device)))
    if block_mask is not None:
        kept = _kept(block_mask, b, i, j)
        seen = seen & (kept.repeat_interleave(heads // len(kept), 0) if 1 < len(kept) < heads else kept)
    if bias is not None and bias.dtype == torch.bool:
        seen = seen & _crop(bias, b, queries, keys)
    return seen


def _scores(b, q, k, *, scale=None, softcap=None, bias=None, alibi_slopes=None, **options):
    queries, keys = q.shape[1], k.shape[1]
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None and bias.dtype != torch.bool:
        scores = scores + _crop(bias, b, queries, keys).to(q.dtype)
    if alibi_slopes is not None:
        i, j = torch.arange(queries, device=q.device)[:, None], torch.arange(keys, device=q.device)
        slopes = _crop(alibi_slopes[..., None, None], b, 1, 1).double()
        scores = scores - (slopes * (i + keys - queries - j).abs()).to(q.dtype)
    return scores.masked_fill(~visible(b, queries, keys, q.device, bias=bias, heads=len(q), **options), -math.inf)


def _sequence(b, q, k, v, *, sink_logits=None, dropout=0.0, seed_offset=None, **options):
    """Sequence b, from `(tokens, heads, channels)` to out `(queries, H, Dv)` and lse `(H, queries)`."""
    (queries, heads, _), keys = q.shape, len(k)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in (k, v))
    scores = _scores(b, q.transpose(0, 1), k, **options)
    sink = scores.new_full((heads,), -math.inf) if sink_logits is None else sink_logits.to(q.dtype)
    scores = torch.cat((scores, sink[:, None, None].expand(heads, queries, 1)), -1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :keys]
    lse = scores.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    if dropout:
        kept = sparsetile.dropout_mask(seed_offset.to(q.device), (b + 1, heads, queries, keys), dropout)[b]
        weights = weights * kept / (1 - dropout)
    return (weights @ v).transpose(0, 1), lse


def naive_attention(q, k, v, *packing, **options):
    """`(out, lse)` in q's dtype, for the arguments of `attention` or, with `packing`, of `attention_varlen`."""
    if not packing:
        outs, lses = zip(*(_sequence(b, q[b], k[b], v[b], **options) for b in range(len(q))), strict=True)
        return torch.stack(outs), torch.stack(lses)
    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    lse = torch.full(q.shape[1::-1], -math.inf, dtype=torch.promote_types(q.dtype, torch.float32), device=q.device)
    spans_q, spans_k = ([slice(*span) for span in pairwise(bounds.tolist())] for bounds in packing[:2])
    for b, (rows, columns) in enumerate(zip(spans_q, spans_k, strict=True)):
        out[rows], lse[:, rows] = _sequence(b, q[rows], k[columns], v[columns], **options)
    return out, lse


def library_attention(q, k, v, *packing, **options):
    """`(out, lse)` from the library, for the same arguments as `naive_attention`."""
    function = sparsetile.attention_varlen if packing else sparsetile.attention
    return function(q, k, v, *packing, return_lse=True, **options)


def _upstream(like, dtype, seed):
    """A gradient to send back: the same values on every device, and exact in `dtype`."""
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))
    return values.to(like.device).to(dtype).to(like.dtype)


def evaluate(function, q, k, v, *packing, backward=True, through_lse=False, cast=None, **options):
    """Run `function` and its backward pass. Returns `out`, `lse`, `dq`, `dk`, `dv`, `dbias`, `dsink_logits` by name."""
    dtype, leaves = q.dtype, {"q": q, "k": k, "v": v}
    leaves |= {n: options[n] for n in DIFFERENTIABLE_OPTIONS if options.get(n) is not None}
    leaves = {n: x.detach().to(cast or x.dtype) for n, x in leaves.items() if x.is_floating_point()}
    arguments = options | {n: x.requires_grad_(backward) for n, x in leaves.items()}
    if function is not naive_attention:
        poison_free_memory(q.device)
    out, lse = function(*(arguments.pop(n) for n in "qkv"), *packing, **arguments)
    results = {"out": out.detach(), "lse": lse.detach()}
    if backward:
        outputs = (out, lse) if through_lse else (out,)
        upstream = [_upstream(x, dtype, seed) for seed, x in enumerate(outputs, 1000)]
        if function is not naive_attention:
            poison_free_memory(q.device)
        gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
        results |= {f"d{n}": gradient for n, gradient in zip(leaves, gradients, strict=True)}
    return results


def _place(name, shape, flat_index):
    index = [int(i) for i in torch.unravel_index(flat_index.cpu(), shape)]
    axes = {"lse": "batch head token", "dbias": "batch head query key", "dsink_logits": "head"}
    names = axes.get(name, "batch token head channel").split()[-len(shape) :]
    return ", ".join(f"{axis} {i}" for axis, i in zip(names, index, strict=False))


def _errors(values, exact):
    values = values.double()
    return (values - exact).abs().masked_fill(values == exact, 0).nan_to_num(math.inf, math.inf)


def violation(name, actual, exact, plain, dtype, terms=1.0, slack=1.0):
    """How `actual` breaks the rule, or None. `exact` is the formula in float64, and `plain` the formula in `dtype`.

    Where terms cancel, as in the gradients of a row with one key, plain PyTorch can be exact by luck of its order.
    So the rounding step is at least that of an fp32 sum of size `terms`.
    """
    if actual.shape != exact.shape:
        return f"{name} has shape {tuple(actual.shape)}, expected {tuple(exact.shape)}"
    if actual.numel() == 0:
        return None
    errors, plain_error = _errors(actual, exact), _errors(plain, exact).max().item()
    assert math.isfinite(plain_error), f"plain PyTorch overflows in {name}, so these inputs set no tolerance"
    size = exact.nan_to_num(0, 0, 0).abs().max().item()
    sums = 1e-12 if dtype == torch.float64 else 16 * torch.finfo(torch.float32).eps
    step = max(0 if name == "lse" else torch.finfo(dtype).eps * size, sums * max(size, terms))
    allowed = ((2 if name in ("out", "lse") else 3) * plain_error + step) * slack
    bad = errors > allowed
    if not bad.any():
        return None
    worst, first = errors.argmax(), bad.flatten().byte().argmax()
    return (
        f"{name} {tuple(actual.shape)}: {int(bad.sum())} of {bad.numel()} elements are off by more than {allowed:.3g} "
        f"({int(actual.isnan().sum())} are NaN; plain PyTorch is off by {plain_error:.3g}). "
        f"The worst is at {_place(name, actual.shape, worst)}: {actual.flatten()[worst].item():.6g}, "
        f"expected {exact.flatten()[worst].item():.6g}. The first is at {_place(name, actual.shape, first)}"
    )


def _sink_terms(exact, sink_logits, dtype):
    """A sink's gradient is one sum over all rows, so plain PyTorch's error in it is one sample, and may be near 0.

    Each row adds its sink's weight times `out . grad`, with `out` rounded to `dtype`. This is the size of the fp32 sum
    whose rounding step is two steps of that noise.
    """
    weights = (sink_logits.detach()[:, None] - exact["lse"]).exp().nan_to_num(0, 0, 0).mT
    squares = (weights * exact["out"].norm(dim=-1)).square().flatten(0, -2).sum(0)
    return 2 * squares.max().sqrt().item() * torch.finfo(dtype).eps / (16 * torch.finfo(torch.float32).eps)


def _bias_terms(q, k, v, *packing, bias, **options):
    """As `_sink_terms`, for one step of the noise. A bias may have few elements too, each a sum over many rows.

    The gradient of lse is a row's weights. They stand in for their squares, which are no larger.
    """
    bias = bias.detach().double().requires_grad_()
    out, lse = naive_attention(*(x.detach().double() for x in (q, k, v)), *packing, bias=bias, **options)
    (squares,) = torch.autograd.grad(lse, bias, out.detach().square().sum(-1).mT)
    return squares.max().sqrt().item() / (16 * torch.finfo(torch.float32).eps)


def check_results(results, q, k, v, *packing, **options):
    """Hold each of `results`, named as by `evaluate`, to the rule. `options` are those that `evaluate` was given."""
    dtype = max(q.dtype, PRECISION_DTYPES.get(options.get("precision"), q.dtype), key=lambda t: torch.finfo(t).eps)
    options["backward"] = not set(results) <= {"out", "lse"}
    exact = evaluate(naive_attention, q, k, v, *packing, cast=torch.float64, **options)
    plain = evaluate(naive_attention, q, k, v, *packing, cast=dtype, **options)
    # dv sums the same rows as the other gradients do, with no cancellation.
    dv_size = exact["dv"].abs().max().item() if "dv" in exact and v.numel() else 1.0
    terms = {name: 1.0 if name in ("out", "lse") else max(dv_size, 1.0) for name in results}
    if "dsink_logits" in results:
        terms["dsink_logits"] = max(terms["dsink_logits"], _sink_terms(exact, options["sink_logits"], dtype))
    if "dbias" in results and results["dbias"].numel():
        terms["dbias"] = max(terms["dbias"], _bias_terms(q, k, v, *packing, **options) * torch.finfo(dtype).eps)
    slack = dict.fromkeys(results, 1.0) | dict.fromkeys(("dq", "dk"), math.sqrt(max(v.shape[-1] / 128, 1)))
    faults = [violation(n, x, exact[n], plain[n], dtype, terms[n], slack[n]) for n, x in results.items()]
    empty = (exact["lse"] == -math.inf).transpose(-1, -2)
    if not any(faults):
        faults = [f"{n} is not 0 on empty rows" for n in ("out", "dq") if n in results and results[n][empty].any()]
    assert not any(faults), "\n".join(filter(None, faults))


def check_forward(out, lse, q, k, v, *packing, **options):
    """Hold `out`, and `lse` unless it is None, to the rule."""
    results = {"out": out.detach()} if lse is None else {"out": out.detach(), "lse": lse.detach()}
    check_results(results, q, k, v, *packing, **options)


def check_attention(q, k, v, *packing, function=library_attention, **options):
    """Run the library, hold every result to the rule and return them. Takes `backward=False` and `through_lse=True`."""
    results = evaluate(function, q, k, v, *packing, **options)
    assert results["out"].dtype == q.dtype
    assert results["lse"].dtype == torch.promote_types(q.dtype, torch.float32)
    check_results(results, q, k, v, *packing, **options)
    return results
