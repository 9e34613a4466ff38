"""Masks that are made inside `torch.compile` give SDPA's pairs, and are no tensors of all pairs."""

import pytest
import torch
from transformers import masking_utils
from transformers.masking_utils import and_masks, causal_mask_function, or_masks

from sparsetile.integrations.transformers import traced
from sparsetile.integrations.transformers.attention import attention_forward
from sparsetile.integrations.transformers.masks import LazyMask, make_mask
from tests.integrations.transformers.models import assert_close, multimodal, packed, padded, real_tokens, tiny, twins

TOKENS = 400


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def labels_of(tokens, device):
    """Two rows of images. In the second, one of them goes on after a gap."""
    labels = torch.full((2, tokens), -1, device=device)
    labels[0, 100:270], labels[1, 20:50], labels[1, 50:60], labels[1, 300:330] = 0, 0, 1, 0
    return labels


def function_for(name, labels):
    if name == "window":
        return masking_utils.sliding_window_causal_mask_function(150)
    if name == "chunks":
        return masking_utils.chunked_causal_mask_function(150, labels[:, 20] + 7)
    if name == "its own":
        return or_masks(causal_mask_function, lambda b, h, i, j: (labels[b, j] == 1) & (i % 3 == 0))
    images = or_masks(causal_mask_function, masking_utils.blockwise_overlay(labels))
    return images if name == "images" else and_masks(images, masking_utils.sliding_window_overlay(150))


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("window", None),
        ("chunks", None),
        ("images", "cut blocks"),
        ("images in a window", "all blocks"),
        ("its own", "cut blocks"),
        pytest.param("images", "all blocks", marks=pytest.mark.exhaustive),
        pytest.param("images in a window", "cut blocks", marks=pytest.mark.exhaustive),
        pytest.param("its own", "all blocks", marks=pytest.mark.exhaustive),
    ],
)
def test_the_pairs_are_those_of_sdpa(device, monkeypatch, name, stored):
    if stored == "cut blocks":
        monkeypatch.setattr(traced, "BLOCKS_WITHOUT_A_WAIT", 0)
    sizes, labels = (2, 300, 390, torch.tensor(90, device=device), 7), labels_of(TOKENS, device)
    real = padded("both", TOKENS, device)["attention_mask"][:2].bool()
    options = {"config": tiny("llama", "cpu").config, "device": device, "allow_is_causal_skip": stored is None}
    options["use_vmap"] = name in ("images in a window", "its own")
    q, k = (torch.randn(2, 1, count, 16, device=device) for count in sizes[1:3])

    def attend(q, k):
        mask = make_mask(*sizes, function_for(name, labels), real, **options)
        return attention_forward(None, q, k, k, mask)[0].transpose(1, 2), mask

    out, mask = torch.compile(attend, fullgraph=True, backend="eager")(q, k)
    expected = masking_utils.sdpa_mask(*sizes, function_for(name, labels), real, **options)
    assert isinstance(mask, LazyMask) and not mask.was_built()
    assert torch.equal(mask, expected)
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, k, expected))
    parts = mask.visibility.masks.block_mask.parts
    if stored is None:
        assert parts.bits is None
    else:
        assert len(parts.bits) == (24 if stored == "all blocks" else (parts.cuts >= 0).sum() + 1)
        assert (parts.keep == 0).any() and (name == "images in a window" or (parts.cuts < 0)[parts.keep == 1].any())


def test_a_function_from_outside_is_read_again_when_it_changes():
    options = {"config": tiny("llama", "cpu").config}
    compiled = torch.compile(
        lambda function: ~make_mask(1, 20, 20, 0, 0, function, **options), fullgraph=True, backend="eager"
    )
    windows = [masking_utils.sliding_window_causal_mask_function(size) for size in (4, 9, 6)]
    chunks = [masking_utils.chunked_causal_mask_function(6, torch.tensor([padding])) for padding in (0, 2)]
    around = and_masks(masking_utils.sliding_window_bidirectional_overlay(6), causal_mask_function)
    for function in (*windows, around, *chunks):
        expected = masking_utils.sdpa_mask(1, 20, 20, 0, 0, function, allow_is_causal_skip=False)
        assert torch.equal(compiled(function), ~expected)


@pytest.mark.parametrize("case", ["left", "packed"])
def test_a_mask_outlives_a_graph_break(case):
    config = twins("mistral", "cpu")[1].config
    inputs = packed([[20, 10]] * 3, "cpu") if case == "packed" else padded(case, 30, "cpu")

    def make():
        arguments = config, torch.zeros(3, 30, 1), inputs.get("attention_mask"), None
        mask = masking_utils.create_sliding_window_causal_mask(*arguments, position_ids=inputs.get("position_ids"))
        torch._dynamo.graph_break()
        return mask

    mask = torch.compile(make, backend="eager")()
    assert isinstance(mask, LazyMask) and torch.equal(mask, make())


@pytest.mark.parametrize("kind", ["paligemma", pytest.param("gemma3", marks=pytest.mark.exhaustive)])
@torch.no_grad()
def test_a_model_with_an_image_or_a_prefix_compiles_as_one_graph(device, monkeypatch, kind):
    windowed = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    eager, ours = multimodal(kind, device, **(windowed if kind == "gemma3" else {"use_bidirectional_attention": False}))
    inputs, places = {**padded("left", 40, device), "use_cache": False}, torch.arange(40, device=device).expand(3, -1)
    # These types make the mask. With pixels, PyTorch 2.11 cannot compile the model as one graph on any attention.
    inputs["token_type_ids"] = ((places > 22) & (places < 31) if kind == "gemma3" else places > 26).long()
    expected = eager(**inputs).logits
    for owner, name in ((masking_utils, "sdpa_mask"), (masking_utils, "eager_mask"), (LazyMask, "_build")):
        monkeypatch.setattr(owner, name, None)
    result = torch.compile(ours, fullgraph=True, backend="eager")(**inputs).logits
    assert_close(result[real_tokens(inputs)], expected[real_tokens(inputs)])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "dynamic"), [("images", True), ("images in a window", False), ("its own", False)])
def test_inductor_stores_no_answer_for_every_pair(device, name, dynamic):
    tokens, config = 12_000, tiny("llama", "cpu").config
    labels = labels_of(tokens, device)

    def make(labels):
        sizes, options = (2, labels.shape[1], labels.shape[1], 0, 0), {"config": config, "device": device}
        return make_mask(*sizes, function_for(name, labels), use_vmap=name != "images", **options)

    compiled = torch.compile(make, fullgraph=True, dynamic=dynamic)
    parts, expected = (function(labels).visibility.rule.pairs.parts for function in (compiled, make))
    assert torch.equal(parts.keep, expected.keep) and torch.equal(parts.cuts, expected.cuts)
    assert torch.equal(parts.bits[:-1], expected.bits)
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(labels)
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert parts.bits.nbytes <= max(sizes) < 2 * tokens**2 // 16
