"""Every mask function that transformers composes gives SDPA's pairs, without a tensor of all of them."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModel, masking_utils
from transformers.masking_utils import and_masks, causal_mask_function, or_masks

import sparsetile
from sparsetile.integrations.transformers import sparse_prefill
from sparsetile.integrations.transformers.attention import attention_forward
from sparsetile.integrations.transformers.masks import LazyMask, make_mask
from sparsetile.ops.attention.mask_building import pairs
from tests.integrations.transformers.models import (
    assert_close,
    flattened,
    multimodal,
    packed,
    padded,
    real_tokens,
    tiny,
    twins,
)

TOKENS = 40


def labels(device, *runs):
    """From pairs of a label and a length."""
    return torch.tensor([label for label, length in runs for _ in range(length)], device=device).expand(3, -1)


def function_for(name, device):
    images = masking_utils.blockwise_overlay(labels(device, (-1, 3), (0, 9), (1, 4), (-1, 8), (2, 13), (-1, 3)))
    recurring = labels(device, (0, 10), (1, 15), (0, 15))
    everything, chosen = masking_utils.bidirectional_mask_function, torch.arange(TOKENS, device=device) % 7 == 0
    return {
        "chunks": masking_utils.chunked_causal_mask_function(12, torch.tensor([0, 8, 20], device=device)),
        "images": or_masks(causal_mask_function, images),
        "images in a window": and_masks(
            or_masks(causal_mask_function, images), masking_utils.sliding_window_overlay(6)
        ),
        "window": masking_utils.sliding_window_bidirectional_mask_function(5),
        "texts": and_masks(everything, masking_utils.packed_sequence_mask_function(labels(device, (4, 25), (2, 15)))),
        "a block in two parts": or_masks(
            causal_mask_function, masking_utils.blockwise_overlay(recurring - 1 + recurring.eq(0) * 5)
        ),
        "a text in two parts": and_masks(everything, masking_utils.packed_sequence_mask_function(recurring)),
        "its own": or_masks(causal_mask_function, lambda b, h, i, j: chosen[j] & (b > 0)),
    }[name]


RANGES = ["chunks", "images", "images in a window", "window", "texts"]
OTHERS = ["a block in two parts", "a text in two parts", "its own"]


@pytest.mark.parametrize("name", RANGES + OTHERS)
@pytest.mark.parametrize("padding", ["no mask", "both", "holes"])
@pytest.mark.parametrize("cache", ["none", "sliding", "static"])
def test_the_pairs_are_those_of_sdpa(name, padding, cache):
    device = torch.device("cpu")  # The kernels have their own tests of each kind of mask.
    real = padded(padding, TOKENS, device).get("attention_mask")
    queries, keys, q_offset, kv_offset = {
        "none": (TOKENS, TOKENS, 0, 0),
        "sliding": (20, 33, 20, 7),
        "static": (20, TOKENS, torch.tensor(11, device=device), 0),
    }[cache]
    arguments = 3, queries, keys, q_offset, kv_offset, function_for(name, device), None if real is None else real.bool()
    options = {"config": tiny("llama", "cpu").config, "device": device, "allow_is_causal_skip": False}
    options["use_vmap"] = name in ("a text in two parts", "its own", "images in a window")
    mask, expected = make_mask(*arguments, **options), masking_utils.sdpa_mask(*arguments, **options)
    q, k, v = (torch.randn(3, 2, count, 16, device=device) for count in (queries, keys, keys))
    out = attention_forward(torch.nn.Identity(), q, k, v, mask)[0].transpose(1, 2)
    assert isinstance(mask, LazyMask) and not mask.was_built()
    assert name not in RANGES or mask.visibility.rule.pairs is None or mask.visibility.rule.pairs.keep is None
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, expected))
    assert torch.equal(mask.to(device), expected)


def test_a_function_that_only_broadcasts(device):
    def dilated(b, h, i, j):
        return (i - j).expand(-1, -1, i.shape[2], j.shape[3]) % 3 == 0

    arguments, config = (2, TOKENS, TOKENS, 0, 0, dilated), tiny("llama", "cpu").config
    options = {"config": config, "device": device, "allow_is_causal_skip": False}
    assert torch.equal(make_mask(*arguments, **options), masking_utils.sdpa_mask(*arguments, **options))


def with_an_image(kind, padding, tokens, device):
    inputs = padded(padding, tokens, device)
    ids, start = inputs["input_ids"].clamp_(max=60), tokens // 2 + 1
    ids[:, start : start + 4] = 63
    types = ids == 63
    if kind == "paligemma":  # Its processor gives padding the type of the prefix.
        types = (torch.arange(tokens, device=device) > start + 5) & real_tokens(inputs)
    return {**inputs, "token_type_ids": types.long(), "pixel_values": torch.randn(3, 3, 8, 8, device=device)}


def case(name, tokens, device):
    """Twins, and their inputs."""
    kind, _, padding = name.partition(", ")
    if kind == "gemma3":
        models = multimodal(kind, device, sliding_window=6, layer_types=["sliding_attention", "full_attention"])
    elif kind == "paligemma":
        models = multimodal(kind, device, use_bidirectional_attention=False)
    else:
        models = twins(kind, device, **({"auto": AutoModel, "local_attention": 8} if kind == "modernbert" else {}))
    if padding == "packed":
        return models, packed([[tokens - 15, 15]], device)
    multi = kind in ("gemma3", "paligemma")
    return models, with_an_image(kind, padding, tokens, device) if multi else padded(padding, tokens, device)


CASES = [
    *("llama4_text, left", "llama4_text, holes", "llama4_text, packed", "gemma3, left", "gemma3, right"),
    *("paligemma, left", "paligemma, right", "modernbert, both", "modernbert, holes", "mistral, holes"),
]


@pytest.mark.parametrize("name", CASES)
def test_models_match_eager_attention(device, name):
    (eager, ours), inputs = case(name, TOKENS, device)
    compared = real_tokens(inputs) | name.endswith("paligemma, right")
    assert_close(ours(**inputs)[0][compared], eager(**inputs)[0][compared])


class Largest(TorchFunctionMode):
    elements = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


@pytest.mark.parametrize("name", [*CASES, "a collator's bounds with padding", "its own function"])
@torch.no_grad()
def test_no_tensor_of_all_pairs_is_built(device, monkeypatch, name):
    tokens = 1500
    monkeypatch.setattr(sparsetile, "attention", lambda q, *_, **__: q)
    monkeypatch.setattr(sparsetile, "attention_varlen", lambda q, *_, **__: q)
    monkeypatch.setattr(pairs, "PAIRS_AT_ONCE", 2**18)
    (_, model), inputs = case(name if name in CASES else "llama, left", tokens, device)
    if name.endswith("padding"):
        inputs = flattened([[3] * 1000, [4] * 490, [0] * 10], device)
        inputs["attention_mask"] = inputs["input_ids"] != 0
    with Largest() as largest:
        if name == "its own function":
            embeddings = torch.empty(3, tokens, 1, device=device)
            inputs["attention_mask"] = masking_utils.create_causal_mask(
                model.config,
                embeddings,
                inputs["attention_mask"],
                None,
                and_mask_function=lambda b, h, i, j: i - j < 99,
            )
        model(**inputs)
    assert tokens < largest.elements < tokens**2 // 2


@torch.no_grad()
def test_sparse_prefill_leaves_chunked_layers_exact(device):
    model = tiny("llama4_text", device, no_rope_layers=[1, 0])
    prefill = sparse_prefill(model, top_k=2, local_tokens=1, block_size=16, min_tokens=20)
    model(**padded("left", 100, device))
    assert list(prefill.layer_densities) == [1]
    assert prefill.exact_reasons == {"the mask has chunks, a prefix or another pattern of its own": 1}
