"""A precision reaches the calls that can take it, and no others."""

import copy

import pytest
import torch
from transformers import AutoModel

import sparsetile
from sparsetile.integrations.transformers import set_precision, sparse_prefill
from tests.integrations.transformers.models import assert_close, multimodal, packed, padded, real_tokens, tiny
from tests.integrations.transformers.test_sparse_prefill import SETTINGS, SMALL, with_adapters

TOKENS = 70


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def traced(model, *arguments, **inputs):
    """The model's first result, and whether each call of attention ran in 8 bits."""
    with sparsetile.trace() as calls:
        result = model(*arguments, **inputs)[0]
    return result, [call.precision == "int8" for call in calls if call.operation.startswith("attention")]


def ids(device):
    return padded("no mask", TOKENS, device)["input_ids"]


@pytest.mark.parametrize("layout", ["no mask", "left", "right", "holes", "packed"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "bert"])
def test_dense_layers_run_in_8_bits_and_stay_close(device, kind, layout):
    # With every expert in use, rounding changes no token's route.
    model = tiny(kind, device, auto=AutoModel, initializer_range=0.1, num_experts_per_tok=4)
    inputs = packed([[30, 40]], device) if layout == "packed" else padded(layout, TOKENS, device)
    real, expected = real_tokens(inputs), model(**inputs)[0]
    with set_precision(model, "int8") as setting:
        result, in_8_bits = traced(model, **inputs)
    assert set(in_8_bits) == {True}
    assert (setting.precision_calls, setting.exact_calls) == (2, 0)
    assert 1e-4 < (result - expected)[real].norm() / expected[real].norm() < 0.1
    assert model.config._attn_implementation == "eager"
    assert torch.equal(model(**inputs)[0], expected)


def test_what_the_padding_holds_does_not_change_the_rounding(device):
    model, inputs = tiny("llama", device), padded("both", TOKENS, device)
    real = real_tokens(inputs)
    set_precision(model, "int8")
    others = {**inputs, "input_ids": inputs["input_ids"].where(real, 1)}
    assert torch.equal(model(**inputs).logits[real], model(**others).logits[real])


@pytest.mark.parametrize("padding", ["no mask", "left"])
def test_decoding_keeps_the_models_precision(device, padding):
    model = tiny("llama", device)
    setting = set_precision(model, "int8")
    _, in_8_bits = traced(model.generate, **padded(padding, TOKENS, device), max_new_tokens=3, do_sample=False)
    assert in_8_bits == [True] * 2 + [False] * 4
    assert setting.exact_reasons == {"they have at most 16 new tokens": 4}
    setting.reset()
    assert (setting.precision_calls, setting.exact_calls) == (0, 0)


@pytest.mark.parametrize(("training", "reason"), [(True, "the model is training"), (False, "they record gradients")])
def test_gradients_are_those_of_the_models_precision(device, training, reason):
    model, tokens = tiny("llama", device).train(training), ids(device)
    eager = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    setting = set_precision(model, "int8")
    with torch.enable_grad():
        for each in (model, eager):
            each(tokens, labels=tokens, use_cache=False).loss.backward()
    assert_close(*(each.model.layers[0].self_attn.q_proj.weight.grad for each in (model, eager)))
    assert (setting.precision_calls, list(setting.exact_reasons)) == (0, [reason])


def test_a_mask_of_pairs_is_obeyed_and_reported(device):
    model, tokens = tiny("llama", device), ids(device)
    mask = torch.randn(1, 1, TOKENS, TOKENS, device=device)
    expected = model(tokens, attention_mask=mask).logits
    setting = set_precision(model, "int8")
    assert_close(model(tokens, attention_mask=mask).logits, expected)
    assert setting.exact_reasons == {"they need a bias that differs between heads or queries": 2}


def test_a_vision_tower_is_reached(device):
    model, _ = multimodal("gemma3", device)
    setting = set_precision(model, "bf16")
    model.model.vision_tower(torch.randn(1, 3, 8, 8, device=device))
    assert setting.precision_calls == 1


@pytest.mark.parametrize("method", SETTINGS)
def test_sparse_prefill_takes_a_precision_for_its_sparse_calls(device, method):
    model, tokens = tiny("llama", device), ids(device)
    options = {**SETTINGS[method], **SMALL, "layers": [1]}
    with sparse_prefill(model, method, precision="int8", **options) as prefill:
        assert traced(model, tokens)[1] == [False, True]
        assert traced(model, tokens[:, :18])[1] == [False, False]
        assert (prefill.sparse_calls, prefill.precision_calls) == (1, 1)
    with set_precision(model, "int8") as setting:
        with sparse_prefill(model, method, **options):
            assert traced(model, tokens)[1] == [True, True]
        with sparse_prefill(model, method, precision="ieee", **options):
            assert traced(model, tokens)[1] == [True, False]
    assert (setting.precision_calls, setting.exact_calls) == (3, 1)


@pytest.mark.parametrize("first", [0, 1])
def test_the_last_setting_to_go_restores_the_attention(device, first):
    model, tokens = tiny("llama", device), ids(device)
    settings = [set_precision(model, "int8"), sparse_prefill(model, **SMALL)]
    with set_precision(model, None):
        assert traced(model, tokens)[1] == [False, False]
    settings.pop(first).remove()
    assert traced(model, tokens)[1] == [bool(first)] * 2
    settings[0].remove()
    assert model.config._attn_implementation == "eager"


def test_a_compiled_model_with_adapters(device):
    model, tokens = with_adapters(tiny("llama", device, num_hidden_layers=1)), ids(device)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with set_precision(compiled, "int8") as setting:
        result = compiled(tokens).logits
        assert_close(result, model(tokens).logits)
    assert setting.precision_calls == 2
    assert_close(compiled(tokens).logits, model(tokens).logits)
    assert (result - model(tokens).logits).abs().max() > 1e-3


def test_bad_arguments_change_nothing(device):
    model = tiny("llama", device)
    for setting in (set_precision, sparse_prefill):
        with pytest.raises(ValueError, match="precision must be one of"):
            setting(model, precision="fp4")
    with pytest.raises(TypeError, match="must be a transformers model"):
        set_precision(torch.nn.Linear(1, 1), "int8")
    assert model.config._attn_implementation == "eager"
