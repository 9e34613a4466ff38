"""`attn_implementation="sparsetile"` gives what eager attention gives."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, StaticCache
from transformers.models.kosmos2 import modeling_kosmos2

from sparsetile.integrations.transformers.architectures import logger
from sparsetile.integrations.transformers.attention import attention_forward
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

# GQA; windows; softcap, with a scale of its own; sinks. The last two mix windowed and full layers.
KINDS = ["llama", "mistral", "gemma2", "gpt_oss"]
PADDINGS = ["no mask", "none", "left", "right", "both", "holes"]


def logits_and_gradients(model, inputs):
    logits = model(**inputs).logits[real_tokens(inputs)]
    return logits, torch.autograd.grad(logits.sin().mean(0).sum(), list(model.parameters()))


def assert_trains_alike(eager, ours, inputs):
    assert_close(logits_and_gradients(ours.train(), inputs), logits_and_gradients(eager.train(), inputs))


def assert_generates_alike(eager, ours, inputs, new=6, **options):
    options.update(max_new_tokens=new, do_sample=False, output_logits=True, return_dict_in_generate=True)
    expected, result = (model.generate(**inputs, **options, disable_compile=True) for model in (eager, ours))
    assert torch.equal(result.sequences, expected.sequences)
    assert_close(result.logits, expected.logits)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("tokens", [15, 40])
def test_training_with_padding(device, kind, padding, tokens):
    assert_trains_alike(*twins(kind, device), padded(padding, tokens, device))


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("tokens", [15, 40])
def test_padding_on_the_right_gets_eager_attentions_results_too(device, kind, tokens):
    """Diffusion pipelines use a text encoder's states there, and some training scripts leave it in the loss."""
    models, inputs = twins(kind, device), padded("right", tokens, device)
    outputs = [model(**inputs, labels=inputs["input_ids"]) for model in models]
    pairs = zip(outputs, models, strict=True)
    assert_close(
        *((output.logits, torch.autograd.grad(output.loss, list(model.parameters()))) for output, model in pairs)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_training_on_packed_sequences(device, kind):
    assert_trains_alike(*twins(kind, device), packed([[20, 1, 9], [30], [3, 27]], device))


def each_alone(model, texts, device):
    return torch.cat([model(torch.tensor([ids], device=device))[0] for ids in texts], 1)


TEXTS = [list(range(1, 21)), [3, 4, 5, 6], [7, 8, 9]]


def test_a_collators_sequence_bounds_separate_sequences_even_with_a_cache(device):
    eager, ours = twins("gemma2", device)
    batch = flattened(TEXTS, device)
    assert_close(ours(**batch, use_cache=True).logits, each_alone(eager, TEXTS, device))
    with pytest.raises(ValueError, match="cu_seq_lens_q must come with max_length_k"):
        ours(**{**batch, "max_length_k": None})
    with pytest.raises(ValueError, match="Gemma2Attention has 27 tokens, but cu_seq_lens_q ends at 24"):
        ours(**{**batch, "cu_seq_lens_q": batch["cu_seq_lens_q"][:-1]})


@pytest.mark.parametrize(("kind", "changes"), [("bert", {}), ("modernbert", {"local_attention": 8})])
@pytest.mark.parametrize("texts", [TEXTS, TEXTS[1:]], ids=["long", "short"])
def test_packed_texts_in_an_encoder_do_not_see_each_other(device, kind, changes, texts):
    eager, ours = twins(kind, device, auto=AutoModel, **changes)
    assert_close(ours(**flattened(texts, device))[0], each_alone(eager, texts, device))


@pytest.mark.parametrize("mask", ["padding", "token pairs"])
def test_a_collators_bounds_hold_beside_a_mask(device, mask):
    eager, ours = twins("llama", device)
    batch = flattened([*TEXTS, [0, 0]], device)
    real = batch["input_ids"] != 0
    pairs = real[:, None, None].expand(1, 1, 29, 29).tril()
    result = ours(**batch, attention_mask=real if mask == "padding" else pairs).logits
    assert_close(result[:, :-2], each_alone(eager, TEXTS, device))


def test_a_vision_tower_ignores_the_texts_bounds(device):
    eager, ours = multimodal("paligemma", device)
    image, bounds = torch.randn(1, 3, 8, 8, device=device), flattened([[1], [2, 3, 4]], device)
    bounds = {name: value for name, value in bounds.items() if not name.endswith("_ids")}
    assert_close(ours.model.vision_tower(image, **bounds)[0], eager.model.vision_tower(image)[0])


def test_packed_texts_in_an_encoder_and_a_decoder_are_refused(device):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model, batch = twins("bart", device, auto=AutoModel, **sizes)[1], flattened(TEXTS, device)
    del batch["position_ids"]
    with pytest.raises(ValueError, match="BartAttention is part of an encoder and a decoder"):
        model(**batch, decoder_input_ids=batch["input_ids"])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("tokens", [10, 30])
def test_dropout_repeats_under_checkpointing(device, reentrant, tokens):
    model, inputs = twins("llama", device, attention_dropout=0.3)[1], padded("left", tokens, device)
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    without_dropout, results = model(**inputs).logits, []
    for each in (model, checkpointed):
        torch.manual_seed(1)
        logits = each.train()(**inputs, use_cache=False).logits
        logits.square().mean().backward()
        results.append([logits, *(weight.grad for weight in each.parameters())])
    assert_close(*results)
    assert (results[0][0] - without_dropout).abs().max() > 0.1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("padding", "tokens"), [("none", 9), ("left", 9), ("left", 30), ("holes", 9), ("holes", 30)])
def test_generate(device, kind, cache, padding, tokens):
    """The short prompts outgrow the window while decoding."""
    assert_generates_alike(*twins(kind, device), padded(padding, tokens, device), cache_implementation=cache)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"use_cache": False}, {"prefill_chunk_size": 18}, {"prompt_lookup_num_tokens": 3}],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_generate(device, options):
    inputs = padded("left", 40, device)
    if "prompt_lookup_num_tokens" in options:
        inputs = {name: rows[1:2] for name, rows in inputs.items()}
    assert_generates_alike(*twins("llama", device), inputs, **options)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("padding", ["no mask", "left", "right", "holes"])
@torch.no_grad()
def test_a_prompt_in_pieces(device, kind, static, padding):
    eager, ours = twins(kind, device)
    inputs = padded(padding, 50, device)
    cache = StaticCache(ours.config, max_cache_len=64) if static else DynamicCache(config=ours.config)
    pieces = []
    for begin, end in ((0, 5), (5, 25), (25, 26), (26, 44), (44, 50)):
        piece = {name: rows[:, begin if name == "input_ids" else 0 : end] for name, rows in inputs.items()}
        pieces.append(ours(**piece, past_key_values=cache).logits)
    real = real_tokens(inputs)
    if padding == "right":
        real[:, :48] = True  # This padding is within a window's reach of a token.
    assert_close(torch.cat(pieces, 1)[real], eager(**inputs).logits[real])


def test_a_row_of_nothing_but_padding_is_finite_and_harmless(device):
    eager, ours = twins("llama", device)
    inputs = padded("left", 30, device)
    inputs["attention_mask"][1] = 0
    assert ours(**inputs).logits.isfinite().all()
    assert_trains_alike(eager, ours, inputs)


def test_chunked_attention(device):
    eager, ours = twins("llama4_text", device)
    assert_trains_alike(eager, ours, padded("left", 30, device))
    assert_generates_alike(eager.eval(), ours.eval(), padded("left", 20, device))


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_of_token_pairs_replaces_causality(device, additive):
    eager, ours = twins("llama", device)
    ids = padded("no mask", 20, device)["input_ids"]
    keep = (torch.rand(3, 1, 20, 20, device=device) < 0.5) | torch.eye(20, dtype=torch.bool, device=device)
    bias = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
    assert_close(ours(ids, attention_mask=bias if additive else keep).logits, eager(ids, attention_mask=bias).logits)


def test_rows_that_a_mask_of_token_pairs_hides_wholly_have_eagers_gradients(device):
    """Left padding gives such rows, whose every score rounds to the mask's `finfo.min`."""
    models, ids = twins("llama", device), padded("no mask", 20, device)["input_ids"]
    keep = torch.ones(3, 1, 20, 20, dtype=torch.bool, device=device).tril()
    keep[1:, :, :, :8] = False
    bias = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
    expected, found = (
        torch.autograd.grad(model(ids, attention_mask=bias, labels=ids).loss, model.get_input_embeddings().weight)[0]
        for model in models
    )
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(("kind", "changes"), [("bert", {}), ("modernbert", {"local_attention": 8})])
@pytest.mark.parametrize(("padding", "tokens"), [("no mask", 30), ("right", 12), ("both", 30), ("holes", 30)])
@torch.no_grad()
def test_encoders(device, kind, changes, padding, tokens):
    eager, ours = twins(kind, device, auto=AutoModel, **changes)
    inputs = padded(padding, tokens, device)
    assert_close(*(model(**inputs).last_hidden_state[real_tokens(inputs)] for model in (ours, eager)))


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_cross_attention_and_position_biases(device, kind):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    sizes = {**sizes, "init_std": 0.15} if kind == "bart" else {"d_ff": 32, "num_decoder_layers": 1}
    auto = transformers.AutoModelForSeq2SeqLM
    eager = tiny(kind, device, auto=auto, decoder_start_token_id=1, **sizes)
    ours = auto.from_config(copy.deepcopy(eager.config), attn_implementation="sparsetile").to(device).eval()
    ours.load_state_dict(eager.state_dict())
    assert {part.config._attn_implementation for part in (ours.get_encoder(), ours.get_decoder())} == {"sparsetile"}
    inputs = padded("right", 20, device)
    targets = torch.randint_like(inputs["input_ids"], 1, 64)  # As long as the source, but not padded like it.
    assert_close(*(model(**inputs, decoder_input_ids=targets).logits for model in (ours, eager)))
    assert_generates_alike(eager, ours, inputs, new=3)


@pytest.mark.parametrize("backend", ["portable", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("padding", ["no mask", "left"])
@torch.no_grad()
def test_the_kernels_in_16_bits(backend, device, padding):
    eager, ours = twins("gpt_oss", device, num_local_experts=2, num_attention_heads=2, num_key_value_heads=1)
    inputs = {name: rows[1:] for name, rows in padded(padding, 21, device).items()}
    real, exact = real_tokens(inputs), eager(**inputs).logits
    allowed = 3 * (eager.half()(**inputs).logits - exact)[real].abs().max()
    cache = DynamicCache(config=ours.config)
    prompt = ours.half()(**{name: rows[:, :20] for name, rows in inputs.items()}, past_key_values=cache).logits
    step = ours(**{**inputs, "input_ids": inputs["input_ids"][:, 20:]}, past_key_values=cache).logits
    assert (torch.cat((prompt, step), 1) - exact)[real].abs().max() <= allowed


def test_autocast(device):
    eager, ours = twins("llama", device)
    inputs = padded("left", 30, device)
    real, exact = real_tokens(inputs), eager(**inputs).logits
    with torch.autocast(device.type, torch.bfloat16):
        our_error, their_error = ((model(**inputs).logits - exact)[real].abs().max() for model in (ours, eager))
    assert our_error <= 2 * their_error


def test_from_pretrained_takes_the_name(device, tmp_path):
    tiny("llama", device).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="sparsetile")
    assert model.config._attn_implementation == "sparsetile"


@pytest.mark.parametrize("use_cache", [False, True])
def test_paligemma_which_hands_its_mask_on_to_be_made_again(device, use_cache):
    eager, ours = multimodal("paligemma", device)
    inputs = padded("left", 20, device)
    inputs["input_ids"].clamp_(max=60)
    results = [model(**inputs, use_cache=use_cache).logits for model in (ours, eager)]
    assert_close(*(logits[real_tokens(inputs)] for logits in results))


def test_the_tokens_of_an_image_see_each_other(device):
    eager, ours = multimodal("gemma3", device, sliding_window=6, layer_types=["sliding_attention", "full_attention"])
    ids = torch.randint(1, 60, (1, 20), device=device)
    ids[:, 5:9] = 63
    inputs = {
        "input_ids": ids,
        "token_type_ids": (ids == 63).long(),
        "pixel_values": torch.randn(1, 3, 8, 8, device=device),
    }
    assert_generates_alike(eager, ours, inputs, new=2)


@pytest.mark.parametrize("kind", ["bloom", "gpt_neo", "led", "xglm"])
def test_a_model_with_its_own_attention_code_keeps_it_and_says_so(kind, monkeypatch):
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"attention_types": [[["global", "local"], 1]]} if kind == "gpt_neo" else {}
    sizes |= {"attention_window": 4, "decoder_layers": 1, "decoder_attention_heads": 2} if kind == "led" else {}
    default = AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()
    monkeypatch.setattr(logger, "warning_once", (warnings := []).append)
    ours = AutoModel.from_config(copy.deepcopy(default.config), attn_implementation="sparsetile").eval()
    ours.load_state_dict(default.state_dict())
    assert ours.config._attn_implementation == default.config._attn_implementation
    assert f"{type(ours).__name__} has its own attention code" in warnings[0]
    inputs = padded("right", 10, "cpu")
    assert_close(ours(**inputs)[0], default(**inputs)[0])


def test_a_decoders_layer_is_causal_without_a_mask(device):
    model, q = twins("llama", device)[1], torch.randn(1, 2, 5, 16, device=device)
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2)
    assert_close(attention_forward(model.model.layers[0].self_attn, q, q, q, None)[0], expected)


def test_kosmos_2s_image_queries_see_each_other_though_their_layer_claims_to_be_causal(device):
    text, vision = {"embed_dim": 32, "attention_heads": 2}, {"hidden_size": 8, "num_attention_heads": 1}
    config = transformers.Kosmos2Config(text_config=text, vision_config=vision, latent_query_num=4)
    projection = modeling_kosmos2.Kosmos2ImageToTextProjection(config).to(device).eval()
    projection.x_attn.is_causal = True  # As transformers 5.17 has it.
    features, results = torch.randn(1, 3, 8, device=device), []
    for name in ("sparsetile", "eager"):
        config.text_config._attn_implementation = name
        results.append(projection(features)[0])
    assert_close(*results)


def test_a_subclass_whose_source_cannot_be_read_still_gets_our_attention(device):
    in_a_notebook = type("Mine", (transformers.LlamaModel,), {"__module__": "no such module"})
    model = in_a_notebook._from_config(tiny("llama", "cpu").config, attn_implementation="sparsetile")
    assert model.config._attn_implementation == "sparsetile"


def test_arguments_that_would_change_the_result_are_refused(device):
    q = torch.zeros(1, 2, 4, 16, device=device)
    with pytest.raises(ValueError, match=r"Identity picks blocks of keys .*`block_indices`"):
        attention_forward(torch.nn.Identity(), q, q, q, None, block_indices=torch.zeros(1))


def test_packed_texts_are_refused_where_an_indexer_ignores_their_bounds(device):
    layer, q = torch.nn.Identity(), torch.zeros(1, 2, 7, 16, device=device)
    layer.config, layer.is_causal = transformers.Qwen4ExpTextConfig(), True
    picks = torch.ones(1, 1, 7, 7, dtype=torch.bool, device=device).tril()
    with pytest.raises(ValueError, match="Identity picks its keys without regard to the packed texts"):
        attention_forward(layer, q, q, q, picks, **flattened([[3, 4, 5, 6], [7, 8, 9]], device))
