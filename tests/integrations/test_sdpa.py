"""PyTorch reaches its flash operators only on a GPU, so the tests that run anywhere call those operators directly."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention as registry
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

import sparsetile
from sparsetile.integrations import sdpa
from sparsetile.runtime.operation import Operation
from tests.compat import references as ref

aten = torch.ops.aten


@pytest.fixture
def calls(monkeypatch):
    """Activates the routing, and lists the forward calls that arrive."""
    arrived, run = [], Operation._run

    def recording(operation, entry, call):
        if operation.name == "attention":
            arrived.append(operation.checked(call))
        return run(operation, entry, call)

    monkeypatch.setattr(Operation, "_run", recording)
    sdpa.activate()
    yield arrived
    sdpa.deactivate()


def heads_first(queries, keys, device):
    return [ref.random(2, heads, n, 64, device=device) for heads, n in ((6, queries), (2, keys), (2, keys))]


def formula(seen, **options):
    return lambda *qkv: ref.reference(*(x.transpose(1, 2) for x in qkv), seen, **options).transpose(1, 2)


def test_only_active_between_activate_and_deactivate():
    q = torch.randn(1, 2, 8, 16)
    sdpa.register()
    assert "sparsetile" in registry.list_flash_attention_impls() and registry.current_flash_attention_impl() is None
    for _ in range(2):
        sdpa.activate()
        assert registry.current_flash_attention_impl() == "sparsetile"
        out = aten._scaled_dot_product_flash_attention(q, q, q)[0]
        torch.testing.assert_close(out, F.scaled_dot_product_attention(q, q, q))
    for _ in range(2):
        sdpa.deactivate()
        assert registry.current_flash_attention_impl() is None
        with pytest.raises(NotImplementedError):
            aten._scaled_dot_product_flash_attention(q, q, q)


@pytest.mark.parametrize(("queries", "keys", "p"), [(113, 203, 0.17), (203, 113, 0.0)])
def test_operator_is_bottom_right_with_gqa_and_dropout(device, calls, queries, keys, p):
    qkv = heads_first(queries, keys, device)
    out, lse, _, _, max_q, max_k, state, _, _ = aten._scaled_dot_product_flash_attention(*qkv, p, True, scale=0.2)
    assert (len(calls), max_q, max_k, out.stride(), state.dtype) == (1, queries, keys, qkv[0].stride(), torch.uint64)
    seen = ref.distances([queries], [keys], device)[0] <= 0
    kept = sparsetile.dropout_mask(state.view(torch.int64), (2, 6, queries, keys), p)
    ref.check_lse(lse, ref.scores_of(*(x.detach().transpose(1, 2).double() for x in qkv[:2]), seen, scale=0.2))
    ref.check_like_the_originals(out, qkv, formula(seen, kept=kept, p=p, scale=0.2))


def test_packed_sequences_with_a_window(device, calls):
    lengths = (70, 130), (90, 100)
    qkv = [ref.random(sum(n), 2, 64, device=device) for n in (lengths[0], lengths[1], lengths[1])]
    packing = *(ref.starts(n, device) for n in lengths), 130, 100
    out = aten._flash_attention_forward(*qkv, *packing, 0.0, False, False, window_size_left=20, window_size_right=3)[0]
    ahead, exists = ref.distances(*lengths, device)
    seen = exists & (ahead >= -20) & (ahead <= 3)
    ref.check_like_the_originals(
        ref.padded(out, lengths[0]),
        qkv,
        lambda *leaves: ref.reference(*map(ref.padded, leaves, (lengths[0], lengths[1], lengths[1])), seen),
    )


def test_used_keys_of_packed_sequences(device, calls):
    q, k, v = (ref.random(n, 2, 64, device=device) for n in (5, 96, 96))
    used = torch.tensor([7, 40], dtype=torch.int32, device=device)
    arguments = q, k, v, ref.starts((2, 3), device), ref.starts((32, 64), device), 3, 64, 0.0, True, False
    with pytest.raises(ValueError, match="does not pass seqused_k to the backward pass"):
        aten._flash_attention_forward(*arguments, seqused_k=used)
    with torch.no_grad():
        out = aten._flash_attention_forward(*arguments, seqused_k=used)[0]
    for rows, keys in ((slice(0, 2), slice(0, 7)), (slice(2, 5), slice(32, 72))):
        leaves = q[None, rows], k[None, keys], v[None, keys]
        seen = ref.distances([leaves[0].shape[1]], [leaves[1].shape[1]], device)[0] <= 0
        ref.check_like_the_originals(out[None, rows], leaves, lambda *x, s=seen: ref.reference(*x, s), backward=False)


def test_autocast_is_left_to_pytorch_and_the_debug_mask_is_refused(device, calls):
    qkv = heads_first(16, 16, device)
    with torch.autocast(device.type, torch.bfloat16):
        out = aten._scaled_dot_product_flash_attention(*qkv)[0]
        gradients = torch.autograd.grad(out, qkv, out)
    assert calls[0].q.dtype == (torch.bfloat16 if qkv[0].is_cuda else torch.float16)  # PyTorch's own rule for each
    assert [x.stride() for x in gradients] == [x.stride() for x in qkv]
    with pytest.raises(ValueError, match="return_debug_mask"):
        aten._scaled_dot_product_flash_attention(*qkv, 0.1, False, True)


@pytest.fixture
def other_library(device):
    """PyTorch's flash kernels. The CPU has none, so there a stand-in draws other masks from a state like theirs."""

    def forward(q, k, v, p=0.0, causal=False, debug=False, *, scale=None):
        state = 4 * torch.randint(2**40, (2,))
        out, lse = attend(q, k, v, p, state)
        unused = torch.zeros((), dtype=torch.uint64)
        return out, lse, None, None, q.shape[2], k.shape[2], state.view(torch.uint64), unused, q.new_empty(0)

    def backward(grad, q, k, v, *rest, scale=None):
        p, _, state, _ = rest[-4:]
        weights = attend(
            q, k, torch.eye(k.shape[2], dtype=k.dtype).expand(*k.shape[:3], -1), p, state.view(torch.int64)
        )
        return torch.zeros_like(q), torch.zeros_like(k), torch.empty_like(v).copy_(weights[0].mT @ grad)

    def attend(q, k, v, p, state):
        qkv = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = sparsetile.attention(*qkv, dropout=p, seed_offset=state + 2, return_lse=True)
        return out.transpose(1, 2).contiguous(), lse

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", forward, "CPU")
        library.impl("_scaled_dot_product_flash_attention_backward", backward, "CPU")
        yield
    sdpa.deactivate()


def dropping(q, k, v):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.5)[0]


def offloaded(q, k, v):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        return dropping(q, k, v)


@pytest.mark.parametrize("starts_here", [True, False])
@pytest.mark.parametrize(
    "run",
    [
        dropping,
        offloaded,
        lambda *qkv: checkpoint(dropping, *qkv, use_reentrant=False),
        lambda *qkv: checkpoint(dropping, *qkv, use_reentrant=True),
        lambda *qkv: torch.compile(dropping, fullgraph=True, backend="inductor" if qkv[0].is_cuda else "aot_eager")(
            *qkv
        ),
    ],
    ids=["plain", "offloaded", "checkpoint", "reentrant checkpoint", "compiled"],
)
def test_backward_uses_the_forward_mask_after_the_routing_changes(device, other_library, run, starts_here):
    """With the identity as v, the output is the dropped probabilities, which give v's gradient."""
    q, k = (ref.random(1, 2, 32, 32, device=device) for _ in "qk")
    v = torch.eye(32, dtype=q.dtype, device=device).repeat(1, 2, 1, 1).requires_grad_()
    first, second = (sdpa.activate, sdpa.deactivate) if starts_here else (sdpa.deactivate, sdpa.activate)
    first()
    out, upstream = run(q, k, v), torch.randn_like(v)
    second()
    out.backward(upstream)
    torch.testing.assert_close(v.grad.float(), out.float().mT @ upstream.float(), atol=4e-3, rtol=4e-3)
    assert bool(q.grad.any()) == (starts_here or q.is_cuda)  # The stand-in gives q no gradient.


def test_used_keys_cannot_reach_into_the_next_sequence(calls):
    q, k = torch.zeros(2, 1, 8), torch.zeros(8, 1, 8)
    arguments = q, k, k, ref.starts((1, 1), "cpu"), ref.starts((4, 4), "cpu"), 1, 4, 0.0, False, False
    with pytest.raises(ValueError, match=r"seqused_k must be from 0 to each sequence's keys, \[4, 4\]"):
        aten._flash_attention_forward(*arguments, seqused_k=torch.tensor([5, 4], dtype=torch.int32))


@pytest.fixture
def masked_calls(device, monkeypatch, request):
    """`calls`, where a CPU stands in for a Hopper GPU."""
    if device.type == "cpu":
        monkeypatch.setattr(sdpa, "_SDPA_KEYS", ("AutogradCPU", "CPU"))
        monkeypatch.setattr(sdpa, "driver", SimpleNamespace(off_hopper=lambda _: None))
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    forget_earlier_calls()
    yield request.getfixturevalue("calls")
    forget_earlier_calls()


def forget_earlier_calls():
    """After a call with dropout, the router would stay registered at the keys that it had."""
    sdpa.deactivate()
    sdpa._router._has_dropped = False
    sdpa._router._was_ours.clear()
    sdpa._router.remove()


def key_padding(device):
    return (torch.arange(203, device=device) < torch.tensor([[203], [70]], device=device))[:, None, None]


def test_a_bool_mask_arrives_as_it_is(device, masked_calls):
    qkv, real = heads_first(113, 203, device), key_padding(device)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = F.scaled_dot_product_attention(*qkv, real, scale=0.2, enable_gqa=True)
    ref.check_like_the_originals(out, qkv, formula(real, scale=0.2))
    with torch.inference_mode():
        assert torch.equal(F.scaled_dot_product_attention(*qkv, real, scale=0.2, enable_gqa=True), out)
    assert out.is_contiguous() and [call.bias.dtype for call in masked_calls] == [torch.bool] * 2
    sdpa.deactivate()
    theirs = F.scaled_dot_product_attention(*qkv, real, scale=0.2, enable_gqa=True)
    torch.testing.assert_close(theirs, out, atol=4e-3, rtol=4e-3)
    assert len(masked_calls) == 2


def test_a_float_mask_gets_its_gradient(device, masked_calls):
    leaves = [*heads_first(113, 203, device), ref.random(6, 113, 203, device=device)]
    out = F.scaled_dot_product_attention(*leaves, enable_gqa=True)
    seen = torch.ones(113, 203, dtype=torch.bool, device=device)
    ref.check_like_the_originals(out, leaves, lambda *x: formula(seen, bias=x[3])(*x[:3]))
    assert len(masked_calls) == 1


def test_values_narrower_than_the_keys(device, masked_calls):
    qkv = [ref.random(2, 2, 113, dim, device=device, dtype=torch.bfloat16) for dim in (192, 192, 128)]
    out = F.scaled_dot_product_attention(*qkv, is_causal=True)
    ref.check_like_the_originals(out, qkv, formula(torch.ones(113, 113, dtype=torch.bool, device=device).tril()))
    assert len(masked_calls) == 1


def test_other_masked_calls_stay_with_pytorch(device, masked_calls):
    q, real = ref.random(2, 2, 203, 64, device=device), key_padding(device)
    attend = F.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.MATH):
        expected = attend(q, q, q, real)
    wide = q.repeat(1, 1, 1, 5)
    results = [
        attend(q.float(), q.float(), q.float(), real).half(),
        attend(q[1], q[1], q[1], real[1]),
        attend(wide, wide, wide, real, scale=1 / 40)[..., :64],
        torch.compile(lambda x: attend(x, x, x, real), fullgraph=True, backend="aot_eager")(q),
    ]
    for result in results:
        torch.testing.assert_close(result, expected if result.dim() == 4 else expected[1], atol=4e-3, rtol=4e-3)
        assert torch.autograd.grad(result.sum(), q)[0].any()
    with torch.inference_mode():
        compiled = torch.compile(lambda x: attend(x, x, x, real), fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(q.clone()), expected, atol=4e-3, rtol=4e-3)
    with pytest.raises(RuntimeError):
        attend(q, q, q, real[..., :9])
    assert not masked_calls


@pytest.mark.parametrize("starts_here", [True, False])
def test_a_masked_call_with_dropout_is_recomputed_by_the_same_library(masked_calls, device, starts_here):
    q, k = (ref.random(1, 2, 32, 32, device=device) for _ in "qk")
    v = torch.eye(32, dtype=q.dtype, device=device).repeat(1, 2, 1, 1).requires_grad_()
    real = (torch.arange(32, device=device) < 20)[None]
    first, second = (sdpa.activate, sdpa.deactivate) if starts_here else (sdpa.deactivate, sdpa.activate)
    first()
    out = checkpoint(F.scaled_dot_product_attention, q, k, v, real, 0.5, use_reentrant=True)
    second()
    out.backward(upstream := torch.randn_like(v))
    torch.testing.assert_close(v.grad.float(), out.float().mT @ upstream.float(), atol=4e-3, rtol=4e-3)
    assert len(masked_calls) == 2 * starts_here


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa_arrives_here_until_deactivated(device, calls, compiled):
    def attend(*qkv):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)

    qkv = heads_first(203, 203, device)
    out = (torch.compile(attend, fullgraph=True) if compiled else attend)(*qkv)
    ref.check_like_the_originals(out, qkv, formula(torch.ones(203, 203, dtype=torch.bool, device=device).tril()))
    sdpa.deactivate()
    torch.testing.assert_close(attend(*qkv), out, atol=4e-3, rtol=4e-3)
    assert len(calls) == 1


@pytest.mark.gpu
def test_sdpa_keeps_both_of_its_causal_rules(device, calls):
    qkv = [ref.random(2, 2, n, 64, device=device) for n in (113, 203, 203)]
    ones = torch.ones(113, 203, dtype=torch.bool, device=device)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        top_left = F.scaled_dot_product_attention(*qkv, is_causal=True)
        bottom_right = F.scaled_dot_product_attention(*qkv, causal_lower_right(113, 203))
    ref.check_like_the_originals(top_left, qkv, formula(ones.tril()))
    ref.check_like_the_originals(bottom_right, qkv, formula(ones.tril(90)))
    assert len(calls) == 1


@pytest.mark.gpu
def test_varlen_attn_arrives_here(device, calls):
    qkv, starts = [ref.random(200, 2, 64, device=device) for _ in range(3)], ref.starts((70, 130), device)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = varlen_attn(*qkv, starts, starts, 130, 130, window_size=(-1, 0))
        ahead, exists = ref.distances((70, 130), (70, 130), device)
        ref.check_like_the_originals(
            ref.padded(out, (70, 130)),
            qkv,
            lambda *leaves: ref.reference(*(ref.padded(x, (70, 130)) for x in leaves), exists & (ahead <= 0)),
        )
    assert len(calls) == 1
