"""The masks that cut through blocks, and the forms in which each contender gets them."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from sparsetile.bench.attention import peers
from sparsetile.bench.attention.cases import Case, make_problem
from sparsetile.bench.attention.jobs import Checker
from sparsetile.bench.attention.masks import block_mask
from sparsetile.bench.attention.pairs import LENGTH, MASKS, pair_mask

CPU = torch.device("cpu")


def problem_of(name, length):
    return make_problem(Case(1, length, 2, 16, torch.float32, mask=name), CPU)


@pytest.mark.parametrize(
    ("name", "query", "keys"),
    [
        ("prefix", 5, range(3000)),
        ("prefix", 3000, range(3001)),
        ("frames", 1559, range(1560)),
        ("frames", 1560, range(3120)),
        ("documents", 150, range(151)),
        ("neighbourhood", 20 * 128 + 2, [128 * y + x for y in range(14, 27) for x in range(9)]),
    ],
)
def test_a_query_sees_the_documented_keys(name, query, keys):
    assert pair_mask(name, LENGTH, CPU).sees(torch.tensor([query]), LENGTH)[0].nonzero()[:, 0].tolist() == list(keys)


@pytest.mark.parametrize("name", MASKS)
def test_our_mask_and_the_work_follow_the_rule(name):
    problem = problem_of(name, 300)
    seen = problem.pairs.sees(torch.arange(300), 300)
    assert seen.any(1).all() and not seen.all() and not torch.equal(seen, torch.ones_like(seen).tril())
    assert torch.equal(block_mask(problem).to_tokens(300, 300)[0, 0], seen)
    assert problem.work().flops == 4 * 16 * 2 * int(seen.sum())


@pytest.mark.parametrize("name", MASKS)
def test_flex_gets_the_mask_that_it_would_build(name):
    problem = problem_of(name, 1400)
    ours, own = peers.flex_pair_mask(problem), create_block_mask(problem.pairs.rule, None, None, 1400, 1400, CPU)
    for part in (
        f"{kind}{side}_{what}" for kind in ("", "full_") for side in ("kv", "q") for what in ("num_blocks", "indices")
    ):
        torch.testing.assert_close(getattr(ours, part), getattr(own, part), check_stride=True)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_each_flex_peer_asks_for_its_back_end(monkeypatch):
    asked = []

    def eager(*qkv, kernel_options, **options):
        asked.append(kernel_options)
        return flex_attention(*qkv, **options)

    monkeypatch.setattr(peers, "_compiled_flex", lambda mode: eager)
    present, _ = peers.find_peers(["flex-triton"], torch.device("cuda"), sparse=False)
    monkeypatch.setattr(peers, "why_missing", lambda *_: None)
    present += peers.find_peers(["flex-fa4"], torch.device("cuda"), sparse=False)[0]
    for peer in present:
        Checker(problem_of("documents", 200)).peer(peer.build)
    assert asked == [{"BACKEND": "TRITON"}, {"BACKEND": "FLASH"}]
