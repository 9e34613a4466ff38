"""`sparse_prefill(training=True)` gives the gradients of attention under the chosen blocks."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sparsetile
from sparsetile.integrations.transformers import sparse_prefill
from tests.integrations.transformers.models import VOCABULARY, assert_close, flattened, tiny, twins

TOKENS = 100
SETTING = {"top_p": 0.5, "local_tokens": 1, "block_size": 16, "min_tokens": 20, "training": True}


def gradients(model, **inputs):
    """No labels are given, so they are not what keeps the selection from looking ahead."""
    model.zero_grad()
    model(**inputs, use_cache=False).logits.sin().sum().backward()
    return [parameter.grad / TOKENS for parameter in model.parameters() if parameter.requires_grad]


def test_gradients_match_eager_attention_with_the_same_mask(device, monkeypatch):
    eager, ours = twins("llama", device, num_hidden_layers=1)
    ids, calls, select = torch.randint(1, VOCABULARY, (2, TOKENS), device=device), [], sparsetile.select_blocks
    prefill = sparse_prefill(ours.train(), **SETTING)

    def recording(*tensors, **options):
        calls.append((select(*tensors, **options), options["lookahead"]))
        return calls[-1][0]

    monkeypatch.setattr(sparsetile, "select_blocks", recording)
    result = gradients(ours, input_ids=ids)
    ((mask, lookahead),) = calls
    keep = mask.to_dense().repeat_interleave(16, 2).repeat_interleave(16, 3)[..., :TOKENS, :TOKENS].tril()
    assert_close(result, gradients(eager, input_ids=ids, attention_mask=torch.where(keep, 0.0, -torch.inf)))
    assert not lookahead and prefill.density < 0.9 and not prefill.exact_calls


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_packing_and_adapters_change_no_gradient(device, reentrant):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama", device), adapters).train()
    texts = [torch.randint(1, VOCABULARY, (length,)).tolist() for length in (TOKENS, 70)]
    prefill = sparse_prefill(model, **SETTING)
    alone = [gradients(model, input_ids=torch.tensor([text], device=device)) for text in texts]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_close(gradients(model, **flattened(texts, device)), [a + b for a, b in zip(*alone, strict=True)])
    assert prefill.density < 0.9 and not prefill.exact_calls


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_in_evaluation_mode_trains_without_looking_ahead(device, reentrant):
    """`from_pretrained` and `get_peft_model` leave it in that mode, and other libraries checkpoint in any mode."""
    model, ids = tiny("llama", device), torch.randint(1, VOCABULARY, (1, TOKENS), device=device)
    sparse_prefill(model, **SETTING)
    expected = gradients(model.train(), input_ids=ids)
    assert_close(gradients(model.eval(), input_ids=ids), expected)

    def checkpointed(forward, hidden, **keywords):
        return checkpoint(functools.partial(forward, **keywords), hidden, use_reentrant=reentrant)

    for layer in model.model.layers:
        layer.forward = functools.partial(checkpointed, layer.forward)
    assert_close(gradients(model, input_ids=ids), expected)
