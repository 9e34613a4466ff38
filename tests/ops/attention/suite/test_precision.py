"""`precision` and its environment variable choose the operand type of the inner products."""

from dataclasses import replace

import pytest
import torch

import sparsetile
from tests.ops.attention.oracle import check_attention, evaluate, library_attention, naive_attention
from tests.ops.attention.suite.problems import on

VARIABLE = "SPARSETILE_ATTENTION_PRECISION"


@pytest.fixture
def pytorch_allows_tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@on("torch", "portable-cuda")
@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("ieee", 0, 5e-6), ("tf32", 1e-4, 2.8e-3), ("fp16", 1e-4, 1e-3), ("bf16", 2.8e-3, 1e-2)],
)
def test_error_follows_the_operand_type(make, precision, least, most):
    inputs = replace(make, dtype=torch.float32).qkv(128)
    exact = evaluate(naive_attention, *inputs, cast=torch.float64)
    results = evaluate(library_attention, *inputs, precision=precision)
    for name in ("out", "dq", "dk", "dv"):
        assert results[name].dtype == torch.float32
        assert least <= (results[name] - exact[name]).norm() / exact[name].norm() <= most, name


@on("torch", "portable-cuda")
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_wide_exponents_survive(make, precision):
    q, k, v = replace(make, dtype=torch.float32).qkv(128)
    out = sparsetile.attention(q, k, v * 2**20, precision=precision)
    torch.testing.assert_close(out / 2**20, sparsetile.attention(q, k, v, precision=precision))


@on("portable")
def test_fp16_operands_for_fp32_inputs(make):
    inputs = replace(make, dtype=torch.float32).qkv(128)
    rounded = check_attention(*inputs, precision="fp16")["out"]
    assert (rounded - sparsetile.attention(*inputs, precision="ieee")).abs().max() > 1e-5


@on("torch")
def test_ieee_is_more_accurate_than_the_default_for_16_bits(make):
    inputs = replace(make, dtype=torch.bfloat16).qkv(128)
    exact = naive_attention(*(x.double() for x in inputs))[0]
    default, bf16, ieee = (sparsetile.attention(*inputs, precision=name) for name in (None, "bf16", "ieee"))
    assert torch.equal(default, bf16)
    assert (ieee - exact).norm() < 0.9 * (default - exact).norm()


@on("torch")
def test_variable_is_read_at_each_call_and_loses_to_the_argument(make, monkeypatch):
    inputs = make.qkv(40)
    ieee, bf16 = (sparsetile.attention(*inputs, precision=name) for name in ("ieee", "bf16"))
    assert not torch.equal(ieee, bf16)
    assert torch.equal(sparsetile.attention(*inputs), ieee)
    monkeypatch.setenv(VARIABLE, "bf16")
    assert torch.equal(sparsetile.attention(*inputs), bf16)
    assert torch.equal(sparsetile.attention(*inputs, precision="ieee"), ieee)


@on("torch")
def test_backward_keeps_the_precision_of_forward(make, monkeypatch):
    q, k, v = make.qkv(40)
    out = sparsetile.attention(q.requires_grad_(), k, v).sum()
    expected = torch.autograd.grad(out, q, retain_graph=True)
    monkeypatch.setenv(VARIABLE, "bf16")
    assert torch.equal(*torch.autograd.grad(out, q), *expected)


@on("torch")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_fp16_from_the_variable_cannot_overflow_other_inputs(make, monkeypatch, dtype):
    q, k, v = replace(make, dtype=dtype).qkv(40)
    expected = sparsetile.attention(q, k, v * 1e6)
    monkeypatch.setenv(VARIABLE, "fp16")
    assert torch.equal(sparsetile.attention(q, k, v * 1e6), expected)


@on("torch-cuda", "portable-cuda")
@pytest.mark.usefixtures("pytorch_allows_tf32")
def test_fp32_follows_pytorch_unless_told_otherwise(make):
    inputs = replace(make, dtype=torch.float32).qkv(128)
    assert torch.equal(sparsetile.attention(*inputs), sparsetile.attention(*inputs, precision="tf32"))
    exact = naive_attention(*(x.double() for x in inputs))[0]
    assert (sparsetile.attention(*inputs, precision="ieee") - exact).abs().max() < 1e-5


@on("torch")
def test_unknown_value_lists_the_valid_ones(make, monkeypatch):
    with pytest.raises(ValueError, match=r"precision.*ieee.*tf32.*fp16.*bf16"):
        sparsetile.attention(*make.qkv(4), precision="fp8")
    monkeypatch.setenv(VARIABLE, "fp8")
    with pytest.raises(ValueError, match=rf"{VARIABLE}.*ieee.*tf32.*fp16.*bf16"):
        sparsetile.attention(*make.qkv(4))
