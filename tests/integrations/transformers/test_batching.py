"""Continuous batching gives each request the tokens of eager `generate`, and their probabilities."""

import gc

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import continuous_api
from transformers.generation.continuous_batching.model_runner import ModelRunner

import sparsetile
from sparsetile.integrations.transformers import set_precision, sparse_decoding, sparse_prefill
from tests.integrations.transformers.models import VOCABULARY, assert_close, tiny, twins

NEW_TOKENS = 5
PAGE_SIZE = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
SPARSE = {"block_size": 16, "min_tokens": 48, "local_tokens": 8}


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """transformers collects garbage around each batch, which takes longer than these models do."""
    monkeypatch.setattr(gc, "collect", lambda *generation: 0)


def prompts_of(*lengths):
    return [torch.randint(1, VOCABULARY, (length,)).tolist() for length in lengths]


def settings(page_size=16, **changes):
    sizes = {"num_blocks": 64, "max_batch_tokens": 32, PAGE_SIZE: page_size}
    generation = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(return_logprobs=True, **sizes | changes)
    return {"generation_config": generation, "continuous_batching_config": batching}


def batched(model, prompts, **changes):
    return list(model.generate_batch(prompts, progress_bar=False, **settings(**changes)).values())


def alone(model, prompt):
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(torch.tensor([prompt], device=model.device), **options)
    return result.sequences[0, len(prompt) :].tolist(), torch.cat(result.logits).log_softmax(1).amax(1).cpu()


def assert_match(results, expected):
    for result, (tokens, logprobs) in zip(results, expected, strict=True):
        assert result.error is None
        assert result.generated_tokens == tokens
        assert_close(torch.tensor(result.logprobs), logprobs)


@pytest.fixture
def paged_calls(monkeypatch):
    """The batch size of each call that read the pages in place."""
    calls, original = [], sparsetile.attention_with_cache

    def record(q, *arguments, **keywords):
        if keywords.get("block_table") is not None:
            calls.append(len(q))
        return original(q, *arguments, **keywords)

    monkeypatch.setattr(sparsetile, "attention_with_cache", record)
    return calls


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_requests_match_eager_generate_alone_and_in_a_batch(kind, device, paged_calls):
    """The prompts are cut into chunks, cross pages and windows, and share steps with requests that are decoding."""
    (eager, ours), prompts = twins(kind, device), prompts_of(45, 1, 14, 30)
    expected = [alone(eager, prompt) for prompt in prompts]
    assert_match(batched(ours, prompts), expected)
    assert_match(batched(ours, prompts[:1], max_batch_tokens=64), expected[:1])
    assert bool(paged_calls) == (kind == "llama")
    assert ours.config._attn_implementation == "sparsetile"


@pytest.mark.parametrize("changes", [{"page_size": 8}, {"max_blocks_per_request": 0}])
def test_decoding_gathers_its_keys_without_a_block_table(changes, device, paged_calls):
    (eager, ours), prompts = twins("llama", device), prompts_of(20, 7)
    assert_match(batched(ours, prompts, **changes), [alone(eager, prompt) for prompt in prompts])
    assert not paged_calls


@pytest.mark.gpu
def test_in_16_bits_each_token_has_the_probability_that_eager_gives_it(device, paged_calls):
    """On Hopper this takes the kernels for KV caches. Rounding may tip a choice, so eager is given the same tokens."""
    (eager, ours), prompts = twins("llama", device, dtype=torch.float16), prompts_of(45, 1, 14, 30)
    for prompt, result in zip(prompts, batched(ours, prompts), strict=True):
        ids = torch.tensor([prompt + result.generated_tokens], device=device)
        logits = eager(ids).logits[0, len(prompt) - 1 : -1].detach().float()
        expected = logits.log_softmax(1).gather(1, ids[0, len(prompt) :, None])[:, 0]
        torch.testing.assert_close(torch.tensor(result.logprobs), expected.cpu(), rtol=0, atol=0.03)
    assert paged_calls


def test_softcap_reaches_the_pages(device, paged_calls):
    (eager, ours), prompts = twins("gemma2", device, layer_types=["full_attention"] * 2), prompts_of(20, 7)
    assert_match(batched(ours, prompts), [alone(eager, prompt) for prompt in prompts])
    assert paged_calls


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_batches_that_are_padded_as_for_a_cuda_graph(kind, device, monkeypatch, paged_calls):
    monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    (eager, ours), prompts = twins(kind, device), prompts_of(37, 3, 14)
    sizes = {"q_padding_interval_size": 16, "kv_padding_interval_size": 64, "max_requests_per_batch": 4}
    assert_match(batched(ours, prompts, **sizes), [alone(eager, prompt) for prompt in prompts])
    assert (4 in paged_calls) == (kind == "llama")


def test_requests_share_the_pages_of_a_cached_prompt(device):
    (eager, ours), (prompt,) = twins("llama", device), prompts_of(32)
    with ours.continuous_batching_context_manager(**settings()) as manager:
        manager.add_request(prompt)
        results = [manager.get_result(timeout=60)]
        manager.add_requests([prompt] * 3)
        results += [manager.get_result(timeout=60) for _ in range(3)]
    assert_match(results, [alone(eager, prompt)] * 4)


@pytest.mark.parametrize("method", [{"top_k": 1, "stride": 8}, {"method": "streaming", "sink_tokens": 4}])
def test_sparse_prefill_gives_each_prompt_its_result_in_generate(method, device):
    model, prompts = tiny("llama", device), prompts_of(100, 20, 70)
    exact = alone(model, prompts[0])
    with sparse_prefill(model, **method, **SPARSE) as prefill:
        expected, density = [alone(model, prompt) for prompt in prompts], prefill.density
        prefill.reset()
        assert_match(batched(model, prompts, max_batch_tokens=256), expected)
    assert prefill.density == density < 1
    assert not torch.allclose(expected[0][1], exact[1], atol=1e-2)
    assert model.config._attn_implementation == "eager"


def test_sparse_decoding_leaves_requests_exact(device):
    model, prompts = tiny("llama", device), prompts_of(200, 7)
    expected = [alone(model, prompt) for prompt in prompts]
    with sparse_decoding(model, top_k=1, share=0, local_tokens=16) as decoding:
        assert_match(batched(model, prompts, max_batch_tokens=256), expected)
    assert decoding.exact_calls and not decoding.sparse_calls


def test_later_chunks_are_sparse_beside_another_request(device):
    """In whichever order they arrive, the long prompt is cut into two chunks that are both sparse."""
    model, prompts = tiny("llama", device), prompts_of(20, 120)
    with sparse_prefill(model, "streaming", sink_tokens=4, **SPARSE) as prefill:
        expected = [alone(model, prompt) for prompt in prompts]
        prefill.reset()
        with model.continuous_batching_context_manager(**settings(max_batch_tokens=84)) as manager:
            manager.add_requests(prompts)
            results = [manager.get_result(timeout=60) for _ in prompts]
    assert_match(sorted(results, key=lambda result: len(result.prompt_ids)), expected)
    assert prefill.sparse_calls == 4


def test_the_handle_says_why_calls_were_exact(device):
    model = tiny("mistral", device, sliding_window=64)
    with sparse_prefill(model, **SPARSE) as prefill:
        batched(model, prompts_of(100), max_batch_tokens=128)
    assert set(prefill.exact_reasons) == {"the layer has a sliding window", "they have at most 16 new tokens"}


def test_decoding_many_requests_is_not_taken_for_a_prompt(device):
    model = tiny("mistral", device)
    with set_precision(model, "int8") as setting:
        results = batched(model, prompts_of(*[1] * 18))
    assert [len(result.generated_tokens) for result in results] == [NEW_TOKENS] * 18
    assert setting.precision_calls == 0


def test_an_installed_flash_attention_does_not_end_a_setting(device, monkeypatch):
    monkeypatch.setattr(continuous_api, "is_flash_attn_2_available", lambda **_: True)
    model = tiny("llama", device, dtype=torch.bfloat16)
    with sparse_prefill(model, top_k=1, **SPARSE) as prefill:
        batched(model, prompts_of(64), max_batch_tokens=64)
    assert prefill.sparse_calls == 2


def test_other_attention_is_left_alone(device):
    eager, prompts = tiny("llama", device), prompts_of(9, 4)
    assert_match(batched(eager, prompts), [alone(eager, prompt) for prompt in prompts])
    assert eager.config._attn_implementation == "eager"


def test_a_manager_fails_its_requests_once_the_model_has_left_sparsetile(device):
    model = tiny("llama", device)
    model.set_attn_implementation("sdpa")
    prefill = sparse_prefill(model)
    with model.continuous_batching_context_manager(**settings()) as manager:
        prefill.remove()
        manager.add_requests(prompts_of(9))
        result = manager.get_result(timeout=60)
    assert "switched to or from sparsetile" in result.error
    assert not result.generated_tokens


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("llama4_text", {}, "layers of type chunked_attention"),
        ("llama", {"sliding_window": 8}, "sees more than the sliding_window of 8"),
        ("doge", {}, "needs a mask other than|fails on a packed batch"),
    ],
)
def test_a_model_that_would_go_wrong_is_refused(kind, changes, cause, device):
    eager, ours = twins(kind, device, **changes)
    with pytest.raises(ValueError, match=cause):
        batched(ours, prompts_of(9))
    ids = torch.tensor(prompts_of(9), device=device)
    assert_close(ours(ids).logits, eager(ids).logits)


def test_a_model_that_mixes_tokens_outside_attention_is_refused(device):
    _, ours = twins("llama", device)
    ours.model.layers[0].mlp.register_forward_hook(lambda _, inputs, out: out + out.roll(1, 1).cumsum(1))
    with pytest.raises(ValueError, match="depends on its place in the batch"):
        batched(ours, prompts_of(9))
