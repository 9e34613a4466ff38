"""Sparse decoding attends to the blocks that fresh summaries would choose, whatever happens to the cache."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache, StaticCache

import sparsetile
from sparsetile.integrations.transformers import sparse_decoding, sparse_prefill, steps
from tests.integrations.transformers.models import assert_close, padded, tiny, twins
from tests.ops.attention.summaries.oracle import assert_current

TOKENS = 396
FEW = {"top_k": 4, "share": 0, "local_tokens": 16}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def masks(monkeypatch):
    """Collects each choice, after checking that the summaries of the spans in use are current."""
    found, select = [], sparsetile.select_decoding_blocks

    def checking(q, k, summaries, ends, **options):
        if len(q):
            whole = int(ends.min()) // 16
            assert_current(summaries[:, :whole], k[:, : 16 * whole])
        mask = select(q, k, summaries, ends, **options)
        found.extend([mask] * bool(len(q)))
        return mask

    monkeypatch.setattr(sparsetile, "select_decoding_blocks", checking)
    return found


def prompt(device, padding="no mask"):
    return padded(padding, TOKENS, device)


def generate(model, inputs, **options):
    options = {"max_new_tokens": 7, "do_sample": False, "disable_compile": True} | options
    return torch.stack(model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options).logits)


def run(model, ids, cache, **more):
    return model(ids, past_key_values=cache, **more).logits


def test_a_step_matches_eager_attention_with_its_mask(device, masks):
    (eager, ours), ids = twins("llama", device, num_hidden_layers=1), prompt(device)["input_ids"]
    cache = DynamicCache()
    with sparse_decoding(ours, **FEW) as decoding:
        run(ours, ids[:, :-2], cache)
        logits = run(ours, ids[:, -2:], cache)
    keep = torch.ones(3, 4, TOKENS, TOKENS, dtype=torch.bool, device=device)
    keep[:, :, -2:] = masks[0].to_tokens(2, TOKENS).repeat_interleave(2, 1)
    bias = torch.where(keep.tril(), 0.0, torch.finfo(torch.float32).min)
    assert_close(logits, eager(ids, attention_mask=bias).logits[:, -2:])
    assert (decoding.sparse_calls, decoding.exact_reasons, decoding.density) == (1, {steps.PROMPT: 1}, 4 / 7)


@pytest.mark.parametrize("padding", ["no mask", "left"])
def test_both_caches_generate_alike_and_summarise_once(device, masks, monkeypatch, padding):
    model, inputs, made = tiny("llama", device), prompt(device, padding), []
    exact, summarize = generate(model, inputs), sparsetile.summarize_keys
    with sparse_decoding(model, **FEW) as decoding:
        monkeypatch.setattr(sparsetile, "summarize_keys", lambda k: made.append(k) or summarize(k))
        dynamic, static = generate(model, inputs), generate(model, inputs, cache_implementation="static")
    assert_close(static, dynamic)
    assert not torch.allclose(dynamic, exact, atol=1e-3)
    assert len(made) == 2 * 2 and decoding.sparse_calls == len(masks) == 2 * 2 * 6
    assert model.config._attn_implementation == "eager" and torch.equal(generate(model, inputs), exact)


def test_a_budget_that_holds_every_block_is_exact(device):
    model, inputs = tiny("llama", device), prompt(device, "left")
    exact = generate(model, inputs)
    for options in ({"top_k": 7}, {"top_k": 1, "share": 1}):
        with sparse_decoding(model, **options) as decoding:
            assert_close(generate(model, inputs), exact)
        assert decoding.exact_reasons == {steps.FITS: 12, steps.PROMPT: 2} and decoding.density is None


def test_summaries_follow_beams(device, masks):
    model = tiny("llama", device)
    with sparse_decoding(model, **FEW):
        generate(model, prompt(device), num_beams=2)
    assert len(masks) == 12


@pytest.mark.parametrize("change", ["crop", "edit", "reorder", "copy", "pickle", "pause"])
def test_summaries_follow_a_changed_cache(device, masks, change):
    model, ids = tiny("llama", device, num_hidden_layers=1), prompt(device)["input_ids"]
    cache = StaticCache(model.config, 512) if change == "pause" else DynamicCache()
    with torch.inference_mode(change == "pause"), torch.no_grad():
        decoding = sparse_decoding(model, **FEW)
        run(model, ids, cache), run(model, ids[:, :1], cache)
        if change == "crop":
            cache.crop(-40)
        elif change == "edit":
            cache.layers[0].keys.neg_()
        elif change == "reorder":
            cache.reorder_cache(torch.tensor([2, 0, 1]))
        elif change == "pause":
            decoding.remove()
            run(model, ids[:, :40], cache)
            sparse_decoding(model, **FEW)
        else:
            cache = copy.deepcopy(cache) if change == "copy" else pickle.loads(pickle.dumps(cache))
        run(model, ids[:, :1], cache)
    assert len(masks) == 2


def test_compiled_steps_update_the_summaries_of_a_static_cache(device):
    model, ids = tiny("llama", device, num_hidden_layers=1), prompt(device)["input_ids"]
    decoding, graphs, results = sparse_decoding(model, **FEW), [], []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for decoder in (model, compiled):
        cache = StaticCache(model.config, 512)
        run(model, ids, cache)
        results.append(torch.cat([run(decoder, some, cache) for some in ids[:, :112].split(16, 1)]))
    assert_close(*results)
    assert decoding.sparse_calls == 14 and len(graphs) == 1 and graphs[0].code.count(".update_summaries_.") == 1


def test_it_says_why_calls_were_exact_and_combines_with_sparse_prefill(device):
    model = tiny("gemma2", device)
    with sparse_prefill(model, min_tokens=20) as prefill, sparse_decoding(model, **FEW) as decoding:
        generate(model, prompt(device), max_new_tokens=2)
        assert (prefill.sparse_calls, decoding.sparse_calls, decoding.exact_calls) == (1, 1, 3)
        decoding.reset()
        generate(model, prompt(device, "holes"), max_new_tokens=2)
        assert decoding.exact_reasons[steps.HOLES] == 1 and not decoding.sparse_calls
        decoding.reset()
        model(**prompt(device), use_cache=False)
        assert decoding.exact_reasons == {steps.UNCACHED: 2}
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("given", [{"top_k": 0}, {"block_size": 16}, {"layers": [2]}], ids=str)
def test_a_wrong_argument_changes_nothing(device, given):
    model = tiny("llama", device)
    with pytest.raises(ValueError, match=next(iter(given))):
        sparse_decoding(model, **given)
    assert model.config._attn_implementation == "eager"
