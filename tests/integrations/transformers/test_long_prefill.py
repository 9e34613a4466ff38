"""Sparse prefill keeps a selection as it is stored: as lists, and with each packed sequence's own rows."""

import pytest
import torch
from transformers import DynamicCache

import sparsetile
from sparsetile.integrations.transformers import sparse_prefill
from sparsetile.integrations.transformers.attention import attention_forward
from tests.integrations.transformers.models import assert_close, packed, padded, real_tokens, tiny
from tests.ops.attention.masks import short_lists

SETTING = {"top_k": 3, "block_size": 16, "min_tokens": 100, "local_tokens": 18}


@pytest.fixture
def masks(monkeypatch):
    """Those that attention gets."""
    found = []

    def spy(function):
        def call(*arguments, block_mask=None, **keywords):
            found.extend([] if block_mask is None else [block_mask.parts])
            return function(*arguments, block_mask=block_mask, **keywords)

        return call

    for name in ("attention", "attention_varlen"):
        monkeypatch.setattr(sparsetile, name, spy(getattr(sparsetile, name)))
    return found


@pytest.mark.parametrize("layout", ["no mask", "left", "packed", "a short turn"])
def test_lists_give_the_results_of_bytes(device, masks, layout):
    model = tiny("llama", device, num_hidden_layers=1).train()
    prefill = sparse_prefill(model, "pooled", **SETTING, training=True)
    inputs = packed([[90, 1, 209]], device) if layout == "packed" else padded(layout, 300, device)
    if layout == "a short turn":  # This row has few new tokens and many keys, and stays exact.
        inputs["attention_mask"][1, 260:] = 0

    def run():
        prefill.reset()
        if layout == "a short turn":
            ids, real, cache = inputs["input_ids"], inputs["attention_mask"], DynamicCache(config=model.config)
            model(ids[:, :250], attention_mask=real[:, :250], past_key_values=cache)
            logits = model(ids[:, 250:], attention_mask=real, past_key_values=cache).logits[real[:, 250:].bool()]
        else:
            logits = model(**inputs).logits[real_tokens(inputs)]
        return logits, torch.autograd.grad(logits.mean(0).sum(), list(model.parameters())), prefill.density

    expected = run()
    assert not masks[-1].listed
    with short_lists():
        assert_close(run(), expected)
    assert masks[-1].listed and masks[-1].keep.shape[3] == 6


@torch.no_grad()
def test_lists_of_a_padded_batch_compile(device):
    torch._dynamo.reset()
    model, inputs = tiny("llama", device, num_hidden_layers=1), padded("left", 190, device)
    sparse_prefill(model, "pooled", **SETTING)
    expected = model(**inputs).logits
    with short_lists():
        assert_close(torch.compile(model, fullgraph=True, backend="eager")(**inputs).logits, expected)


@torch.no_grad()
def test_short_texts_beside_a_long_one_store_only_their_own_rows(device, masks):
    model = tiny("llama", device, num_hidden_layers=1)
    sparse_prefill(model, "pooled", block_size=16, min_tokens=100)
    model(**packed([[320, *[16] * 20]], device))
    assert masks[0].keep[:, 0].numel() <= (40 + 21) * 20


@torch.no_grad()
def test_a_key_of_nan_shows_in_a_long_prompt(device):
    model = tiny("llama", device, num_hidden_layers=1)
    sparse_prefill(model, "pooled", **SETTING)
    q, k, v = torch.randn(3, 1, 4, 513 * 16, 16, device=device)
    k[:, :, 100] = torch.nan
    out, _ = attention_forward(model.model.layers[0].self_attn, q, k, v)
    assert out[:, 200:].isnan().all()
