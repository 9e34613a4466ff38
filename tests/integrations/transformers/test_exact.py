"""`attn_implementation="sparsetile"` gives what eager attention gives."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, StaticCache

from sparsetile.integrations.transformers.attention import attention_forward
from tests.integrations.transformers.models import assert_close, packed, padded, real_tokens, tiny, twins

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


@pytest.mark.parametrize("kind", KINDS)
def test_training_on_packed_sequences(device, kind):
    assert_trains_alike(*twins(kind, device), packed([[20, 1, 9], [30], [3, 27]], device))


def test_a_collators_sequence_bounds_separate_sequences_even_with_a_cache(device):
    eager, ours = twins("gemma2", device)
    sequences = [torch.randint(1, 64, (length,)) for length in (20, 3, 9)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": ids.tolist()} for ids in sequences])
    batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    expected = torch.cat([eager(ids[None].to(device)).logits for ids in sequences], 1)
    assert_close(ours(**batch, use_cache=True).logits, expected)
    with pytest.raises(ValueError, match="cu_seq_lens_q must come with max_length_k"):
        ours(**{**batch, "max_length_k": None})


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


def test_a_model_may_cast_its_mask(device):
    def cast(_, arguments, keywords):
        return arguments, {**keywords, "attention_mask": keywords["attention_mask"].to(torch.float32)}

    eager, ours = twins("llama", device)
    ours.model.layers[0].register_forward_pre_hook(cast, with_kwargs=True)
    assert_trains_alike(eager, ours, padded("left", 30, device))


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_a_model_with_its_own_attention_code_is_refused(kind):
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with pytest.raises(TypeError, match="computes attention with its own code"):
        AutoModel.from_config(config, attn_implementation="sparsetile")(torch.ones(1, 4, dtype=torch.long))


def test_arguments_that_would_change_the_result_are_refused(device):
    q = torch.zeros(1, 2, 4, 16, device=device)
    with pytest.raises(ValueError, match="passes `indices` to its attention"):
        attention_forward(torch.nn.Identity(), q, q, q, None, indices=torch.zeros(1))
