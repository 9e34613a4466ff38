"""Sparse prefill attends to exactly the chosen keys, and counts them truly."""

import copy

import pytest
import torch
from transformers import AutoModel, DynamicCache, StaticCache

import sparsetile
from sparsetile.integrations.transformers import sparse_prefill
from sparsetile.integrations.transformers.architectures import logger
from tests.integrations.transformers.models import assert_close, multimodal, packed, padded, real_tokens, tiny, twins

BLOCK, TOKENS = 16, 100
SMALL = {"block_size": BLOCK, "min_tokens": 20}
SETTINGS = {
    "antidiagonal": {"top_p": 0.5, "stride": 8, "local_tokens": 18},
    "pooled": {"top_k": 3, "local_tokens": 1},
    "streaming": {"sink_tokens": 3, "local_tokens": 20, "heads": [0, 2, 3]},
}
each_method = pytest.mark.parametrize("method", SETTINGS)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def eager_with(model, ids, keep):
    """`keep` is `(B or 1, H, S, S)`."""
    return model(ids, attention_mask=torch.where(keep.tril(), 0.0, torch.finfo(torch.float32).min)).logits


def share_of_blocks(keep):
    def blocks(pairs):
        return torch.nn.functional.max_pool2d(pairs.tril().float(), BLOCK, ceil_mode=True).sum().item()

    return blocks(keep) / blocks(torch.ones_like(keep))


def streaming_pairs(device):
    index = torch.arange(TOKENS, device=device)
    keep = ((index < 3) | (index[:, None] - index < 20)).repeat(1, 4, 1, 1)
    keep[:, 1] = True
    return keep


def test_streaming_heads_match_eager_attention_with_their_mask(device):
    eager, ours = twins("llama", device)
    ids, keep = padded("no mask", TOKENS, device)["input_ids"], streaming_pairs(device)
    prefill = sparse_prefill(ours, "streaming", **SETTINGS["streaming"], **SMALL)
    assert_close(ours(ids).logits, eager_with(eager, ids, keep))
    assert prefill.density == pytest.approx(share_of_blocks(keep))
    assert prefill.density < 0.95


@pytest.mark.parametrize("method", ["antidiagonal", "pooled"])
def test_selected_blocks_match_eager_attention_with_their_mask(device, monkeypatch, method):
    eager, ours = twins("llama", device, num_hidden_layers=1)
    ids, calls, select = padded("no mask", TOKENS, device)["input_ids"], [], sparsetile.select_blocks
    prefill = sparse_prefill(ours, method, **SETTINGS[method], **SMALL)
    monkeypatch.setattr(
        sparsetile, "select_blocks", lambda q, k, **options: calls.append((q, k)) or select(q, k, **options)
    )
    result = ours(ids).logits
    (call,) = calls
    settings = dict(SETTINGS[method])
    local_blocks = {1: 1, 18: 3}[settings.pop("local_tokens")]  # 17 tokens before a block's first are two blocks back.
    local = sparsetile.BlockMask.streaming(TOKENS, TOKENS, sink_blocks=0, local_blocks=local_blocks, block_size=BLOCK)
    blocks = (select(*call, method=method, causal=True, block_size=BLOCK, **settings) | local.to(device)).to_dense()
    keep = blocks.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)[..., :TOKENS, :TOKENS]
    assert_close(result, eager_with(eager, ids, keep))
    assert prefill.density == pytest.approx(share_of_blocks(keep))
    assert prefill.density < 0.95


@each_method
@pytest.mark.parametrize("layout", ["left", "right", "holes", "packed"])
def test_a_sequence_is_treated_as_if_it_were_alone(device, method, layout):
    model = tiny("llama", device)
    prefill = sparse_prefill(model, method, **SETTINGS[method], **SMALL)
    inputs = packed([[70, 30], [100]], device) if layout == "packed" else padded(layout, TOKENS, device)
    real = real_tokens(inputs)
    inputs.setdefault("position_ids", (real.cumsum(1) - 1).clamp(min=0))
    together, density = model(**inputs).logits[real], prefill.density
    prefill.reset()
    lengths = [70, 30, 100] if layout == "packed" else real.sum(1).tolist()
    assert_close(together, torch.cat([model(ids[None]).logits[0] for ids in inputs["input_ids"][real].split(lengths)]))
    assert density == prefill.density < 1


@each_method
def test_a_prompt_in_pieces_and_a_static_cache_keep_the_same_blocks(device, method):
    model, ids = tiny("llama", device), padded("no mask", TOKENS, device)["input_ids"]
    prefill = sparse_prefill(model, method, **SETTINGS[method], **SMALL)
    whole, density = model(ids).logits, prefill.density
    for cache in (DynamicCache(config=model.config), StaticCache(model.config, max_cache_len=150)):
        prefill.reset()
        assert_close(torch.cat([model(piece, past_key_values=cache).logits for piece in ids.split(64, 1)], 1), whole)
        assert prefill.density == density


def test_the_default_is_the_recommended_setting(device):
    model = tiny("llama", device, num_hidden_layers=1, initializer_range=0.6)
    ids, densities = padded("no mask", 400, device)["input_ids"][:1], []
    for options in ({}, {"top_p": 0.98, "local_tokens": 128}, {"top_p": 0.9}):
        with sparse_prefill(model, **options, **SMALL) as prefill:
            model(ids)
        densities.append(prefill.density)
    assert densities[0] == densities[1] > densities[2]


def test_decoding_sees_the_whole_cache(device):
    eager, ours = twins("llama", device)
    ids, keep = padded("no mask", TOKENS, device)["input_ids"], streaming_pairs(device)
    sparse_prefill(ours, "streaming", **SETTINGS["streaming"], **SMALL)
    result = ours.generate(ids[:, :-3], max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    keep[:, :, -3:] = True
    assert_close(torch.stack(result.logits, 1), eager_with(eager, result.sequences, keep)[:, -4:-1])


def test_short_prompts_training_and_removal_are_exact(device):
    eager, ours = twins("llama", device)
    ids = padded("no mask", TOKENS, device)["input_ids"]
    exact = eager(ids).logits
    with sparse_prefill(ours, top_k=2, local_tokens=1, block_size=BLOCK, min_tokens=TOKENS) as prefill:
        assert_close(ours(ids[:, :-1]).logits, exact[:, :-1])
        assert_close(ours.train()(ids).logits, exact)
        assert (prefill.density, prefill.sparse_calls, prefill.exact_calls) == (None, 0, 4)
        assert (ours.eval()(ids).logits - exact).abs().max() > 0.1
    assert_close(ours(ids).logits, exact)
    assert repr(prefill) == (
        "SparsePrefill(2 layers; 2 sparse calls; 46.4% of the blocks kept; "  # 13 of 28
        "2 exact calls because the model is training; 2 exact calls because no sequence has min_tokens keys)"
    )


def test_removal_brings_back_the_attention_implementation(device):
    model = multimodal("paligemma", device)[0]
    model.set_attn_implementation({"": "sdpa", "text_config": "sdpa", "vision_config": "eager"})
    configs = model.config, model.config.text_config, model.config.vision_config
    model.model.language_model.layers[0].self_attn.is_causal = True  # Its text is bidirectional by default.
    with sparse_prefill(model):
        assert model.config.text_config._attn_implementation == "sparsetile"
    assert [config._attn_implementation for config in configs] == ["sdpa", "sdpa", "eager"]


@pytest.mark.parametrize("first_out", ["inner", "outer"])
def test_removal_brings_back_the_other_setting(device, first_out):
    model, ids = tiny("llama", device), padded("no mask", TOKENS, device)["input_ids"]
    settings, results = {}, {}
    for name, method in (("outer", "streaming"), ("inner", "pooled")):
        settings[name] = sparse_prefill(model, method, **SETTINGS[method], **SMALL)
        results[name] = model(ids).logits
    removed = settings.pop(first_out)
    ((name, remaining),) = settings.items()
    for _ in range(2):
        removed.remove()
        assert torch.equal(model(ids).logits, results[name])
    remaining.remove()
    assert model.config._attn_implementation == "eager"


def test_removal_leaves_an_implementation_that_was_chosen_since():
    model = tiny("llama", "cpu")
    with sparse_prefill(model):
        model.set_attn_implementation("sdpa")
    assert model.config._attn_implementation == "sdpa"


@each_method
@pytest.mark.parametrize("layout", ["left", "packed"])
def test_a_short_prompt_beside_a_long_one_stays_exact(device, method, layout):
    eager, ours = twins("llama", device)
    prefill = sparse_prefill(ours, method, **SETTINGS[method], block_size=BLOCK, min_tokens=90)
    inputs = packed([[100, 80, 50]], device) if layout == "packed" else padded(layout, TOKENS, device)
    real = real_tokens(inputs)
    result, density = ours(**inputs).logits[real], prefill.density
    assert_close(result[100:], eager(**inputs).logits[real][100:])
    prefill.reset()
    assert_close(result[:100], ours(inputs["input_ids"][:1, :100]).logits[0])
    assert density == prefill.density < 1


@each_method
def test_prompts_that_only_padding_makes_long_count_as_exact(device, method):
    eager, ours = twins("llama", device)
    prefill = sparse_prefill(ours, method, **SETTINGS[method], block_size=BLOCK, min_tokens=90)
    inputs = {name: rows[1:] for name, rows in padded("left", TOKENS, device).items()}
    assert_close(*(model(**inputs).logits[real_tokens(inputs)] for model in (ours, eager)))
    assert (prefill.density, prefill.exact_reasons) == (None, {"no sequence has min_tokens keys": 2})


@each_method
def test_a_short_second_turn_beside_a_long_one_is_as_it_is_alone(device, method):
    model, ids = tiny("llama", device), padded("no mask", 130, device)["input_ids"][:2]
    sparse_prefill(model, method, **SETTINGS[method], **SMALL)
    real = torch.ones_like(ids)
    real[1, 110:] = 0
    together, alone = DynamicCache(config=model.config), DynamicCache(config=model.config)
    model(ids[:, :100], past_key_values=together)
    model(ids[1:, :100], past_key_values=alone)
    result = model(ids[:, 100:], attention_mask=real, past_key_values=together).logits[1:, :10]
    assert_close(result, model(ids[1:, 100:110], past_key_values=alone).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_keys_make_a_chunk_sparse_not_its_own_length(device, cache):
    model, ids = tiny("llama", device, num_hidden_layers=1), padded("no mask", 128, device)["input_ids"]
    prefill = sparse_prefill(model, top_k=2, local_tokens=1, block_size=BLOCK, min_tokens=64)
    model.generate(ids, prefill_chunk_size=32, max_new_tokens=2, cache_implementation=cache, disable_compile=True)
    assert prefill.exact_reasons == {"no sequence has min_tokens keys": 1, "they have at most 16 new tokens": 1}
    assert (prefill.sparse_calls, prefill.density) == (3, 12 / 33)


def with_adapters(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).eval()


def test_a_model_with_adapters(device):
    adapted, ids = with_adapters(tiny("llama", device)), padded("no mask", TOKENS, device)["input_ids"]
    merged = copy.deepcopy(adapted).merge_and_unload()
    prefill, _ = (sparse_prefill(model, **SETTINGS["antidiagonal"], **SMALL) for model in (adapted, merged))
    assert_close(adapted(ids).logits, merged(ids).logits)
    assert prefill.sparse_calls == 2
    prefill.remove()
    assert adapted.config._attn_implementation == "eager"


@pytest.mark.parametrize("method", ["antidiagonal", "pooled"])
@pytest.mark.parametrize("way", ["keyword", "position", "forward", "adapters", "adapters added later", "inner model"])
def test_with_labels_no_prediction_depends_on_a_later_token(device, method, way):
    model, ids = tiny("llama", device), padded("no mask", 128, device)["input_ids"]
    model = with_adapters(model) if way == "adapters" else model
    prefill = sparse_prefill(model.model if way == "inner model" else model, method, top_k=3, local_tokens=1, **SMALL)
    model = with_adapters(model) if way == "adapters added later" else model
    changed = torch.cat((ids[:, :115], ids[:, 115:] % 63 + 1), 1)

    def scored(tokens):
        if way == "position":
            return model(tokens, None, None, None, None, tokens).logits
        return (model.forward if way == "forward" else model)(tokens, labels=tokens).logits

    model(ids)  # A pass without labels leaves nothing behind.
    assert_close(scored(changed)[:, :115], scored(ids)[:, :115])
    assert prefill.density < 0.7
    if way in ("keyword", "adapters"):
        assert (model(changed).logits - model(ids).logits)[:, :115].abs().max() > 0.01


def test_layers_have_their_own_settings(device):
    model, ids = tiny("llama", device, num_hidden_layers=3), padded("no mask", TOKENS, device)["input_ids"]
    exact = model(ids, output_hidden_states=True).hidden_states
    first = sparse_prefill(model, top_k=2, local_tokens=1, layers=[1, 2], **SMALL)
    second = sparse_prefill(model, "pooled", top_p=[1.0] * 4, layers=[-1], **SMALL)
    states = model(ids, output_hidden_states=True).hidden_states
    assert (first.layer_densities, second.layer_densities) == ({1: 13 / 28}, {2: 1.0})
    assert_close(states[1], exact[1])
    assert_close(copy.deepcopy(model)(ids, output_hidden_states=True).hidden_states, states)
    first.remove()
    second.reset()
    assert_close(model(ids, output_hidden_states=True).hidden_states, exact)
    assert second.layer_densities == {2: 1.0}


def test_each_head_may_have_its_own_top_k(device):
    model, ids = tiny("llama", device), padded("no mask", TOKENS, device)["input_ids"]
    prefill = sparse_prefill(model, top_k=torch.tensor([2, 7, 2, 2], device=device), local_tokens=1, **SMALL)
    model(ids)
    assert prefill.density == (3 * 13 + 28) / (4 * 28)


def test_layers_that_stay_exact_say_why(device, monkeypatch):
    model, ids = tiny("gemma2", device), padded("no mask", TOKENS, device)["input_ids"]
    prefill, warnings = sparse_prefill(model, top_k=2, local_tokens=1, **SMALL), []
    monkeypatch.setattr(logger, "warning_once", warnings.append)
    model(ids, attention_mask=torch.zeros(1, 1, TOKENS, TOKENS, device=device))
    assert prefill.density is None
    assert "sparse prefill was skipped" in warnings[0]
    model(ids)
    assert list(prefill.layer_densities) == [model.config.layer_types.index("full_attention")]
    assert prefill.exact_reasons == {"they need a bias": 2, "the layer has a sliding window": 1}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "magic"}, ValueError, "method must be one of antidiagonal, pooled, streaming"),
        ({"top_p": 1.5}, ValueError, "top_p"),
        ({"top_p": torch.ones(3)}, ValueError, "top_p"),
        ({"stride": 3}, ValueError, "stride"),
        ({"block_size": 100}, ValueError, "block_size"),
        ({"heads": [0]}, ValueError, "heads has no meaning for method='antidiagonal'"),
        ({"method": "streaming", "top_p": 0.9}, ValueError, "top_p has no meaning"),
        ({"method": "streaming", "local_tokens": 0}, ValueError, "local_tokens must be at least 1"),
        ({"method": "streaming", "heads": [4]}, ValueError, "some of the model's 4 heads"),
        ({"method": "streaming", "heads": torch.ones(4, dtype=torch.bool)}, TypeError, "each of heads must be an int"),
        ({"layers": [2]}, ValueError, "some of the model's 2 layers"),
        ({"layers": []}, ValueError, "some of the model's 2 layers"),
        ({"layers": 1}, TypeError, "layers must be a list"),
        ({"min_tokens": 1}, ValueError, "min_tokens must be at least 17"),
    ],
)
def test_bad_settings_are_refused_and_change_nothing(options, error, message):
    model = tiny("llama", "cpu")
    with pytest.raises(error, match=message):
        sparse_prefill(model, **options)
    assert model.config._attn_implementation == "eager"


def test_an_encoder_is_refused():
    with pytest.raises(ValueError, match="BertModel has no causal attention layer"):
        sparse_prefill(tiny("bert", "cpu", auto=AutoModel))
