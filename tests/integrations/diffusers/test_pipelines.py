"""Pipelines, and models that have no adapter."""

import pytest
import torch
from torch import nn

from sparsetile.integrations.diffusers import dense_attention, sparse_attention
from tests.integrations.diffusers.test_wan import _exact_convolutions  # noqa: F401
from tests.integrations.diffusers.tiny import (
    CLOSE,
    HEADS,
    VIDEO,
    WINDOW,
    Case,
    build,
    diffusers,
    masked,
    sparse_run,
    wan_pipeline,
)


def test_both_transformers_of_a_wan_pipeline(device):
    first, second = build("wan", device), build("wan", device)
    pipeline = wan_pipeline(first, second)

    def generate():
        size = {"num_frames": 4 * VIDEO[0] - 3, "height": 16 * VIDEO[1], "width": 16 * VIDEO[2]}
        given = {"prompt_embeds": first.inputs["encoder_hidden_states"], "latents": first.inputs["hidden_states"]}
        return pipeline(**size, **given, guidance_scale=1, num_inference_steps=3, output_type="latent").frames

    stock = generate()
    with masked(sparse_run(first, **WINDOW)[2]):
        expected = generate()
    with sparse_attention(pipeline, **WINDOW, layers=iter([0])) as setting:
        torch.testing.assert_close(generate(), expected, **CLOSE)
    assert setting.sparse_calls == 3 and list(setting.layer_densities) == [0, 1]
    with dense_attention(pipeline, "int8") as setting:
        generate()
    assert setting.precision_calls == 3
    pipeline.transformer_2 = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="tokens of Linear"):
        sparse_attention(pipeline, **WINDOW)
    pipeline.transformer_2 = second.model
    assert torch.equal(generate(), stock)


def test_a_model_without_an_adapter_gets_dense_and_8_bit_attention(device):
    config = {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 8}
    model = diffusers.Flux2Transformer2DModel(**HEADS, **config, axes_dims_rope=(4,) * 4, guidance_embeds=False)
    inputs = {"hidden_states": torch.randn(2, 40, 4), "encoder_hidden_states": torch.randn(2, 5, 8)}
    inputs |= {"img_ids": torch.rand(40, 4), "txt_ids": torch.zeros(5, 4), "timestep": torch.rand(2)}
    case = Case(model.to(device).eval(), {name: x.to(device) for name, x in inputs.items()}, None)
    expected = case.run()
    with dense_attention(model) as outer:
        with dense_attention(model, "int8") as inner:
            assert 1e-5 < (case.run() - expected).norm() / expected.norm() < 0.05
        torch.testing.assert_close(case.run(), expected, **CLOSE)
    assert (inner.precision_calls, outer.exact_calls) == (2, 2)
    with pytest.raises(TypeError, match=r"tokens of Flux2Transformer2DModel.*dense_attention"):
        sparse_attention(model)


class Dispatching:
    def __call__(self, attn, q, k, **options):
        return diffusers.models.attention_dispatch.dispatch_attention_fn(q, k, k, **options) if k is not None else q


def layer_with(processor):
    layer = nn.Module().eval()
    layer.processor = processor
    return layer


@pytest.mark.parametrize(
    ("keys", "options", "reason"),
    [
        ((2, 9, 4), {"scale": 0.7}, None),
        ((2, 20, 2), {"is_causal": True, "enable_gqa": True}, None),
        ((2, 9, 4), {"attn_mask": torch.arange(9) % torch.tensor([[2], [3]]) == 0}, None),
        ((2, 9, 4), {"attn_mask": torch.arange(9).view(1, 1, 1, 9) > 3}, None),
        ((2, 9, 4), {"attn_mask": torch.arange(9.0).view(1, 1, 1, 9)}, None),
        ((2, 9, 4), {"attn_mask": torch.arange(180.0).view(20, 9).sin()}, "a bias that differs"),
        ((2, 9, 4), {"is_causal": True}, "does not take their shapes"),
        ((1, 9, 4), {}, "does not take their shapes"),
        (None, {}, "other attention"),
    ],
)
def test_each_call_of_the_dispatcher_is_right_or_says_why_it_is_not_in_8_bits(device, keys, options, reason):
    layer, q = layer_with(Dispatching()), torch.randn(2, 20, 4, 16, device=device)
    k = keys and torch.randn(*keys, 16, device=device)
    options = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()}
    expected = layer.processor(layer, q, k, **options)
    with dense_attention(layer):
        torch.testing.assert_close(layer.processor(layer, q, k, **options), expected, **CLOSE)
    with dense_attention(layer, "int8") as setting:
        assert (layer.processor(layer, q, k, **options) - expected).norm() < 0.1 * expected.norm()
    assert [reason in found for found in setting.exact_reasons] == [True] if reason else setting.precision_calls == 1


def test_what_has_no_attention_to_take_over_is_refused():
    with pytest.raises(TypeError, match="Linear has no attention processor that uses diffusers' attention dispatcher"):
        dense_attention(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="a pipeline that has a transformer; got str"):
        dense_attention("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    with pytest.raises(TypeError, match="runs only on FlexAttention"):
        dense_attention(layer_with(type("Flex", (Dispatching,), {"_attention_backend": "flex"})()))
