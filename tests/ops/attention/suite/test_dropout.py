"""Dropout's mask, that every back end draws it, and where its random state comes from."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sparsetile
from tests.ops.attention.oracle import check_attention
from tests.ops.attention.suite.problems import HOPPER, assert_alike, capture, on

WORD = 2**32


def philox(counter, key, rounds):
    """Philox-4x32 on Python integers."""
    for turn in range(rounds):
        (high0, low0), (high1, low1) = divmod(counter[0] * 0xD2511F53, WORD), divmod(counter[2] * 0xCD9E8D57, WORD)
        key0, key1 = (key[0] + turn * 0x9E3779B9) % WORD, (key[1] + turn * 0xBB67AE85) % WORD
        counter = (high1 ^ counter[1] ^ key0, low1, high0 ^ counter[3] ^ key1, low0)
    return counter


def random_bits(seed, offset, b, h, i, j):
    key = philox((offset % WORD, offset // WORD % WORD, 0, 0), (seed % WORD, seed // WORD % WORD), 7)
    words = philox((j // 16 * 4 + j % 8 // 2, i // 16 * 8 + i % 8, b, h), key, 7)
    return words[i // 8 % 2 + 2 * (j // 8 % 2)] >> 16 * (j % 2) & 0xFFFF


def revealing(make):
    """Inputs whose output, `(B, Sq, H, Sk)`, is the dropout mask over `(1 - p) * Sk`."""
    q, k, v = make.qkv(70, make.dim)
    return q.zero_(), k, torch.eye(make.dim).to(v)[:, None].expand_as(v).clone()


def assert_backward_used_the_same_mask(out, grad_v):
    """For the inputs of `revealing`, after `out.sum()` was differentiated."""
    expected = out.float().sum(1).unflatten(1, (grad_v.shape[2], -1)).sum(2).mT
    assert_alike(grad_v[..., 0], expected.to(grad_v.dtype))


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((WORD - 1,) * 4, (WORD - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    ],
)
def test_scalar_philox_gives_the_published_answers_at_ten_rounds(counter, key, expected):
    assert philox(counter, key, 10) == expected


@pytest.mark.parametrize(("seed", "offset"), [(0, 0), (2**62 + 12345, 2**40 + 3), (-1, -(2**63))])
def test_mask_follows_its_definition(device, seed, offset):
    mask = sparsetile.dropout_mask(torch.tensor([seed, offset], device=device), (2, 2, 19, 35), 0.3)
    places = torch.ones_like(mask).nonzero().tolist()
    assert mask.flatten().tolist() == [random_bits(seed, offset, *at) >= round(0.3 * 65536) for at in places]


@pytest.mark.parametrize("p", [0.001, 0.17, 0.9])
def test_rate(p):
    mask = sparsetile.dropout_mask(torch.tensor([1, 2]), (2, 2, 512, 512), p)
    assert abs(1 - mask.float().mean() - p) < 4 * (p * (1 - p) / mask.numel()) ** 0.5


@pytest.mark.parametrize(("dim", "shift"), [(0, 1), (1, 1), (2, 1), (2, 8), (2, 16), (3, 1), (3, 8), (3, 16)])
def test_neighbouring_entries_are_independent(dim, shift):
    mask = sparsetile.dropout_mask(torch.tensor([1, 2]), (3, 3, 128, 128), 0.5)
    assert abs((mask == mask.roll(shift, dim)).float().mean() - 0.5) < 2 / mask.numel() ** 0.5


@on()
def test_attention_draws_exactly_that_mask(make):
    state = torch.tensor([-5, 2**45 + 1])
    out = sparsetile.attention(*revealing(make), dropout=0.3, seed_offset=state).transpose(1, 2)
    assert torch.equal(out.cpu() != 0, sparsetile.dropout_mask(state, out.shape, 0.3))


@on("torch", *HOPPER)
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("deterministic", [False, True])
def test_backward_regenerates_the_mask_over_many_tiles(make, block, deterministic):
    options = {"dropout": 0.5, "seed_offset": torch.tensor([3, 4]), "deterministic": deterministic}
    check_attention(*make.qkv(500, 700), block_mask=make.mask(500, 700, block=block), **options)


@on()
def test_default_generator_advances_and_can_be_seeded(make):
    run = partial(sparsetile.attention, *revealing(make), dropout=0.3)
    torch.manual_seed(1)
    first, second = run(), run()
    torch.manual_seed(1)
    assert torch.equal(run(), first)
    assert not torch.equal(second, first)


@on()
def test_own_generator_or_fixed_state_leaves_the_default_one_alone(make):
    run = partial(sparsetile.attention, *revealing(make), dropout=0.3)
    default_state = torch.cuda.get_rng_state if make.device.type == "cuda" else torch.get_rng_state
    before, generator = default_state(), torch.Generator(make.device).manual_seed(5)
    first, second = run(generator=generator), run(generator=generator)
    state = sparsetile.dropout_state(make.device, generator.manual_seed(5))
    assert torch.equal(run(seed_offset=state), first)
    assert not torch.equal(second, first)
    assert torch.equal(default_state(), before)


@on()
@pytest.mark.parametrize("mode", ["plain", "checkpoint", "reentrant", "compiled", "compiled checkpoint"])
def test_gradients_use_the_mask_of_forward(make, mode):
    def run(q, k, v):
        return sparsetile.attention(q, k, v, dropout=0.5)

    def checkpointed(q, k, v):
        return checkpoint(run, q, k, v, use_reentrant=mode == "reentrant")

    function = run if mode in ("plain", "compiled") else checkpointed
    if "compiled" in mode:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    q, k, v = revealing(make)
    out = function(q, k, v.requires_grad_())
    assert not torch.equal(function(q, k, v), out)
    out.sum().backward()
    assert_backward_used_the_same_mask(out, v.grad)


@on("torch", "hopper-128")
def test_gradients_use_the_mask_of_forward_under_inductor_with_checkpointing(make):
    @torch.compile(fullgraph=True)
    def function(q, k, v):
        return checkpoint(lambda *inputs: sparsetile.attention(*inputs, dropout=0.5), q, k, v, use_reentrant=False)

    q, k, v = revealing(make)
    out = function(q, k, v.requires_grad_())
    assert not torch.equal(function(q, k, v), out)
    out.sum().backward()
    assert_backward_used_the_same_mask(out, v.grad)


@on("portable-cuda", *HOPPER)
def test_each_graph_replay_draws_a_new_mask(make):
    q, k, v = revealing(make)

    def step():
        leaf = v.detach().requires_grad_()
        out = sparsetile.attention(q, k, leaf, dropout=0.5)
        return out.detach(), torch.autograd.grad(out.sum(), leaf)[0]

    graph, (out, grad_v) = capture(step)
    masks = []
    for _ in range(2):
        graph.replay()
        assert_backward_used_the_same_mask(out, grad_v)
        masks.append(out != 0)
    assert 0.4 < (masks[0] == masks[1]).float().mean() < 0.6
