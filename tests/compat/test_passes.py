"""The single passes, called as ring attention and diffusers' context parallelism call them."""

import inspect

import pytest
import torch

import sparsetile
from sparsetile.compat.flash_attn import flash_attn_interface as interface
from tests.compat import references as ref

W = ["window_size_left", "window_size_right", "softcap", "alibi_slopes"]
P = ["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
SCORES = ["dropout_p", "softmax_scale", "causal", *W]
BACKWARD = ["dout", "q", "k", "v", "out", "softmax_lse", "dq", "dk", "dv"]
SERVING = ["block_table", "leftpad_k", "seqused_k", "zero_tensors", "num_splits"]
PLAIN = 0.0, 0.2, False, -1, -1, 0.0, None


@pytest.mark.parametrize(
    ("name", "arguments", "defaults"),
    [
        ("forward", [*"qkv", *SCORES, "return_softmax"], None),
        (
            "varlen_forward",
            [*"qkv", *P, *SCORES, "return_softmax", *SERVING],
            (-1, -1, 0.0, None, False, None, None, None, False, 0),
        ),
        ("backward", [*BACKWARD, *SCORES, "deterministic", "rng_state"], (None,)),
        ("varlen_backward", [*BACKWARD, *P, *SCORES, "deterministic", "rng_state", "zero_tensors"], (None, False)),
    ],
)
def test_signatures(name, arguments, defaults):
    for prefix in ("", "_wrapped"):
        function = getattr(interface, f"{prefix}_flash_attn_{name}")
        spec = inspect.getfullargspec(function)
        assert inspect.isfunction(function) and (spec.args, spec.defaults, spec.kwonlyargs) == (arguments, defaults, [])


def passes(packing):
    if packing:
        return interface._flash_attn_varlen_forward, interface._flash_attn_varlen_backward
    return interface._flash_attn_forward, interface._flash_attn_backward


def problem(device, packed, lengths):
    """q, k and v, their packing, and a function that pads any three such tensors."""
    lengths = [n if packed else (n[0],) * len(n) for n in (*lengths, lengths[1])]
    shapes = [(sum(n),) if packed else (len(n), n[0]) for n in lengths]
    qkv = [ref.random(*shape, heads, 32, device=device) for shape, heads in zip(shapes, (4, 2, 2), strict=True)]
    packing = (*(ref.starts(n, device) for n in lengths[:2]), *map(max, lengths[:2])) if packed else ()
    return qkv, packing, lengths[:2], lambda *x: list(map(ref.padded, x, lengths)) if packed else x


def assert_gradients(gradients, expected_out, leaves, dout):
    expected = torch.autograd.grad(expected_out, leaves, dout.double())
    torch.testing.assert_close([x.float() for x in gradients], [x.float() for x in expected], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("packed", [False, True])
def test_both_passes_with_every_option_and_empty_rows(device, packed):
    qkv, packing, lengths, pad = problem(device, packed, ((50, 31), (40, 45)))
    forward, backward = passes(packing)
    slopes = torch.rand(4, device=device) * 0.2
    options = 0.25, 0.2, True, 20, -1, 5.0, slopes
    out, lse, s_dmask, rng_state = forward(*qkv, *packing, *options, True)
    assert (rng_state.dtype, rng_state.shape) == (torch.int64, (2,)) and lse.isposinf().any()
    ahead, seen = ref.distances(*lengths, device)
    seen = (seen & (ahead <= 0) & (ahead >= -20)).expand(-1, 4, -1, -1)
    kept = sparsetile.dropout_mask(rng_state, seen.shape, 0.25)
    assert torch.equal(s_dmask[..., : seen.shape[2], : seen.shape[3]] > 0, kept & seen)
    bias = -slopes[:, None, None] * ahead.abs()
    expected = ref.reference(*pad(*(x.double() for x in qkv)), seen, kept, 0.25, scale=0.2, softcap=5.0, bias=bias)
    torch.testing.assert_close(pad(out)[0].double(), expected, atol=5e-3, rtol=5e-3)

    dout = torch.randn_like(out)
    gradients = [x.new_full((*x.shape, 2), torch.nan)[..., 0] for x in qkv]
    softmax_d = backward(dout, *qkv, out, lse, *gradients, *packing, *options, True, rng_state)
    assert_gradients(gradients, expected, qkv, pad(dout)[0])
    rows = (dout.float() * out.float()).sum(-1).transpose(-1, -2)
    assert softmax_d.dtype == torch.float32 and softmax_d.shape == ((4, 81 + 256) if packed else (2, 4, 128))
    found = torch.cat((softmax_d[:, :50], softmax_d[:, 178:209]), 1) if packed else softmax_d[..., :50]
    torch.testing.assert_close(found, rows, atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize("packed", [False, True])
def test_backward_takes_the_result_of_all_keys_as_in_a_ring(device, packed):
    (q, *first), packing, (queries, keys), pad = problem(device, packed, ((33, 20), (24, 40)))
    second, (forward, backward) = [torch.randn_like(x).requires_grad_() for x in first], passes(packing)
    with torch.no_grad():
        outs, lses = zip(*(forward(q, *kv, *packing, *PLAIN, False)[:2] for kv in (first, second)), strict=True)
    lse = torch.logaddexp(*lses)
    out = sum(o * (part - lse).exp().transpose(-1, -2)[..., None] for o, part in zip(outs, lses, strict=True)).half()
    dout, shares = torch.randn_like(out), []
    for kv in (first, second):
        shares.append([torch.empty_like(x) for x in (q, *kv)])
        backward(dout, q, *kv, out, lse.mT.contiguous().mT, *shares[-1], *packing, *PLAIN, False)
    (whole_q, *a), (_, *b) = (pad(*(x.double() for x in (q, *kv))) for kv in (first, second))
    seen = ref.distances(queries, keys, device)[1].repeat(1, 1, 1, 2)
    expected = ref.reference(whole_q, *(torch.cat(pair, 1) for pair in zip(a, b, strict=True)), seen, scale=0.2)
    gradients = [shares[0][0] + shares[1][0], *shares[0][1:], *shares[1][1:]]
    assert_gradients(gradients, expected, [q, *first, *second], pad(dout)[0])


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(("leftpad", "used"), [((3, 0), None), (None, (9, 30)), ((3, 17), (9, 30))])
def test_a_server_uses_part_of_each_sequence(device, paged, leftpad, used):
    q, k, v = (ref.random(n, 2, 32, device=device).detach() for n in (5, 64, 64))
    table = torch.tensor([[0, 1], [2, 3]], dtype=torch.int32, device=device) if paged else None
    caches = [x.view(4, 16, 2, 32) if paged else x for x in (k, v)]
    bounds = [x and torch.tensor(x, dtype=torch.int32, device=device) for x in (leftpad, used)]
    packing = ref.starts((2, 3), device), ref.starts((32, 32), device), 3, 32
    out = interface._flash_attn_varlen_forward(q, *caches, *packing, *PLAIN, False, table, *bounds)[0]
    for b, rows in enumerate((slice(0, 2), slice(2, 5))):
        keys = slice(32 * b + (leftpad or (0, 0))[b], 32 * b + (used or (32, 32))[b])
        expected = sparsetile.attention(q[None, rows], k[None, keys], v[None, keys], scale=0.2)
        torch.testing.assert_close(out[None, rows], expected, atol=2e-3, rtol=2e-3)


def test_a_dropout_too_small_to_matter_builds_no_s_dmask(device):
    q = ref.random(2, 20, 3, 32, device=device)
    out, lse, s_dmask, state = interface._flash_attn_forward(q, q, q, 1e-30, *PLAIN[1:], True)
    gradients, dout = [torch.empty_like(q) for _ in "qkv"], torch.randn_like(q)
    interface._flash_attn_backward(dout, q, q, q, out, lse, *gradients, 1e-30, *PLAIN[1:], False, state)
    assert s_dmask.numel() == 0
    assert_gradients([sum(gradients)], sparsetile.attention(*[q.double()] * 3, scale=0.2), [q], dout)


def test_under_autocast_and_compiled(device):
    def both(q, dq):
        with torch.autocast(device.type, torch.float16):
            out, lse, _, state = interface._flash_attn_forward(q, q, q, *PLAIN, False)
        interface._flash_attn_backward(out, q, q, q, out, lse, dq, None, None, *PLAIN, False, state)

    q = torch.randn(1, 20, 2, 32, device=device)
    found, expected = torch.empty_like(q), torch.empty_like(q).half()
    torch.compile(both, fullgraph=True, backend="aot_eager")(q, found)
    both(q.half(), expected)
    torch.testing.assert_close(found.half(), expected)


def test_a_refused_backward_pass_writes_nothing():
    q, dq = torch.ones(1, 4, 1, 8), torch.zeros(1, 4, 1, 8)
    out, lse, _, _ = interface._flash_attn_forward(q, q, q, *PLAIN, False)
    for dv, dropout_p, message in (
        (None, 0.1, "dropout_p needs the rng_state"),
        (torch.zeros(2, 4, 1, 8), 0.0, "dv must have v's shape"),
        (torch.zeros(1).expand_as(q), 0.0, "dv is written to"),
    ):
        with pytest.raises(ValueError, match=message):
            interface._flash_attn_backward(q, q, q, q, out, lse, dq.fill_(7), None, dv, dropout_p, *PLAIN[1:], False)
        assert (dq == 7).all()
