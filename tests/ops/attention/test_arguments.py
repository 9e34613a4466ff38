"""A wrong argument raises an error that names it, what it got and what would work."""

import re

import numpy as np
import pytest
import torch

import sparsetile
from sparsetile import BlockMask

Q, K = torch.ones(2, 20, 4, 8), torch.ones(2, 40, 2, 8)
BATCHED = {"q": Q, "k": K, "v": K}
PACKED = {"q": Q[0], "k": K[0], "v": K[0], "max_seqlen_q": 15, "max_seqlen_k": 30}
PACKED |= {"cu_seqlens_q": torch.tensor([0, 5, 20]), "cu_seqlens_k": torch.tensor([0, 30, 40])}
PAIR, FOUR = torch.tensor([1, 2]), torch.tensor([1, 2, 3, 4])


def mask(*shape):
    return BlockMask.from_dense(torch.ones(shape), 16)


def ranges(queries, keys):
    return BlockMask.from_ranges(0, torch.arange(queries), keys, block_size=16)


TYPE_ERRORS = {
    "q must be a tensor, got ndarray": {"q": Q.numpy()},
    "v must be a tensor, got NoneType": {"v": None},
    "q must have dtype torch.float16 or torch.bfloat16 or torch.float32 or torch.float64, got": {"q": Q.int()},
    "k must have dtype torch.float32, got torch.float16": {"k": K.half()},
    "k must be a dense tensor": {"k": K.to_sparse()},
    "q must be a dense tensor": {"q": torch.nested.as_nested_tensor([Q[0], Q[0, :3]], layout=torch.jagged)},
    "block_mask must be a sparsetile.BlockMask, got Tensor; build one with": {"block_mask": torch.ones(2, 3)},
    "block_mask.keep must be a 4-D tensor of bytes, got 4-D torch.float32": {"block_mask": BlockMask(Q, 16)},
    "causal must be True or False, got str": {"causal": "no"},
    "causal must be True or False, got Tensor": {"causal": torch.ones(20, 40).bool()},
    "window must be a (left, right) pair, got 5": {"window": 5},
    "window's left bound must be an int, got float": {"window": (1.5, 0)},
    "window's right bound must be an int, got Tensor": {"window": (1, FOUR)},
    "window's left bound must have dtype torch.int32 or torch.int64": {"window": (FOUR.float(), 0)},
    "sink_tokens must be an int, got bool": {"sink_tokens": True},
    "sink_tokens must be an int, got Tensor": {"sink_tokens": torch.tensor(True)},
    "scale must be a number, got Tensor": {"scale": torch.tensor(1.0)},
    "softcap must be a number, got str": {"softcap": "30"},
    "or torch.bool, got torch.int64": {"bias": FOUR},
    "alibi_slopes must be a tensor, got list": {"alibi_slopes": [1.0] * 4},
    "sink_logits must have dtype": {"sink_logits": FOUR},
    "dropout must be a number, got bool": {"dropout": True},
    "generator must be a torch.Generator, got int": {"dropout": 0.1, "generator": 7},
    "seed_offset must be an int64 tensor of shape (2,), got tuple": {"seed_offset": (1, 2)},
    "seed_offset must be int64, got torch.int32": {"seed_offset": PAIR.int()},
}
VALUE_ERRORS = {
    "k must be on cpu with the other tensors, got meta": {"k": K.to("meta")},
    "q must be (batch, tokens, heads, dim), got shape (20, 4, 8)": {"q": Q[0]},
    "q's head dim must be from 1 to 512, got 0": {"q": Q[..., :0]},
    "v's head dim must be from 1 to 512, got 513": {"v": torch.ones(2, 40, 2, 513)},
    "k may have at most 536870912 tokens, got 536870913": {"k": K[:, :1].expand(2, 2**29 + 1, 2, 8)},
    "k must have q's head dim 8, got 4": {"k": K[..., :4]},
    "v must have k's shape but for the head dim, (2, 40, 2), got (1, 40, 2)": {"v": K[:1]},
    "(2, 40, 2), got (2, 39, 2)": {"v": K[:, 1:]},
    "(2, 40, 2), got (2, 40, 1)": {"v": K[:, :, 1:]},
    "k and v must have q's batch size 1, got 2": {"q": Q[:1]},
    "q's 3 heads must be a multiple of the 2 heads of k and v": {"q": Q[:, :, :3]},
    "q's 4 heads must be a multiple of the 0 heads": {"k": K[:, :, :0], "v": K[:, :, :0]},
    "must have shape (2, 4, 2, 3) for 20 queries and 40 keys in blocks of 16 x 16": {"block_mask": mask(3, 3)},
    "where batch may be 1, and heads 1 or k's 2; got (1, 3, 2, 3)": {"block_mask": mask(3, 2, 3)},
    "block_mask was built for 19 queries and 40 keys, but got 20 and 40": {"block_mask": ranges(19, 40)},
    "block_mask was built for 20 queries and 39 keys": {"block_mask": ranges(20, 39)},
    "got (1, 1, 2, 4)": {"block_mask": ranges(20, 49)},
    "got (3, 1, 2, 3)": {"block_mask": mask(3, 1, 2, 3)},
    "block_mask must be on cpu like q, got meta; use block_mask.to": {"block_mask": mask(2, 3).to("meta")},
    "window's left bound must be an int or have shape (4,), got (2,)": {"window": (PAIR, 0)},
    "sink_tokens must be at least 0, got -1": {"sink_tokens": -1},
    "sink_tokens must be at least 0, got [-1, 0, 1, 2]": {"sink_tokens": FOUR - 2},
    "scale must be finite in float32, got nan": {"scale": torch.nan},
    "scale must be finite in float32, got 1e+39": {"scale": 1e39},
    "softcap must be positive, or None or 0 for off; got -1.0": {"softcap": -1},
    "bias must broadcast to (B, H, Sq, Sk) = (2, 4, 20, 40), got shape (1, 1, 40, 20)": {"bias": torch.ones(40, 20)},
    "got shape (1, 1, 1, 1, 1)": {"bias": torch.ones(1, 1, 1, 1, 1)},
    "alibi_slopes must have shape (4,) or (2, 4), got (3, 4)": {"alibi_slopes": torch.ones(3, 4)},
    "alibi_slopes receives no gradient": {"alibi_slopes": torch.ones(4, requires_grad=True)},
    "sink_logits must have shape (4,), got (2,)": {"sink_logits": torch.ones(2)},
    "dropout must be at least 0 and below 1, got 1.0": {"dropout": 1},
    "seed_offset must have shape (2,), got (4,)": {"seed_offset": FOUR},
    "precision must be one of ieee, tf32, fp16, bf16, int8; got 'fp8'": {"precision": "fp8"},
}
PACKED_TYPE_ERRORS = {
    "cu_seqlens_q must be a tensor, got list": {"cu_seqlens_q": [0, 5, 20]},
    "cu_seqlens_k must have dtype torch.int32 or torch.int64": {"cu_seqlens_k": PAIR.float()},
    "max_seqlen_q must be an int, got a tensor on meta; read it once with": {"max_seqlen_q": PAIR[0].to("meta")},
}
PACKED_VALUE_ERRORS = {
    "q must be (tokens, heads, dim), got shape (2, 20, 4, 8)": {"q": Q},
    "cu_seqlens_q must have shape (batch + 1,), got (0,)": {"cu_seqlens_q": PAIR[:0]},
    "cu_seqlens_k must have 3 entries like cu_seqlens_q, got 2": {"cu_seqlens_k": PAIR},
    "cu_seqlens_q must not decrease, but entry 1 is 9 and the next 5": {"cu_seqlens_q": torch.tensor([0, 9, 5])},
    "cu_seqlens_k must lie within k's 40 tokens, got 0 to 41": {"cu_seqlens_k": torch.tensor([0, 30, 41])},
    "cu_seqlens_q must lie within q's 20 tokens": {"cu_seqlens_q": torch.tensor([0, 5, 2**32 + 20])},
    "max_seqlen_k must be at least the longest sequence, 30, got 29": {"max_seqlen_k": 29},
    "block_mask covers 29 tokens of k, but a sequence has 30": {"block_mask": ranges(15, 29)},
    "must have shape (2, 4, 1, 2) for 15 queries and 30 keys": {"block_mask": mask(2, 2)},
    "max_seqlen_q must be at least 0, got -1": {"max_seqlen_q": -1},
}
CASES = [
    pytest.param(function, arguments | wrong, error, message, id=message)
    for function, arguments, error, table in (
        (sparsetile.attention, BATCHED, TypeError, TYPE_ERRORS),
        (sparsetile.attention, BATCHED, ValueError, VALUE_ERRORS),
        (sparsetile.attention_varlen, PACKED, TypeError, PACKED_TYPE_ERRORS),
        (sparsetile.attention_varlen, PACKED, ValueError, PACKED_VALUE_ERRORS),
    )
    for message, wrong in table.items()
]


@pytest.mark.parametrize(("function", "arguments", "error", "message"), CASES)
def test_errors(function, arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        function(**arguments)


def test_a_wrong_precision_variable_is_named(monkeypatch):
    monkeypatch.setenv("SPARSETILE_ATTENTION_PRECISION", "half")
    with pytest.raises(ValueError, match=r"SPARSETILE_ATTENTION_PRECISION must be one of .* got 'half'"):
        sparsetile.attention(**BATCHED)


def test_a_wrong_argument_advances_no_generator():
    before = torch.get_rng_state()
    with pytest.raises(ValueError, match="precision"):
        sparsetile.attention(**BATCHED, dropout=0.5, precision="fp8")
    assert torch.equal(torch.get_rng_state(), before)


def test_numpy_numbers_and_scalar_tensors_are_taken():
    q = torch.randn(1, 20, 2, 8)
    out = sparsetile.attention(q, q, q, window=[np.int32(3), PAIR[0]], sink_tokens=PAIR[1], scale=np.float32(0.5))
    assert torch.equal(out, sparsetile.attention(q, q, q, window=(3, 1), sink_tokens=2, scale=0.5))


@pytest.mark.parametrize(
    ("shape", "p", "error", "message"),
    [
        ((1, 2, 3), 0.1, ValueError, "shape must be four sizes"),
        ((1, 1, -2, 3), 0.1, ValueError, "each size in shape must be at least 0, got -2"),
        ((1, 1, 2.0, 3), 0.1, TypeError, "each size in shape must be an int, got float"),
        ((1, 1, 2, 3), -0.1, ValueError, "p must be at least 0 and below 1, got -0.1"),
    ],
)
def test_dropout_mask_errors(shape, p, error, message):
    with pytest.raises(error, match=message):
        sparsetile.dropout_mask(PAIR, shape, p)


def test_a_generator_for_another_device_is_refused():
    with pytest.raises(ValueError, match=r"generator is on cpu; use torch.Generator\(device='cuda'\)"):
        sparsetile.dropout_state("cuda", torch.Generator())
