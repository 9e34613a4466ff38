"""A repeated drop-in call skips its checks and planning, and must still do exactly what the whole way does."""

import pytest
import torch

import sparsetile
from sparsetile.compat.block_sparse_attn import block_sparse_attn_func
from sparsetile.compat.block_sparse_attn import block_sparse_attn_interface as interface
from sparsetile.compat.block_sparse_attn._shortcut import PatternedShortcut
from sparsetile.runtime import compiler

pytestmark = pytest.mark.skipif(bool(compiler.unavailable()), reason="needs NVRTC")


@pytest.fixture
def taken(monkeypatch):
    """One entry for each call that took a shortcut."""
    calls, run = [], PatternedShortcut.run
    monkeypatch.setattr(interface, "_shortcuts", {})
    monkeypatch.setattr("sparsetile.ops.attention.api._shortcuts", {})
    monkeypatch.setattr(PatternedShortcut, "run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


def drawn(device="cpu", **changes):
    q, k, v = torch.randn(3, 500, 4, 64, dtype=torch.float16, device=device)
    starts = torch.tensor([0, int(torch.randint(200, 300, ())), 500], dtype=torch.int32, device=device)
    return {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": starts,
        "cu_seqlens_k": starts.clone(),
        "head_mask_type": torch.tensor([1, 0, -1, 1], dtype=torch.int32, device=device)[torch.randperm(4)],
        "streaming_info": torch.randint(1, 3, (8,), dtype=torch.int32, device=device),
        "base_blockmask": torch.rand(2, 2, 3, 3, device=device) < 0.6,
        "max_seqlen_q_": 300,
        "max_seqlen_k_": 300,
        "is_causal": True,
    } | changes


@pytest.mark.parametrize("exact", [False, True])
def test_launches_are_those_of_the_whole_way(launches, taken, exact):
    def launched(arguments):
        launches.clear()
        out = block_sparse_attn_func(**arguments)
        (_, _, mask), (_, _, attention) = launches
        assert attention.pop("out_map")[-1] == out.data_ptr() and attention.pop("lse")
        for name in ("keep", "lefts", "sinks"):
            assert mask.pop(name) == attention.pop(name)
        return launches.copy()

    first, second = drawn(exact_streaming=exact), drawn(exact_streaming=exact)
    expected = launched(second)
    interface._shortcuts.clear()
    assert launched(first) != expected and not taken
    assert launched(second) == expected and taken


CHANGES = {
    "scale": lambda a: {"softmax_scale": 0.5},
    "not causal": lambda a: {"is_causal": False},
    "strides": lambda a: {"k": a["k"].transpose(0, 1).contiguous().transpose(0, 1)},
    "no streaming heads": lambda a: {"streaming_info": None, "head_mask_type": a["head_mask_type"].clamp(min=0)},
}
NEVER = {
    "dropout": lambda a: {"p_dropout": 0.1},
    "negative scale": lambda a: {"softmax_scale": -1.0},
    "int64 starts": lambda a: {"cu_seqlens_q": a["cu_seqlens_q"].long()},
    "integer mask": lambda a: {"base_blockmask": a["base_blockmask"].int()},
    "length in a tensor": lambda a: {"max_seqlen_q_": torch.tensor(300)},
    "probabilities": lambda a: {"return_attn_probs": True},
    "fp32": lambda a: {name: a[name].float() for name in "qkv"},
}


@pytest.mark.parametrize("name", [*CHANGES, *NEVER])
def test_another_call_is_not_taken_for_a_repeat(launches, taken, monkeypatch, name):
    monkeypatch.setitem(sparsetile.ops.attention.operators._REFUSALS, "portable", lambda call: "this test")
    arguments = drawn()
    block_sparse_attn_func(**arguments)
    arguments |= (CHANGES | NEVER)[name](arguments)
    block_sparse_attn_func(**arguments)
    assert not taken
    block_sparse_attn_func(**arguments)
    assert len(taken) == (name in CHANGES)


def test_settings_and_checks_still_apply(launches, taken, monkeypatch):
    arguments = drawn()
    block_sparse_attn_func(**arguments)
    with pytest.raises(TypeError, match="max_seqlen_q must be an integer"):
        block_sparse_attn_func(**arguments | {"max_seqlen_q_": 300.0})
    with pytest.raises(TypeError, match="k must be a dense tensor"):
        block_sparse_attn_func(**arguments | {"k": arguments["k"].to_sparse()})
    with torch.autocast("cpu", torch.bfloat16):
        assert block_sparse_attn_func(**arguments).dtype == torch.bfloat16
    with sparsetile.use_backend("torch"):
        block_sparse_attn_func(**arguments | {"base_blockmask": None, "head_mask_type": torch.zeros(4).int()})
    with monkeypatch.context() as patch:
        patch.setenv("SPARSETILE_CHECK", "1")
        block_sparse_attn_func(**arguments)
    for name, value, message in (("CHECK", "1", "must not decrease"), ("ATTENTION_PRECISION", "x", "must be one of")):
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=message):
            patch.setenv(f"SPARSETILE_{name}", value)
            starts = arguments["cu_seqlens_q"]
            block_sparse_attn_func(**arguments | {"cu_seqlens_q": starts.flip(0) if name == "CHECK" else starts})
    assert not taken


@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("exact", [False, True])
def test_results_are_those_of_the_whole_way(backend, device, taken, exact):
    block_sparse_attn_func(**drawn(device, exact_streaming=exact))
    for repeats in range(1, 4):
        arguments = drawn(device, exact_streaming=exact)
        v = arguments["v"] = arguments["v"].clone().requires_grad_()
        out, expected = (
            block_sparse_attn_func(**arguments),
            block_sparse_attn_func(**arguments, return_attn_probs=True)[0],
        )
        assert torch.equal(out, expected) and len(taken) == repeats
        assert torch.equal(*(torch.autograd.grad(result, v, expected)[0] for result in (out, expected)))
