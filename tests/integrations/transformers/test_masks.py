"""A model that looks at its mask, or computes with it, finds the tensor that its default attention would get."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel, masking_utils

from tests.integrations.transformers.models import assert_close, packed, padded, real_tokens, tiny, twins

MAKERS = [
    masking_utils.create_causal_mask,
    masking_utils.create_sliding_window_causal_mask,
    masking_utils.create_bidirectional_sliding_window_mask,
]


def masks(kind, default, maker, inputs):
    """Ours, and that of the default implementation."""
    config, embeddings = tiny(kind, "cpu").config, torch.zeros(*inputs["input_ids"].shape, 1)
    extra = {"position_ids": inputs["position_ids"]} if "position_ids" in inputs else {}
    for name in ("sparsetile", default):
        config._attn_implementation = name
        yield maker(config, embeddings, inputs.get("attention_mask"), None, **extra)


@pytest.mark.parametrize(("kind", "default"), [("mistral", "sdpa"), ("gpt_oss", "eager")])
@pytest.mark.parametrize("maker", MAKERS, ids=lambda maker: maker.__name__)
def test_the_tensor_is_the_default_implementations(kind, default, maker):
    batches = [padded(padding, 30, "cpu") for padding in ("both", "holes")]
    for inputs in batches if "bidirectional" in maker.__name__ else [*batches, packed([[20, 10]], "cpu")]:
        ours, expected = masks(kind, default, maker, inputs)
        assert (ours.shape, ours.dtype, ours.size(-1), ours.dim()) == (expected.shape, expected.dtype, 30, 4)
        assert torch.equal(ours, expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, 0, -1],
        lambda mask: ~mask,
        lambda mask: mask == 0,
        lambda mask: 1.0 - mask.to(torch.float32),
        lambda mask: torch.ones(20) * mask,
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.ones(3, 1, 20, 20).masked_fill(mask=mask, value=2),
        lambda mask: F.pad(mask, (0, 2)),
        lambda mask: mask.diagonal(dim1=2, dim2=3),
        lambda mask: copy.deepcopy(mask).to("cpu").contiguous().logical_not(),
    ],
)
def test_it_computes_like_that_tensor(use):
    ours, expected = masks("llama", "sdpa", MAKERS[0], padded("left", 20, "cpu"))
    assert torch.equal(use(ours), use(expected))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_a_model_writes_into_its_mask_is_obeyed(device, mode):
    def hide_a_key(_, arguments, keywords):
        keywords["attention_mask"][:, 0][..., 16] = False

    ours, inputs = twins("llama", device)[1], padded("left", 30, device)
    sdpa = copy.deepcopy(ours)
    sdpa.set_attn_implementation("sdpa")
    for model in (ours, sdpa):
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with mode():
        assert_close(*(model(**inputs).logits[real_tokens(inputs)] for model in (ours, sdpa)))


@torch.no_grad()
def test_a_speech_encoder_that_negates_its_mask(device):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        "nemotron_asr_streaming_encoder", **sizes, intermediate_size=32, initializer_range=0.2
    )
    sdpa = AutoModel.from_config(config, attn_implementation="sdpa").to(device).eval()
    ours, features = copy.deepcopy(sdpa), torch.randn(2, 300, config.num_mel_bins, device=device)
    ours.set_attn_implementation("sparsetile")
    result, expected = ours(features)[0], sdpa(features)[0]
    assert expected.isfinite().all()
    assert_close(result, expected)
